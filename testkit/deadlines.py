"""Deadlines that pass when a test says so, and so do not race with what has to come before them."""

import asyncio

HELD_S = 777  # A timeout of this length is the one that `hold_deadline` controls.


def hold_deadline(monkeypatch):
    """Return a function that makes the latest `asyncio.timeout(HELD_S)` expire at once."""
    real_timeout, held = asyncio.timeout, []

    def timeout(delay_s):
        deadline = real_timeout(delay_s)
        if delay_s == HELD_S:
            held.append(deadline)
        return deadline

    monkeypatch.setattr(asyncio, "timeout", timeout)
    return lambda: held[-1].reschedule(0)
