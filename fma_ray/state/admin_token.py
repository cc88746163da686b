"""The local admin token, which lets the user who runs `fma serve` administer it without a key.

Each run of the server writes a new token to a file named `admin-token-ADDRESS-PORT`, and keeps that
file locked. The name tells a client which server the token is for, and the lock tells it that this
server is still running. So the token is never sent to another program that has taken the port.
"""

import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fma_ray import ports
from fma_ray.state import directory

_FILE_PREFIX = "admin-token-"


@dataclass(frozen=True, kw_only=True)
class LocalToken:
    """A running server's token, and the IP address to send it to."""

    token: str
    # Connect to this address rather than to the host name, which may also lead to another server.
    address: str


@contextmanager
def published(
    token: str, host: str, port: int, *, state_directory: Path, user_directory: Path
) -> Iterator[Path]:
    """Keep the token in both directories while the context lasts. Yield its path in the first."""
    name = f"{_FILE_PREFIX}{_ip_addresses(host, port)[0]}-{port}"
    with ExitStack() as stack:
        stack.enter_context(_locked_token_file(state_directory / name, token))
        # If the home directory is not writable, clients find the token through FMA_STATE_DIR.
        with suppress(OSError):
            tokens = _tokens_directory(user_directory)
            for path in (user_directory, tokens):  # `mode` does not apply to parents.
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_locked_token_file(tokens / name, token))
        yield state_directory / name


def find(host: str, port: int) -> LocalToken | None:
    """Return the token of this user's server at that address, if one is running."""
    for path in _token_files(port):
        with suppress(OSError, ValueError), path.open() as file:
            is_this_users = os.fstat(file.fileno()).st_uid == os.geteuid()
            # If the lock can be taken, the server that wrote the file is gone.
            if not is_this_users or directory.try_lock(file.fileno(), fcntl.LOCK_SH):
                continue
            bound_address = path.name.removeprefix(_FILE_PREFIX).removesuffix(f"-{port}")
            for address in _ip_addresses(host, port):
                if _reaches(address, bound_address):
                    return LocalToken(token=file.read().strip(), address=address)
    return None


def _token_files(port: int) -> Iterator[Path]:
    pattern = f"{_FILE_PREFIX}*-{port}"
    yield from _tokens_directory(directory.user_directory()).glob(pattern)
    if state_directory := os.environ.get(directory.STATE_DIR_VARIABLE):
        yield from Path(state_directory).expanduser().glob(pattern)


def _tokens_directory(user_directory: Path) -> Path:
    # Several machines may share a home directory, and each may have a server at 127.0.0.1:8000.
    return user_directory / f"tokens-{socket.gethostname()}"


@contextmanager
def _locked_token_file(path: Path, token: str) -> Iterator[None]:
    path.unlink(missing_ok=True)  # A server that was killed leaves its file behind.
    with open(path, "x", opener=directory.private_opener) as file:
        print(token, file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _ip_addresses(host: str, port: int) -> list[str]:
    """Resolve `host`. IPv4 comes first, because a server that is given a name binds to that."""
    results = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    by_family = sorted(results, key=lambda result: result[0])
    return [str(socket_address[0]) for *_, socket_address in by_family]


def _reaches(address: str, bound_address: str) -> bool:
    """Return whether a connection to `address` ends at a socket bound to `bound_address`."""
    target = ipaddress.ip_address(address)
    bound = ipaddress.ip_address(bound_address)
    if bound.is_unspecified and bound.version == target.version:  # It is 0.0.0.0 or ::.
        return ports.is_own(address)
    return target == bound
