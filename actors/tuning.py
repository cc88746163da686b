"""Memory settings for the three actors that are on a request's path."""

import ctypes
import gc
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def collect_rarely() -> None:
    """A queue is many young objects that are all alive, and each collection would visit them."""
    gc.freeze()
    gc.set_threshold(20_000)


def keep_freed_buffers() -> None:
    """Otherwise each copy of a large body goes back to the kernel, and is faulted in again."""
    with suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
