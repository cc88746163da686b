"""The watchdog has the kernel kill this process when its event loop stops, so that Ray replaces it.

A frozen process keeps its port and its connections, so Ray never sees it end. A kernel timer needs
no help from the process, and its SIGKILL also ends a process that SIGSTOP has stopped.
"""

import asyncio
import ctypes
import os
import signal
import struct
import time

TIMEOUT_S = 20
_RESETS_PER_TIMEOUT = 20

# These are the C structures and the constant of timer_create(2) and timer_settime(2).
_SIGEV_SIGNAL = 0
_SIGEVENT = struct.Struct("Pii48x")  # A value, a signal, and how to notify.
_ITIMERSPEC = struct.Struct("llll")  # An interval and a first expiry, in seconds and nanoseconds.


async def kill_when_frozen(timeout_s: int = TIMEOUT_S) -> None:
    """Keep resetting a timer that kills this process if this task does not run for `timeout_s`.

    It never returns. Cancelling it removes the timer.
    """
    librt = ctypes.CDLL("librt.so.1", use_errno=True)
    timer = ctypes.c_void_p()
    on_expiry = _SIGEVENT.pack(0, signal.SIGKILL, _SIGEV_SIGNAL)
    if librt.timer_create(time.CLOCK_MONOTONIC, on_expiry, ctypes.byref(timer)) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        while True:
            librt.timer_settime(timer, 0, _ITIMERSPEC.pack(0, 0, timeout_s, 0), None)
            await asyncio.sleep(timeout_s / _RESETS_PER_TIMEOUT)
    finally:
        librt.timer_delete(timer)
