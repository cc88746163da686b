"""A record of an engine's requests in flight, which its launcher can read after a crash.

The launcher uses the record to decide which request caused the crash. The gate updates it twice
for every request, so it is in shared memory, where a write takes no system call.
"""

import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple, Self

from fma_ray.processes import linux

_PATH_VARIABLE = "FMA_IN_FLIGHT_FILE"
# The number of requests, and then the newest request's id as a length and up to 59 bytes.
_LAYOUT = struct.Struct("I60p")


class InFlightRecord(NamedTuple):
    """The requests that an engine had in flight when it last wrote the record."""

    requests: int
    newest: str  # The id that the gateway gave the newest of them, or "" if there was none.


class InFlightWriter:
    """The engine's end of the record, which its gate writes."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    @classmethod
    def from_env(cls) -> Self:
        """Open the record that the launcher made. An engine with no launcher gets a private one."""
        if _PATH_VARIABLE not in os.environ:
            return cls(mmap.mmap(-1, _LAYOUT.size))
        with Path(os.environ[_PATH_VARIABLE]).open("r+b") as file:
            return cls(mmap.mmap(file.fileno(), _LAYOUT.size))

    def write(self, requests: int, newest_id: bytes) -> None:
        _LAYOUT.pack_into(self._memory, 0, requests, newest_id)


class InFlightReader:
    """The launcher's end of the record. The engine finds the record by the variables in `env`."""

    def __init__(self) -> None:
        self._file = linux.memory_file("fma-in-flight")
        self._file.truncate(_LAYOUT.size)
        self.env = {_PATH_VARIABLE: f"/proc/{os.getpid()}/fd/{self._file.fileno()}"}
        self._record = InFlightRecord(requests=0, newest="")

    def close(self) -> InFlightRecord:
        """Free the shared memory, and return what the engine last wrote.

        Later calls return the same record.
        """
        if not self._file.closed:
            with self._file:
                requests, newest_id = _LAYOUT.unpack(self._file.read(_LAYOUT.size))
            newest = newest_id.decode(errors="replace")
            self._record = InFlightRecord(requests=requests, newest=newest)
        return self._record
