"""Handles the signals that stop `fma serve`: Ctrl-C, SIGTERM, and a terminal that closes."""

import os
import signal
from contextlib import suppress

_STDERR = 2


class StopSignal:
    """Turns the first stop signal into a flag, and the second into KeyboardInterrupt.

    The first one does not interrupt, because Ray's start-up does not survive that well. No signal
    interrupts once `cleaning_up` is set.
    """

    def __init__(self) -> None:
        self.received = False
        self.cleaning_up = False

    def install(self) -> None:
        """Become the handler of the stop signals, in place of any other."""
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it stays ignored.
            signal.signal(signal.SIGHUP, self._handle)

    def _handle(self, *_: object) -> None:
        if not self.received:
            self.received = True
            with suppress(OSError):  # The terminal may have closed.
                os.write(_STDERR, b"\nStopping...\n")
        elif not self.cleaning_up:
            self.cleaning_up = True
            raise KeyboardInterrupt
