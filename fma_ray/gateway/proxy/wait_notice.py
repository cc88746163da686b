"""This module writes what a waiting stream is told.

A notice uses the name that the client asked for, since its key may not be allowed to know the
model behind that. Names are quoted with `repr`, which keeps any name on one line.
"""

from collections.abc import Callable
from dataclasses import dataclass

from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.waits import WaitCause, WaitProgress
from fma_ray.units import format_bytes

_PREDICATES = {
    WaitCause.DOWNLOAD: "is downloading",
    WaitCause.ROOM: "is waiting for room on its device",
    WaitCause.DEVICE: "is waiting for a device",
    WaitCause.WORKER: "is waiting for a worker to join the cluster",
    WaitCause.START: "is starting",
    WaitCause.WAKE: "is waking",
}


@dataclass(frozen=True, kw_only=True)
class Notice:
    """What is going on with a request."""

    text: str
    start: StartKind  # How its engine is expected to become ready. With no word on that, cold.
    may_begin_stream: bool = True


def while_queued(
    name: str, progress: WaitProgress | None, may_see: Callable[[str], bool]
) -> Notice:
    """Describe a wait at the controller, naming only the other models that `may_see` allows."""
    if progress is None:
        return Notice(text=f"Model {name!r} is waiting for the controller.", start=StartKind.COLD)
    cause, blocker = progress.wait
    text = f"Model {name!r} {_PREDICATES[cause]}"
    if blocker:
        text += f", behind {repr(blocker) if may_see(blocker) else 'another model'}"
    if progress.download and progress.download[1]:
        done, total = progress.download
        text += f" ({format_bytes(done)} of {format_bytes(total)})"
    return Notice(text=f"{text}.", start=progress.start)


def before_retry(name: str, start: StartKind) -> Notice:
    text = f"The engine of {name!r} failed or refused the request, which will be sent again."
    return Notice(text=text, start=start)


def for_adapter(name: str, start: StartKind) -> Notice:
    """Describe a request that an engine has, and that may wait there for its adapter."""
    text = f"Model {name!r} has the request. Its adapter may still be downloading or loading."
    return Notice(text=text, start=start)


def in_engine(name: str, start: StartKind, *, will_stream: bool) -> Notice:
    """Describe a request that an engine has, and has not answered.

    A user's own server may ignore `stream`, and its answer would not fit the headers of a stream.
    """
    text = f"Model {name!r} has the request, and has not produced a token yet."
    return Notice(text=text, start=start, may_begin_stream=will_stream)
