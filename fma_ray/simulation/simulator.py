"""The simulator stands in for the launchers and a gateway around the real scheduler.

It is a discrete-event simulation: the clock jumps from one scheduled callback to the next. Each
operation on an engine takes a fixed time, and a request takes its duration however many others run
beside it.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from fma_ray.capacity import feasibility
from fma_ray.capacity.policies import limits, policies, policy
from fma_ray.config import Config, ModelConfig
from fma_ray.protocol.engine import EngineSlept, EngineStats, StartKind
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.routing import least_loaded
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import Scheduler, actions, events
from fma_ray.simulation.packed_list import PackedList
from fma_ray.simulation.workload import SimulatedRequest


@dataclass(frozen=True, kw_only=True)
class SimulatedHardware:
    """A cluster of identical GPUs, and the time that any model takes to switch on it."""

    gpus: int
    gpus_per_node: int = 8
    gpu_bytes: int = 80 * 2**30
    residue_bytes: int = 2**29
    sleep_s: float = 1.0  # A stop takes as long.
    wake_s: float = 1.0
    start_s: float = 30.0

    def launchers(self, config: Config) -> list[events.LauncherJoined]:
        """Return the launchers that `config` would run on this cluster."""
        reserve = config.budgets.reserve(self.gpu_bytes)
        capacity = DeviceCapacity(memory_bytes=self.gpu_bytes, reserve=reserve)
        launchers = []
        for first in range(0, self.gpus, self.gpus_per_node):
            indices = range(first, min(self.gpus, first + self.gpus_per_node))
            capacities = {f"GPU {index}": capacity for index in indices}
            launchers += feasibility.launchers_of(f"node {first}", capacities, config.launchers)
        return launchers


class ServedRequest(NamedTuple):
    """A request that reached an engine: when it arrived, how long it waited, and for what."""

    at_s: float
    model: str
    wait_s: float
    start: StartKind


class AwakeSpan(NamedTuple):
    """A period in which an engine was awake or draining."""

    model: str
    devices: tuple[str, ...]
    from_s: float
    to_s: float


@dataclass(kw_only=True)
class SimulationResult:
    """What happened after preloading. Times are on the requests' own clock."""

    served: PackedList[ServedRequest] = field(default_factory=partial(PackedList, ServedRequest))
    refusals: Counter[str] = field(default_factory=Counter)  # By error message.
    cut_off: int = 0  # Requests that outlasted a drain.
    event_counts: Counter[actions.EventKind] = field(default_factory=Counter)
    spans: PackedList[AwakeSpan] = field(default_factory=partial(PackedList, AwakeSpan))
    end_s: float = 0.0


@dataclass(kw_only=True)
class _SimulatedEngine:
    id: str
    model: str
    devices: tuple[str, ...]
    awake_since_s: float | None = None
    running: set[int] = field(default_factory=set)  # The indices of its requests in flight.
    tickets: int = 0  # This and `unticketed` count requests as in EngineStats.
    unticketed: int = 0


