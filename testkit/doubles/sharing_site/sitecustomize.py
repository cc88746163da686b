"""On PYTHONPATH, this gives any Python process the driver of the double that swaps weights."""

from fma_ray.engines.driver_registry import BUILT_IN
from testkit.doubles import sharing

BUILT_IN[sharing.PATH] = sharing.DRIVER
