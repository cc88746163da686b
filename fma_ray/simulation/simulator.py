"""The simulator runs the real scheduler, and stands in for the controller and a gateway around it.

It is a discrete-event simulation: the clock jumps to the next arrival, the next step of an engine,
or the scheduler's next tick.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from fma_ray.capacity.policies import limits, policies, policy
from fma_ray.config import Config
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.routing import least_loaded
from fma_ray.scheduling import Scheduler, actions, events
from fma_ray.simulation.clock import Clock
from fma_ray.simulation.engine import Environment
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.launchers import UNLISTED_MODEL, SimulatedLaunchers
from fma_ray.simulation.result import ServedRequest, SimulationResult
from fma_ray.simulation.workload import SimulatedRequest

_PROGRESS_STEP = 256

# It is called from time to time, with the number of GPUs and of the requests that have ended.
ProgressCallback = Callable[[int, int], None]


class Simulator:
    """Runs one simulation. Give it a `scheduler` to observe or time that from outside."""

    def __init__(
        self,
        config: Config,
        hardware: SimulatedHardware,
        scheduler: Scheduler | None = None,
        *,
        progress: ProgressCallback | None = None,
    ) -> None:
        self._config = config
        self._hardware = hardware
        self._scheduler = scheduler or Scheduler(limits(config.budgets))
        self._progress = progress
        self._clock = Clock()
        # The clock is set back to 0 after preloading. The scheduler's time is this much ahead.
        self._preloading_s = 0.0
        self._scheduler_s = 0.0  # The scheduler's time, which must never go back.
        self._environment = Environment(
            hardware=hardware,
            clock=self._clock,
            result=SimulationResult(),
            send=self._send,
            on_served=self._on_served,
        )
        self._launchers = SimulatedLaunchers(config, self._environment)
        self._routes: dict[str, tuple[str, ...]] = {}
        self._arrivals: Iterator[tuple[int, SimulatedRequest]] = iter(())
        self._waiters: dict[str, SimulatedRequest] = {}
        self._ended = 0

    def run(self, requests: Sequence[SimulatedRequest]) -> SimulationResult:
        """Preload the config's models, and then serve `requests`, which are in order of time."""
        self._preload(requests)
        self._preloading_s, self._clock.now_s = self._clock.now_s, 0.0
        # The starts and sleeps of preloading do not count.
        result = self._environment.result = SimulationResult()
        self._launchers.begin_recording()
        self._arrivals = enumerate(requests)
        self._schedule_arrival()
        total = len(requests)
        while self._ended < total:
            self._step()
        self._launchers.end_awake_spans()
        result.end_s = self._clock.now_s
        return result

    def _preload(self, requests: Sequence[SimulatedRequest]) -> None:
        """Give the scheduler its models and launchers, and run until it has nothing left to do."""
        default = policy(UNLISTED_MODEL, self._config.budgets)
        plan = self._hardware.plan(self._config)
        listed = {
            name: replace(each, planned=plan.get(name, {}))
            for name, each in policies(self._config).items()
        }
        unlisted = {request.model: default for request in requests if request.model not in listed}
        self._send(events.ModelsConfigured(policies=listed | unlisted))
        for launcher in self._hardware.launchers(self._config):
            self._send(launcher)
        self._send(events.InitialSyncDone())
        clock = self._clock
        while clock.next_due_s < math.inf or self._scheduler.next_tick_s <= clock.now_s:
            self._step()

    def _step(self) -> None:
        """Advance to the next callback or the scheduler's next tick, whichever comes first."""
        clock, tick_s = self._clock, self._scheduler.next_tick_s
        due_s = clock.next_due_s
        assert min(due_s, tick_s) < math.inf, "A request waits, but the scheduler does nothing."
        if due_s + self._preloading_s <= tick_s:
            clock.run_next()
        else:
            clock.now_s = max(clock.now_s, tick_s - self._preloading_s)
            # Rounding must not leave the scheduler's time just short of its tick.
            self._scheduler_s = max(self._scheduler_s, tick_s)
            self._send(events.Tick())

    def _schedule_arrival(self) -> None:
        """Schedule one arrival. Each schedules the next, so that the clock holds few callbacks."""
        if arrival := next(self._arrivals, None):
            index, request = arrival
            self._clock.call_at(request.at_s, partial(self._arrive, index, request))

    def _arrive(self, index: int, request: SimulatedRequest) -> None:
        self._schedule_arrival()
        if engine_ids := self._routes.get(request.model):
            replicas = map(self._launchers.engine, engine_ids)
            engine = least_loaded(replicas, lambda replica: replica.in_flight)
            if engine.is_full and len(engine_ids) >= self._max_replicas(request.model):
                self._environment.result.found_full[request.model] += 1
            engine.submit(request, StartKind.AWAKE, has_ticket=False)
        else:
            self._waiters[str(index)] = request
            self._send(events.ModelRequested(waiter=str(index), model=request.model))

    def _max_replicas(self, model: str) -> int:
        return self._config.models.get(model, UNLISTED_MODEL).replicas.max

    def _on_served(self, served: ServedRequest) -> None:
        self._environment.result.served.append(served)
        self._count_end()

    def _count_end(self) -> None:
        self._ended += 1
        if self._progress and not self._ended % _PROGRESS_STEP:
            self._progress(self._hardware.gpus, self._ended)

    def _send(self, event: events.Event) -> None:
        """Give the scheduler an event, and carry out the actions that it returns."""
        self._scheduler_s = max(self._scheduler_s, self._clock.now_s + self._preloading_s)
        for action in self._scheduler.handle(event, self._scheduler_s):
            self._execute(action)

    def _execute(self, action: actions.Action) -> None:
        match action:
            case actions.RecordEvent():
                self._environment.result.event_counts[action.kind] += 1
            case actions.PublishRoutes():
                self._routes[action.model] = action.engines
            case actions.Admit():
                engine = self._launchers.engine(action.engine)
                engine.submit(self._waiters.pop(action.waiter), action.start, has_ticket=True)
            case actions.Reject():
                del self._waiters[action.waiter]
                self._environment.result.refusals[action.error.message] += 1
                self._count_end()
            case actions.CancelFetch() | actions.ConfirmCommand():
                pass  # A simulated download takes no time, and nobody gives commands.
            case _:
                self._launchers.execute(action)
