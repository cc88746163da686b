"""Helpers for network addresses and listening sockets, for both IPv4 and IPv6."""

import errno
import ipaddress
import socket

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
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def free_port(host: str, port: int = 0) -> int:
    """Return `port` if it can be listened on, and raise FmaError if not. For 0, find a free one."""
    try:
        with listen(host, port) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is already in use on {host}. Choose another with --port."
        else:
            # Python repeats the address in brackets after the cause.
            cause, _, _ = str(error.strerror).partition(" (")
            message = f"Cannot listen on {host}, port {port}: {cause}."
        raise FmaError("unavailable", message) from None
