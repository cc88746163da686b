"""This module records which model held which devices, for the timeline and for GPU-seconds.

It follows the scheduler's state rather than the event log, because some changes leave no event:
a launcher is lost, a swap is deferred, or a restarted controller finds an engine awake.
"""

import secrets
import time
from collections import defaultdict, deque
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import count

from fma_ray.controller.model_set import model_name
from fma_ray.controller.observability.status_builder import engine_state
from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import EngineView, SchedulerQueries, events
from fma_ray.scheduling.actions import Action, EventKind, RecordEvent
from fma_ray.status import Span, Timeline

MAX_ENDED_SPANS = 5000


class GpuUse(StrEnum):
    """What an engine holds its share for. These are the values of the metrics' label `use`."""

    AWAKE = auto()  # It can work on requests.
    STARTING = auto()
    SWITCHING = auto()  # It wakes, swaps, goes to sleep or stops.


_USES = {
    EngineState.STARTING: GpuUse.STARTING,
    EngineState.AWAKE: GpuUse.AWAKE,
    EngineState.DRAINING: GpuUse.AWAKE,
    EngineState.REOPENING: GpuUse.AWAKE,
    EngineState.WAKING: GpuUse.SWITCHING,
    EngineState.SLEEPING: GpuUse.SWITCHING,
    EngineState.STOPPING: GpuUse.SWITCHING,
}
_OPENING_KINDS = (EventKind.START, EventKind.WAKE, EventKind.SWAP)
_LEAVING_KINDS = (EventKind.SLEEP, EventKind.EVICT, EventKind.STOP)


@dataclass(kw_only=True)
class _Holder:
    """An engine that holds its share now."""

    span: Span
    state: EngineState
    counted_until_s: float
    leaving: RecordEvent | None = None  # The order for the sleep or the stop that is under way.


class GpuTime:
    """The spans in which engines have held their shares, and the GPU-seconds of each model.

    A GPU-second is a whole device for one second. All of this is held in memory only.
    """

    def __init__(self, queries: SchedulerQueries) -> None:
        self._queries = queries
        self._holders: dict[str, _Holder] = {}  # By engine.
        self._ended: deque[Span] = deque(maxlen=MAX_ENDED_SPANS)
        prefix = secrets.token_hex(4)
        self._span_ids = (f"{prefix}-{number}" for number in count())
        self._seconds: defaultdict[tuple[str, GpuUse], float] = defaultdict(float)
        self._untaken_awake_s: defaultdict[str, float] = defaultdict(float)

    def update(
        self, cause: events.Event, decided: Iterable[Action], engines: Collection[str]
    ) -> None:
        """Follow the `engines` that the scheduler has changed, when it `decided` on `cause`."""
        if not engines:
            return
        now = time.time()
        logged = [action for action in decided if isinstance(action, RecordEvent)]
        launcher_lost = isinstance(cause, events.LauncherLost)
        for engine_id in engines:
            engine = self._queries.engine(engine_id)
            own = {event.kind: event for event in logged if event.engine == engine_id}
            if holder := self._holders.get(engine_id):
                self._count(holder)
                if engine and _continues(holder, engine):
                    _advance(holder, engine, own, now)
                    continue
                del self._holders[engine_id]
                holder.span.ended, holder.span.state = now, None
                holder.span.ended_by, holder.span.ended_reason = _why_ended(
                    holder, engine, own, launcher_lost
                )
                self._ended.append(holder.span)
            # A sleeper that is stopped has given its share up already.
            if engine and engine.state not in (EngineState.ASLEEP, EngineState.STOPPING):
                self._open(engine, own, now, is_undone_swap=holder is not None)

    def timeline(self, after: float) -> Timeline:
        """Return the spans that are open, or that ended after the Unix time `after`."""
        spans = [span for span in self._ended if span.ended and span.ended > after]
        spans += [holder.span.model_copy() for holder in self._holders.values()]
        return Timeline(now=time.time(), spans=sorted(spans, key=lambda span: span.began))

    def seconds(self) -> dict[tuple[str, GpuUse], float]:
        """Return each model's GPU-seconds since the controller started."""
        self._count_all()
        return dict(self._seconds)

    def take_awake_seconds(self) -> dict[str, float]:
        """Return each model's GPU-seconds awake since the last call. Each is returned once."""
        self._count_all()
        taken = dict(self._untaken_awake_s)
        self._untaken_awake_s.clear()
        return taken

    def keep_only(self, models: Container[str]) -> None:
        """Drop the totals of models that have gone. Seconds that are yet to be taken stay."""
        for labels in [labels for labels in self._seconds if labels[0] not in models]:
            del self._seconds[labels]

    def _open(
        self,
        engine: EngineView,
        logged: dict[EventKind, RecordEvent],
        now: float,
        *,
        is_undone_swap: bool,
    ) -> None:
        if order := _first_of(logged, _OPENING_KINDS):
            began_by, reason = order.kind.value, order.reason
        elif is_undone_swap:
            began_by, reason = "swap", "a swap to another model did not take place"
        else:
            began_by, reason = "found", "it was already running when the controller found it"
        span = Span(
            id=next(self._span_ids),
            model=model_name(engine.model),
            engine=engine.id,
            launcher=engine.launcher,
            devices=list(engine.devices),
            share=round(float(engine.fraction), 6),
            began=now,
            began_by=began_by,
            began_reason=reason,
        )
        holder = _Holder(span=span, state=engine.state, counted_until_s=time.monotonic())
        self._holders[engine.id] = holder
        _advance(holder, engine, logged, now)

    def _count_all(self) -> None:
        for holder in self._holders.values():
            self._count(holder)

    def _count(self, holder: _Holder) -> None:
        now_s, span, use = time.monotonic(), holder.span, _USES[holder.state]
        seconds = (now_s - holder.counted_until_s) * span.share * len(span.devices)
        holder.counted_until_s = now_s
        self._seconds[span.model, use] += seconds
        if use is GpuUse.AWAKE:
            self._untaken_awake_s[span.model] += seconds


