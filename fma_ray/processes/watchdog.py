"""Having the kernel kill this process when its event loop stops, so that Ray replaces it.

A frozen process keeps its port and its connections, and no supervisor sees it end. A kernel timer
needs nothing of the process, and its SIGKILL also reaches one that SIGSTOP holds.
"""

import asyncio
import ctypes
import os
import signal
import struct
import time

TIMEOUT_S = 20
_SIGEV_SIGNAL = 0
_SIGEVENT = struct.Struct("Pii48x")  # A value, a signal, and how to notify.
_ITIMERSPEC = struct.Struct("llll")  # An interval and a first expiry, in seconds and nanoseconds.


async def kill_when_frozen(timeout_s: int = TIMEOUT_S) -> None:
    """Run for ever. The process is killed if this task gets no turn for `timeout_s`."""
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = _SIGEVENT.pack(0, signal.SIGKILL, _SIGEV_SIGNAL)
    if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        while True:
            library.timer_settime(timer, 0, _ITIMERSPEC.pack(0, 0, timeout_s, 0), None)
            await asyncio.sleep(timeout_s / 20)
    finally:
        library.timer_delete(timer)
