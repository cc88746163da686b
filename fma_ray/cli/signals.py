"""Being told to stop: by Ctrl-C, SIGTERM, or a terminal that closes."""

import os
import signal
from contextlib import suppress

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignal:
    """The first signal is only noted, since Ray's start-up does not survive an interruption well.

    A second one interrupts, unless the clean-up has begun.
    """

    def __init__(self) -> None:
        self.received = False
        self.cleaning_up = False
        self.install()

    def install(self) -> None:
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        if not self.received:
            self.received = True
            with suppress(OSError):
                os.write(2, b"\nStopping...\n")
        elif not self.cleaning_up:
            self.cleaning_up = True
            raise KeyboardInterrupt
