"""This module joins an existing Ray cluster, for `fma serve --address`."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager

from fma_ray import ports
from fma_ray.cluster.local import LOOPBACK_ONLY, NO_GRPC_PROXY
from fma_ray.errors import FmaError, UnreachableError


@contextmanager
def joined_ray(address: str) -> Iterator[str | None]:
    """Be a driver of that Ray for the duration of the block. Yield its dashboard's URL, if any."""
    if address != "auto":
        host = _reachable_host(address)
        if ports.is_loopback(host):  # Ray would swap it for this machine's outside address.
            os.environ.update(LOOPBACK_ONLY)
    os.environ.update(NO_GRPC_PROXY)
    import ray

    with tempfile.TemporaryDirectory(prefix="fma-ray-") as empty:
        try:
            # Ray puts the working directory first on its workers' path, where a user's own
            # `actors.py` would hide our package.
            with chdir(empty):
                context = ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise UnreachableError(f"Cannot join the Ray at {address}: {error}") from error
        try:
            yield f"http://{context.dashboard_url}" if context.dashboard_url else None
        finally:
            ray.shutdown()


def _reachable_host(address: str) -> str:
    """Return the host in `address`, or raise at once if nothing listens there.

    Ray itself would keep trying for minutes.
    """
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    if "/" in host or not (host and port.isdecimal() and int(port) < 65536):
        message = f"--address takes `auto`, or the HOST:PORT of Ray's head, but not {address!r}."
        raise FmaError("invalid_request", message)
    try:
        socket.create_connection((host, int(port)), timeout=5).close()
    except OSError as error:
        raise UnreachableError(f"No Ray answers at {address}: {error.strerror or error}.") from None
    return host
