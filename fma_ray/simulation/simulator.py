"""Simulated hosts and a gateway around the real scheduler.

Operations take fixed times, and a request takes its duration however many others run beside it.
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
from fma_ray.protocol.engine import EngineStats, StartKind
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.routing import least_loaded
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import Scheduler, actions, events
from fma_ray.simulation.tables import Table
from fma_ray.simulation.workload import Request


@dataclass(frozen=True, kw_only=True)
class Hardware:
    gpus: int
    gpus_per_node: int = 8
    gpu_bytes: int = 80 * 2**30
    residue_bytes: int = 2**29
    sleep_s: float = 1.0
    wake_s: float = 1.0
    start_s: float = 30.0

    def launchers(self, config: Config) -> list[events.LauncherJoined]:
        capacity, launchers = (
            DeviceCapacity(self.gpu_bytes, reserve=config.budgets.reserve(self.gpu_bytes)),
            [],
        )
        for first in range(0, self.gpus, self.gpus_per_node):
            indices = range(first, min(self.gpus, first + self.gpus_per_node))
            capacities = {f"GPU {index}": capacity for index in indices}
            launchers += feasibility.launchers_of(f"node {first}", capacities, config.launchers)
        return launchers


class Served(NamedTuple):
    at_s: float
    model: str
    wait_s: float
    start: StartKind


class Span(NamedTuple):
    """A stretch in which an engine was awake or draining."""

    model: str
    devices: tuple[str, ...]
    from_s: float
    to_s: float


@dataclass
class SimulationResult:
    """What happened from the first request on. Times count from the trace's zero."""

    served: Table[Served] = field(default_factory=partial(Table, Served))
    refusals: Counter[str] = field(default_factory=Counter)  # By message.
    cut_off: int = 0
    notes: Counter[str] = field(default_factory=Counter)  # By kind.
    spans: Table[Span] = field(default_factory=partial(Table, Span))
    end_s: float = 0.0


@dataclass
class _Engine:
    id: str
    model: str
    devices: tuple[str, ...]
    up_since_s: float | None = None
    running: set[int] = field(default_factory=set)
    tickets: int = 0
    direct: int = 0


