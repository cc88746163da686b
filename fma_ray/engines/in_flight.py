"""An engine's newest request in flight, kept where its launcher can read it after a crash.

It is in shared memory, so that writing it takes no system call.
"""

import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple, Self

_PATH_VARIABLE = "FMA_IN_FLIGHT_FILE"
_LAYOUT = struct.Struct("I60p")


class InFlight(NamedTuple):
    requests: int
    newest: str  # The id that its gateway gave it.


class InFlightWriter:
    """The engine's side."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    @classmethod
    def from_env(cls) -> Self:
        if _PATH_VARIABLE not in os.environ:  # It has no launcher.
            return cls(mmap.mmap(-1, _LAYOUT.size))
        with Path(os.environ[_PATH_VARIABLE]).open("r+b") as file:
            return cls(mmap.mmap(file.fileno(), _LAYOUT.size))

    def write(self, requests: int, newest: bytes) -> None:
        _LAYOUT.pack_into(self._memory, 0, requests, newest)


class InFlightReader:
    """The launcher's side. Give the engine `env`."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("fma-in-flight"), "r+b", buffering=0)
        self._file.truncate(_LAYOUT.size)
        self.env = {_PATH_VARIABLE: f"/proc/{os.getpid()}/fd/{self._file.fileno()}"}
        self._last = InFlight(0, "")

    def close(self) -> InFlight:
        """Return what the engine last wrote. It may be called again."""
        if not self._file.closed:
            with self._file:
                requests, newest = _LAYOUT.unpack(self._file.read(_LAYOUT.size))
            self._last = InFlight(requests, newest.decode(errors="replace"))
        return self._last
