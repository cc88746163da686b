"""This module tunes Python's garbage collector and malloc in the actors on a request's path."""

import ctypes
import gc
from contextlib import suppress

# These parameters of mallopt are from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def collect_garbage_rarely() -> None:
    """Make collections rare, and have them skip all that exists so far.

    A queue of requests is many young objects that are all alive, and each collection visits them.
    """
    gc.freeze()
    gc.set_threshold(20_000)


def keep_freed_buffers() -> None:
    """Have malloc keep large freed buffers for reuse.

    Otherwise each copy of a large request body goes back to the kernel, and is faulted in again.
    """
    with suppress(AttributeError):  # The C library is not glibc.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