class Simulator:
    def __init__(self, config: Config, hardware: Hardware, core: Scheduler | None = None) -> None:
        self._config, self._hardware = config, hardware
        self._core = core or Scheduler(limits(config.budgets))
        self._now_s = self._zero_s = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._engines: dict[str, _Engine] = {}
        self._routes: dict[str, tuple[str, ...]] = {}
        self._requests: Sequence[Request] = ()
        self._unfinished = 0
        self._record = SimulationResult()

    def run(self, requests: Sequence[Request]) -> SimulationResult:
        """`requests` are in order of time. They begin once preloading is over."""
        default = policy(ModelConfig(model="default"), self._config.budgets)
        listed = policies(self._config)
        unlisted = {request.model: default for request in requests if request.model not in listed}
        self._send(events.ModelsConfigured(listed | unlisted))
        for launcher in self._hardware.launchers(self._config):
            self._send(launcher)
        self._send(events.InitialSyncDone())
        while self._agenda or self._core.next_tick_s <= self._now_s:
            self._step()
        self._zero_s, self._record = self._now_s, SimulationResult()
        self._requests, self._unfinished = requests, len(requests)
        if requests:
            self._at(self._zero_s + requests[0].at_s, partial(self._arrive, 0))
        while self._unfinished:
            self._step()
        for engine in self._engines.values():
            self._go_down(engine)
        self._record.end_s = self._now_s - self._zero_s
        return self._record

    def _step(self) -> None:
        tick_s = self._core.next_tick_s
        if self._agenda and self._agenda[0][0] <= tick_s:
            self._now_s, _, happen = heapq.heappop(self._agenda)
            happen()
        else:
            assert tick_s < math.inf, "A request waits, and nothing more will happen."
            self._now_s = max(self._now_s, tick_s)
            self._send(events.Tick())

    def _at(self, at_s: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (at_s, next(self._order), happen))

    def _report(self, delay_s: float, event: events.Event) -> None:
        self._at(self._now_s + delay_s, partial(self._send, event))

    # Requests

    def _arrive(self, number: int) -> None:
        if number + 1 < len(self._requests):
            next_s = self._zero_s + self._requests[number + 1].at_s
            self._at(next_s, partial(self._arrive, number + 1))
        model = self._requests[number].model
        if not (route := self._routes.get(model)):
            return self._send(events.ModelRequested(str(number), model))
        engine = least_loaded((self._engines[key] for key in route), lambda e: len(e.running))
        engine.direct += 1
        return self._serve(number, engine, StartKind.AWAKE)

    def _serve(self, number: int, engine: _Engine, start: StartKind) -> None:
        at_s, model, duration_s = self._requests[number]
        wait_s = self._now_s - (self._zero_s + at_s)
        self._record.served.append(Served(at_s, model, wait_s, start))
        engine.running.add(number)
        self._at(self._now_s, partial(self._read, engine))
        self._at(self._now_s + duration_s, partial(self._finish, number, engine))

    def _finish(self, number: int, engine: _Engine) -> None:
        if number in engine.running:
            engine.running.remove(number)
            self._unfinished -= 1
            self._read(engine)

    def _read(self, engine: _Engine) -> None:
        self._send(EngineStats(engine.id, len(engine.running), engine.tickets, engine.direct))

    # Actions

    def _send(self, event: events.Event) -> None:
        for action in self._core.handle(event, self._now_s):
            match action:
                case actions.PublishRoutes(model, engines):
                    self._routes[model] = engines
                case actions.Admit(waiter, engine, start):
                    self._engines[engine].tickets += 1
                    self._serve(int(waiter), self._engines[engine], start)
                case actions.Reject(_, error):
                    self._record.refusals[error.message] += 1
                    self._unfinished -= 1
                case actions.RecordEvent(kind=kind):
                    self._record.notes[kind] += 1
                case actions.Fetch(launcher, model):
                    self._report(0, events.FetchFinished(launcher, model))
                case actions.Start(_, key, model, devices, _):
                    self._engines[key] = _Engine(key, model, devices)
                    self._at(
                        self._now_s + self._hardware.start_s,
                        partial(self._open, key, StartKind.WARM),
                    )
                case actions.Wake(_, key):
                    self._at(
                        self._now_s + self._hardware.wake_s, partial(self._open, key, StartKind.HOT)
                    )
                case actions.ReopenGate(_, key):
                    self._at(self._now_s, partial(self._open, key, StartKind.AWAKE))
                case actions.Sleep() | actions.Stop():
                    self._put_away(action)

    def _open(self, key: str, start: StartKind) -> None:
        if engine := self._engines.get(key):  # Unless its start was called off.
            engine.tickets = 0
            engine.up_since_s = self._now_s if engine.up_since_s is None else engine.up_since_s
            self._send(events.EngineReady(key, start))

    def _put_away(self, action: actions.Sleep | actions.Stop) -> None:
        """Readings are exact here, so a request that is still running has had its drain."""
        engine = self._engines[action.engine]
        if engine.running:
            self._record.cut_off += len(engine.running)
            self._unfinished -= len(engine.running)
            engine.running.clear()
            self._at(self._now_s, partial(self._read, engine))
        self._go_down(engine)
        if isinstance(action, actions.Sleep):
            memory = SleeperMemory(self._hardware.residue_bytes)
            self._report(self._hardware.sleep_s, events.EngineSlept(action.engine, memory))
        else:
            del self._engines[action.engine]
            self._report(self._hardware.sleep_s, events.EngineExited(action.engine))

    def _go_down(self, engine: _Engine) -> None:
        if engine.up_since_s is not None:
            times = (engine.up_since_s - self._zero_s, self._now_s - self._zero_s)
            self._record.spans.append(Span(engine.model, engine.devices, *times))
            engine.up_since_s = None
