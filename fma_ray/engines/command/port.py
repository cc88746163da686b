"""Chooses the port on which a server listens, and checks that only this machine can reach it."""

import errno
import random
import socket
from contextlib import suppress
from dataclasses import dataclass

from fma_ray.errors import FmaError

HOST = "127.0.0.1"
# A server may bind its port minutes after it was chosen. Meanwhile the kernel could hand out any
# port from 32768 up. Ray's workers use those below this range, and Kubernetes those just above it.
_PORTS = range(20_000, 30_000)
_ATTEMPTS = 100
_OTHER_LOOPBACK_HOST = "127.0.0.2"


@dataclass(frozen=True, kw_only=True)
class ReservedPort:
    """A port that no other engine will choose for as long as `lock` is open."""

    number: int
    lock: socket.socket


def reserve() -> ReservedPort:
    """Return a free port on loopback.

    The port itself cannot be held, since the server has to bind it. So the lock is an abstract Unix
    socket that is named after it, which the kernel frees when this process ends.
    """
    for number in random.sample(_PORTS, _ATTEMPTS):
        lock = socket.socket(socket.AF_UNIX)
        with suppress(OSError), socket.socket() as probe:
            lock.bind(f"\0fma-ray-port-{number}")
            probe.bind((HOST, number))
            return ReservedPort(number=number, lock=lock)
        lock.close()
    message = f"no port from {_PORTS[0]} to {_PORTS[-1]} is free for its server"
    raise FmaError("engine_start_failed", message)


def is_on_all_interfaces(port: int) -> bool:
    """Return whether a server listens on this port at every address of the machine.

    Such a server has also taken the port at every other loopback address. To bind one of those
    takes microseconds, whereas the kernel takes milliseconds to list its sockets.
    """
    with socket.socket() as probe:
        try:
            probe.bind((_OTHER_LOOPBACK_HOST, port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
