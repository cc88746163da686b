"""Sets the costs that the scheduler assumes, for tests that run it with instant engines."""

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.state.history import DEFAULT_COSTS_S, ModelHistory


def assume_quick_switches(monkeypatch):
    """Have the scheduler expect an instant engine's sleep and wake to be as quick as they are.

    Until it has measured them it assumes a second for each, and so a time slice of several.
    """
    for operation in (EngineState.SLEEPING, EngineState.WAKING):
        monkeypatch.setitem(DEFAULT_COSTS_S, operation, 0.02)


def assume_slow_starts(monkeypatch):
    """Have the scheduler keep its default estimate of a start, which suits a real engine.

    An instant engine starts about as fast as it swaps, so chance would decide between the two.
    """
    record_cost = ModelHistory.record_cost

    def record_unless_start(history, operation, seconds, **options):
        if operation is not EngineState.STARTING:
            record_cost(history, operation, seconds, **options)

    monkeypatch.setattr(ModelHistory, "record_cost", record_unless_start)
