"""Helpers for network addresses and listening sockets, for both IPv4 and IPv6."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from fma_ray.errors import FmaError

_BACKLOG = 2048


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own(host: str) -> bool:
    """Return whether `host` is an address of this machine, by trying to listen on it."""
    try:
        listen(host).close()
    except (OSError, TypeError):  # A name that cannot be encoded raises TypeError.
        return False
    return True


def address(host: str, port: int) -> str:
    """Return `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_url(host: str, port: int) -> str:
    """Return `http://host:port`, without a trailing slash."""
    return f"http://{address(host, port)}"


def listen(host: str, port: int = 0) -> socket.socket:
    """Return a listening TCP socket. Port 0 lets the kernel choose."""
    return socket.create_server((host, port), family=_family(host), backlog=_BACKLOG)


def free_port(host: str, port: int = 0) -> int:
    """Return `port` if it can be listened on, and raise FmaError if not. For 0, find a free one."""
    try:
        with listen(host, port) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise _cannot_listen_error(host, port, error) from None


@contextmanager
def reserved(host: str, port: int = 0) -> Iterator[int]:
    """Like `free_port`, but keep the port for another process for the duration of the block.

    A socket that is bound but does not listen keeps the kernel from handing its port to those who
    ask for any. A process that names the port and sets SO_REUSEADDR can still listen on it.
    """
    with socket.socket(_family(host)) as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            placeholder.bind((host, port))
        except OSError as error:
            raise _cannot_listen_error(host, port, error) from None
        yield int(placeholder.getsockname()[1])


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _cannot_listen_error(host: str, port: int, error: OSError) -> FmaError:
    if error.errno == errno.EADDRINUSE:
        message = f"Port {port} is already in use on {host}. Choose another with --port."
    else:
        # Python repeats the address in brackets after the cause.
        cause, _, _ = str(error.strerror).partition(" (")
        message = f"Cannot listen on {host}, port {port}: {cause}."
    return FmaError("unavailable", message)
