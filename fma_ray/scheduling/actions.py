"""What the scheduler wants done. The caller does it, and reports the outcome as an event."""

from dataclasses import dataclass

from fma_ray.errors import FmaError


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
    device: str


@dataclass(frozen=True)
class Wake:
    host: str
    engine: str


@dataclass(frozen=True)
class Sleep:
    """Drain first, giving the holders of `tickets` up to `grace_s` to arrive."""

    host: str
    engine: str
    tickets: int = 0
    grace_s: float = 0.0


@dataclass(frozen=True)
class Stop:
    host: str
    engine: str
    tickets: int = 0
    grace_s: float = 0.0


@dataclass(frozen=True)
class Publish:
    """Route the model's requests to `engine`, or to none."""

    model: str
    engine: str | None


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


Operation = Fetch | Start | Wake | Sleep | Stop
Action = Operation | Abandon | Publish | Grant | Confirm | Refuse
