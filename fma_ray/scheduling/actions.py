"""What the scheduler wants done. The caller does it, and reports the outcome as an event.

The operations on one engine must be carried out in order.
"""

from dataclasses import dataclass

from fma_ray.errors import FmaError
from fma_ray.scheduling.shares import Share
from fma_ray.tiers import Tier


@dataclass(frozen=True)
class Fetch:
    host: str
    model: str


@dataclass(frozen=True)
class Abandon:
    """Cut a Fetch short. Only that Fetch reports an outcome."""

    host: str
    model: str


@dataclass(frozen=True)
class Start:
    host: str
    engine: str
    model: str
    devices: tuple[str, ...]
    share: Share


@dataclass(frozen=True)
class Wake:
    host: str
    engine: str


@dataclass(frozen=True)
class Close:
    """Admit only the holders of `tickets`. Readings tell the rest; only a failure is reported."""

    host: str
    engine: str
    tickets: int = 0


@dataclass(frozen=True)
class Reopen:
    host: str
    engine: str


@dataclass(frozen=True)
class Drain:
    """Ticket holders get `grace_s` to arrive, and requests `timeout_s` to end."""

    tickets: int = 0
    grace_s: float = 0.0
    timeout_s: float = 0.0


@dataclass(frozen=True)
class Sleep:
    """With a drain of its own, since a reading may be out of date."""

    host: str
    engine: str
    drain: Drain = Drain()
    tier: Tier = Tier.HOST  # For its image, if it has yet to make one.


@dataclass(frozen=True)
class Transfer:
    """Move a sleeper's image to `tier`. Meanwhile its device is free for other operations."""

    host: str
    engine: str
    tier: Tier


@dataclass(frozen=True)
class Stop:
    host: str
    engine: str
    drain: Drain = Drain()


@dataclass(frozen=True)
class Publish:
    """Route the model's requests to these engines."""

    model: str
    engines: tuple[str, ...]


@dataclass(frozen=True)
class Grant:
    waiter: str
    engine: str
    start: str  # awake, hot, warm or cold


@dataclass(frozen=True)
class Confirm:
    """An order has been carried out."""

    waiter: str


@dataclass(frozen=True)
class Refuse:
    waiter: str
    error: FmaError


@dataclass(frozen=True)
class Note:
    """For people: what has begun to happen to an engine, and why."""

    model: str
    engine: str
    devices: tuple[str, ...]
    kind: str  # start, wake, drain, reopen, sleep, move, evict, stop or fail
    reason: str
    budget: str = ""  # For an eviction.


Operation = Fetch | Start | Wake | Close | Reopen | Sleep | Transfer | Stop
Action = Operation | Abandon | Publish | Grant | Confirm | Refuse | Note