class Simulator:
    """Runs one simulation. Give it a `scheduler` to observe or time that from outside."""

    def __init__(
        self, config: Config, hardware: SimulatedHardware, scheduler: Scheduler | None = None
    ) -> None:
        self._config = config
        self._hardware = hardware
        self._scheduler = scheduler or Scheduler(limits(config.budgets))
        self._now_s = 0.0
        self._preloaded_at_s = 0.0  # The requests' clock starts here.
        # This is a heap. The sequence number keeps callbacks for the same time in order.
        self._callbacks: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence = count()
        self._engines: dict[str, _SimulatedEngine] = {}
        self._routes: dict[str, tuple[str, ...]] = {}
        self._requests: Sequence[SimulatedRequest] = ()
        self._unfinished = 0
        self._result = SimulationResult()

    def run(self, requests: Sequence[SimulatedRequest]) -> SimulationResult:
        """Preload the config's models, and then serve `requests`, which are in order of time."""
        self._preload(requests)
        self._preloaded_at_s = self._now_s
        self._result = SimulationResult()  # The starts and sleeps of preloading do not count.
        self._requests = requests
        self._unfinished = len(requests)
        self._schedule_arrival(0)
        while self._unfinished:
            self._step()
        for engine in self._engines.values():
            self._end_awake_span(engine)
        self._result.end_s = self._now_s - self._preloaded_at_s
        return self._result

    def _preload(self, requests: Sequence[SimulatedRequest]) -> None:
        """Give the scheduler its models and launchers, and run until it has nothing left to do."""
        default = policy(ModelConfig(model="default"), self._config.budgets)
        listed = policies(self._config)
        unlisted = {request.model: default for request in requests if request.model not in listed}
        self._send(events.ModelsConfigured(policies=listed | unlisted))
        for launcher in self._hardware.launchers(self._config):
            self._send(launcher)
        self._send(events.InitialSyncDone())
        while self._callbacks or self._scheduler.next_tick_s <= self._now_s:
            self._step()

    # The clock

    def _step(self) -> None:
        """Advance to the next callback or the scheduler's next tick, whichever comes first."""
        tick_s = self._scheduler.next_tick_s
        if self._callbacks and self._callbacks[0][0] <= tick_s:
            self._now_s, _, callback = heapq.heappop(self._callbacks)
            callback()
        else:
            assert tick_s < math.inf, "A request is waiting, but the scheduler has nothing to do."
            self._now_s = max(self._now_s, tick_s)
            self._send(events.Tick())

    def _call_at(self, at_s: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._callbacks, (at_s, next(self._sequence), callback))

    def _call_later(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._call_at(self._now_s + delay_s, callback)

    def _send_later(self, delay_s: float, event: events.Event) -> None:
        self._call_later(delay_s, partial(self._send, event))

    # The gateway's side: requests

    def _schedule_arrival(self, index: int) -> None:
        """Schedule one arrival. Each schedules the next, so that the heap stays small."""
        if index < len(self._requests):
            at_s = self._preloaded_at_s + self._requests[index].at_s
            self._call_at(at_s, partial(self._arrive, index))

    def _arrive(self, index: int) -> None:
        self._schedule_arrival(index + 1)
        model = self._requests[index].model
        if engine_ids := self._routes.get(model):
            replicas = (self._engines[engine_id] for engine_id in engine_ids)
            engine = least_loaded(replicas, lambda replica: len(replica.running))
            engine.unticketed += 1
            self._serve(index, engine, StartKind.AWAKE)
        else:
            self._send(events.ModelRequested(waiter=str(index), model=model))

    def _serve(self, index: int, engine: _SimulatedEngine, start: StartKind) -> None:
        request = self._requests[index]
        wait_s = self._now_s - (self._preloaded_at_s + request.at_s)
        self._result.served.append(
            ServedRequest(at_s=request.at_s, model=request.model, wait_s=wait_s, start=start)
        )
        engine.running.add(index)
        self._call_later(0, partial(self._send_stats, engine))
        self._call_later(request.duration_s, partial(self._finish, index, engine))

    def _finish(self, index: int, engine: _SimulatedEngine) -> None:
        if index in engine.running:  # Otherwise a drain has cut it off.
            engine.running.remove(index)
            self._unfinished -= 1
            self._send_stats(engine)

    def _send_stats(self, engine: _SimulatedEngine) -> None:
        stats = EngineStats(
            engine=engine.id,
            in_flight=len(engine.running),
            tickets=engine.tickets,
            unticketed=engine.unticketed,
        )
        self._send(stats)

    # The launchers' side: the scheduler's actions

    def _send(self, event: events.Event) -> None:
        """Give the scheduler an event, and carry out the actions that it returns."""
        for action in self._scheduler.handle(event, self._now_s):
            self._execute(action)

    def _execute(self, action: actions.Action) -> None:
        match action:
            case actions.PublishRoutes():
                self._routes[action.model] = action.engines
            case actions.Admit():
                engine = self._engines[action.engine]
                engine.tickets += 1
                self._serve(int(action.waiter), engine, action.start)
            case actions.Reject():
                self._result.refusals[action.error.message] += 1
                self._unfinished -= 1
            case actions.RecordEvent():
                self._result.event_counts[action.kind] += 1
            case actions.Fetch():
                finished = events.FetchFinished(launcher=action.launcher, model=action.model)
                self._send_later(0, finished)
            case actions.Start():
                self._engines[action.engine] = _SimulatedEngine(
                    id=action.engine, model=action.model, devices=action.devices
                )
                self._open_gate_later(self._hardware.start_s, action.engine, StartKind.WARM)
            case actions.Wake():
                self._open_gate_later(self._hardware.wake_s, action.engine, StartKind.HOT)
            case actions.ReopenGate():
                self._open_gate_later(0, action.engine, StartKind.AWAKE)
            case actions.Sleep():
                self._deactivate(self._engines[action.engine])
                memory = SleeperMemory(residue_bytes=self._hardware.residue_bytes)
                slept = EngineSlept(engine=action.engine, memory=memory)
                self._send_later(self._hardware.sleep_s, slept)
            case actions.Stop():
                self._deactivate(self._engines.pop(action.engine))
                self._send_later(self._hardware.sleep_s, events.EngineExited(engine=action.engine))

    def _open_gate_later(self, delay_s: float, engine_id: str, start: StartKind) -> None:
        self._call_later(delay_s, partial(self._open_gate, engine_id, start))

    def _open_gate(self, engine_id: str, start: StartKind) -> None:
        engine = self._engines.get(engine_id)
        if engine is None:  # The engine was stopped while it started.
            return
        engine.tickets = 0
        if engine.awake_since_s is None:
            engine.awake_since_s = self._now_s
        self._send(events.EngineReady(engine=engine_id, start=start))

    def _deactivate(self, engine: _SimulatedEngine) -> None:
        """Cut off the requests of an engine that is about to sleep or stop.

        The scheduler's stats are never stale here, so any such request has had its full drain.
        """
        if engine.running:
            self._result.cut_off += len(engine.running)
            self._unfinished -= len(engine.running)
            engine.running.clear()
            self._call_later(0, partial(self._send_stats, engine))
        self._end_awake_span(engine)

    def _end_awake_span(self, engine: _SimulatedEngine) -> None:
        if engine.awake_since_s is None:
            return
        span = AwakeSpan(
            model=engine.model,
            devices=engine.devices,
            from_s=engine.awake_since_s - self._preloaded_at_s,
            to_s=self._now_s - self._preloaded_at_s,
        )
        self._result.spans.append(span)
        engine.awake_since_s = None
