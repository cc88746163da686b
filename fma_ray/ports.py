"""Addresses to listen on."""

import errno
import ipaddress
import socket

from fma_ray.errors import FmaError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own(host: str) -> bool:
    """Whether `host` is an address of this machine. No other can be listened on."""
    try:
        listen(host).close()
    except (OSError, TypeError):  # The second is for a name that cannot be encoded.
        return False
    return True


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_url(host: str, port: int) -> str:
    return f"http://{address(host, port)}"


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=2048)


def free_port(host: str, port: int = 0) -> int:
    """Check that `port` can be listened on; or, given none, find one that can."""
    try:
        with listen(host, port) as sock:
            return int(sock.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is already in use on {host}. Choose another with --port."
        else:
            message = (
                f"Cannot listen on {host}, port {port}: {str(error.strerror).partition(' (')[0]}."
            )
        raise FmaError("unavailable", message) from None
