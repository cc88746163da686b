"""The local admin token, by which the user who runs `fma serve` administers it with no set-up.

Each run writes a new one, in a file that is named for its address and that it keeps locked. So a
client can tell which server a token is for, and whether that server still runs.
"""

import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fma_ray import ports
from fma_ray.state.directory import STATE_DIR_VARIABLE, private, try_lock, user_directory

_PREFIX = "admin-token-"


class Found(NamedTuple):
    token: str
    address: str  # Connect to this one: a host name may also lead to somebody else's server.


@contextmanager
def published(token: str, host: str, port: int, own: Path, users: Path) -> Iterator[Path]:
    """Write it in the server's `own` state directory and in the user's. Yield the first path."""
    with ExitStack() as stack:
        name = f"{_PREFIX}{_addresses(host, port)[0]}-{port}"
        stack.enter_context(_locked_file(own / name, token))
        # Without a home that can be written to, clients need the state directory's variable.
        with suppress(OSError):
            for folder in (users, _of_this_host(users)):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_locked_file(_of_this_host(users) / name, token))
        yield own / name


def find(host: str, port: int) -> Found | None:
    """Return the token of this user's server at that address, if one is running."""
    folders = [_of_this_host(user_directory())]
    if named := os.environ.get(STATE_DIR_VARIABLE):
        folders.append(Path(named).expanduser())
    for path in (path for folder in folders for path in folder.glob(f"{_PREFIX}*-{port}")):
        with suppress(OSError, ValueError), path.open() as file:
            is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
            if is_ours and not try_lock(file.fileno(), fcntl.LOCK_SH):
                bound = path.name.removeprefix(_PREFIX).removesuffix(f"-{port}")
                for address in _addresses(host, port):
                    if _reaches(address, bound):
                        return Found(file.read().strip(), address)
    return None


def _of_this_host(users: Path) -> Path:
    """Machines may share a home folder, and each may have a server at 127.0.0.1:8000."""
    return users / f"tokens-{socket.gethostname()}"


@contextmanager
def _locked_file(path: Path, token: str) -> Iterator[None]:
    path.unlink(missing_ok=True)  # That of a server that was killed.
    with open(path, "x", opener=private) as file:
        print(token, file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _addresses(host: str, port: int) -> list[str]:
    """IPv4 comes first, since that is what a server binds when it is given a name."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0])]


def _reaches(address: str, bound: str) -> bool:
    """Whether a connection to `address` ends at the socket that is bound to `bound`."""
    target, listener = ipaddress.ip_address(address), ipaddress.ip_address(bound)
    if not (listener.is_unspecified and listener.version == target.version):
        return target == listener
    return ports.is_own(address)