def _continues(holder: _Holder, engine: EngineView) -> bool:
    """Return whether the span goes on. One event may both end a sleep and order the next wake."""
    if engine.state is EngineState.ASLEEP or model_name(engine.model) != holder.span.model:
        return False
    is_activating = engine.state in (EngineState.STARTING, EngineState.WAKING)
    return engine.state is holder.state or not is_activating


def _advance(
    holder: _Holder, engine: EngineView, logged: dict[EventKind, RecordEvent], now: float
) -> None:
    span = holder.span
    was_activating = holder.state in (EngineState.STARTING, EngineState.WAKING)
    holder.state = engine.state
    span.state = engine_state(engine).value
    is_awake = _USES[engine.state] is GpuUse.AWAKE
    # An engine that is only prewarmed is told to sleep at the moment at which it becomes ready.
    if span.awake is None and (is_awake or (was_activating and EventKind.SLEEP in logged)):
        span.awake = now
    if is_awake:  # A sleep or a stop may have been called off.
        span.left = holder.leaving = None
    elif order := _first_of(logged, _LEAVING_KINDS):
        span.left, holder.leaving = now, order


def _why_ended(
    holder: _Holder,
    engine: EngineView | None,
    logged: dict[EventKind, RecordEvent],
    launcher_lost: bool,
) -> tuple[str, str]:
    """Return a span's `ended_by` and `ended_reason`. `engine` is None if it is gone."""
    if launcher_lost and not engine:
        return "lost", "its launcher was lost"
    if failure := logged.get(EventKind.FAIL):
        return "fail", failure.reason
    if holder.leaving:
        is_swap = EventKind.SWAP in logged
        return "swap" if is_swap else holder.leaving.kind.value, holder.leaving.reason
    if order := _first_of(logged, (EventKind.SWAP, EventKind.STOP)):
        return order.kind.value, order.reason
    if engine:
        return "sleep", "its wake was put off, because the device had too little free memory"
    return "stop", "its engine has ended"


def _first_of(
    logged: dict[EventKind, RecordEvent], kinds: Iterable[EventKind]
) -> RecordEvent | None:
    return next((logged[kind] for kind in kinds if kind in logged), None)
