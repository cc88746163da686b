"""Records each engine's requests from its stats, and adds them to its model's history."""

from fma_ray.protocol.engine import EngineState, EngineStats
from fma_ray.scheduling.actions import EventKind
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import EngineRecord, Pause
from fma_ray.units import format_seconds, plural


class LoadAccounts:
    """Keeps the counts of engines' running and paused requests."""

    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes

    def record_stats(self, engine: EngineRecord, stats: EngineStats) -> None:
        """Record the engine's counts, unless newer ones have overtaken them."""
        if stats.version < engine.stats_version:
            return
        if engine.load_matters:
            self._changes.mark(engine)
        elif not stats.in_flight or not engine.in_flight:
            self._changes.toggled_portions = engine.portions
        self._record_history(engine, stats)
        engine.profiled = stats.profiled and engine.state is EngineState.STARTING
        engine.stats_version = stats.version
        engine.in_flight = stats.in_flight
        engine.peak_in_flight = (
            max(engine.peak_in_flight, stats.in_flight) if stats.in_flight else 0
        )
        engine.pausable = stats.pausable
        engine.tickets_arrived = stats.tickets
        engine.unticketed_requests = stats.unticketed

    def count_work(self, engine: EngineRecord, finished: int = 0) -> None:
        """Add the time for which the engine's requests have run to its model's history."""
        now_s = self._changes.now_s
        if engine.in_flight or finished:
            seconds = (engine.in_flight - engine.paused) * (now_s - engine.counted_at_s)
            engine.model.history.record_work(seconds, finished, now_s)
        engine.counted_at_s = now_s

    def count_switch(self, engine: EngineRecord) -> None:
        """Add the sleep or the wake that the engine has just ended to its devices' `switch_s`."""
        made_image = engine.is_first_sleep and engine.memory.image is not None
        is_plain_sleep = engine.state is EngineState.SLEEPING and not made_image
        if is_plain_sleep or engine.state is EngineState.WAKING:
            for portion in engine.portions:
                portion.device.switch_s += self._changes.now_s - engine.since_s

    def record_pause(self, engine: EngineRecord, stats: EngineStats | None) -> None:
        """Record the requests that a sleep has paused, before the engine leaves SLEEPING."""
        if stats:
            self.record_stats(engine, stats)
        else:
            engine.in_flight = 0
        engine.paused_since_s = engine.since_s
        engine.device_switch_s = engine.portions[0].device.switch_s
        if engine.in_flight:
            reason = f"it holds {plural(engine.in_flight, 'request')} until it wakes"
            self._changes.log(engine, EventKind.PAUSE, reason, requests=engine.in_flight)
            if engine.group:  # A model that waits to swap into it may now need another engine.
                self._changes.mark_models_queued_on(engine.portions)

    def record_resume(self, engine: EngineRecord) -> None:
        """Record the requests that a wake has resumed, before the engine leaves WAKING."""
        engine.last_pause = engine.paused_for = None
        if requests := engine.paused:
            now_s, device = self._changes.now_s, engine.portions[0].device
            paused_s = now_s - engine.paused_since_s
            switching_s = device.switch_s - engine.device_switch_s + now_s - engine.since_s
            engine.last_pause = Pause(switching_s=switching_s, serving_s=paused_s - switching_s)
            reason = f"it held {plural(requests, 'request')} for {format_seconds(paused_s)}"
            self._changes.log(
                engine, EventKind.RESUME, reason, requests=requests, paused_s=paused_s
            )

    def _record_history(self, engine: EngineRecord, stats: EngineStats) -> None:
        now_s, history = self._changes.now_s, engine.model.history
        known = engine.unticketed_requests
        unticketed = 0 if known is None else stats.unticketed - known
        if unticketed:  # Those with tickets were counted when they were admitted.
            history.record_requests(unticketed, now_s)
            engine.arrival_at_s = now_s
        arrived = unticketed + max(0, stats.tickets - engine.tickets_arrived)
        if stats.resume_s not in (0, history.resume_s):
            # A resume is no part of the requests' own length. If it counted, pauses would make
            # requests look longer, which would cause more pauses.
            engine.counted_at_s = min(now_s, engine.counted_at_s + stats.resume_s)
        self.count_work(engine, finished=max(0, engine.in_flight + arrived - stats.in_flight))
        history.can_pause |= stats.pausable > 0
        history.resume_s = stats.resume_s or history.resume_s
        if arrived or engine.in_flight or stats.in_flight:
            engine.used_at_s = now_s
