"""A slow disk does not make a query go on without the gateways' records."""

from testkit.timing import long_timeouts  # noqa: F401
