"""A simulated engine runs requests, pauses and resumes them, and reports its stats."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from fma_ray.protocol.engine import EngineStats, StartKind
from fma_ray.scheduling import events
from fma_ray.simulation.batch import Batch
from fma_ray.simulation.clock import Clock
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.result import ServedRequest, SimulationResult
from fma_ray.simulation.workload import SimulatedRequest

# A change of load by less than this fraction is reported only after this long. It would alter no
# decision, and an overloaded engine would otherwise call the scheduler twice for every request.
_SMALL_CHANGE = 1 / 32
_SMALL_CHANGE_S = 10.0


@dataclass(kw_only=True)
class Environment:
    """What all the engines of one simulation share."""

    hardware: SimulatedHardware
    clock: Clock
    result: SimulationResult
    send: Callable[[events.Event], None]  # It gives the scheduler an event.
    on_served: Callable[[ServedRequest], None]
    # By device, the engines that run requests on it.
    busy: defaultdict[str, list["SimulatedEngine"]] = field(
        default_factory=partial(defaultdict, list)
    )


class SimulatedEngine:
    """One engine's requests. `SimulatedLaunchers` times its starts, sleeps and wakes."""

    def __init__(
        self,
        environment: Environment,
        *,
        engine_id: str,
        devices: tuple[str, ...],
        concurrency: int,
        can_pause: bool,
    ) -> None:
        self.id = engine_id
        self.devices = devices
        self.profiled = False
        self.on_idle: Callable[[], None] | None = None  # It is called when its last request ends.
        self._environment = environment
        self._clock = environment.clock
        self._can_pause = can_pause
        self._batch = Batch(concurrency)
        self._is_busy = False  # It takes turns on its devices, to run or to prefill requests.
        self._is_paused = False  # This lasts until its requests have been prefilled again.
        self._resuming = 0  # The requests that have yet to advance after a wake.
        self._resume_s = 0.0
        self._timer = 0  # The number of its latest timer. The earlier ones do nothing.
        self._tickets = 0
        self._unticketed = 0
        self._version = 0
        self._reported_load = 0
        self._reported_at_s = 0.0
        self._report_is_due = False

    @property
    def in_flight(self) -> int:
        return len(self._batch)

    @property
    def is_full(self) -> bool:
        return self._batch.is_full

    @property
    def pausable(self) -> int:
        return len(self._batch) - self._resuming if self._can_pause else 0

    def stats(self) -> EngineStats:
        """Return its stats, for the caller to give to the scheduler."""
        self._version += 1
        self._reported_load, self._reported_at_s = self.in_flight, self._clock.now_s
        return EngineStats(
            engine=self.id,
            in_flight=self._reported_load,
            tickets=self._tickets,
            unticketed=self._unticketed,
            pausable=self.pausable,
            resume_s=self._resume_s,
            profiled=self.profiled,
            version=self._version,
        )

    def submit(self, request: SimulatedRequest, start: StartKind, *, has_ticket: bool) -> None:
        has_to_queue = self._is_paused or self.is_full
        self._batch.enqueue(request, start)
        if not has_to_queue:
            self._run()
        if has_ticket:
            self._tickets += 1
            self._report_soon()
        else:
            self._unticketed += 1
            self._report_change()

    def open_gate(self) -> None:
        """Count tickets afresh, and begin to prefill the requests that a sleep has paused."""
        self._tickets = 0
        if not self._is_paused or self._resuming:
            return
        self._resuming = self.in_flight
        self._set_busy(True)
        batch, hardware = self._batch, self._environment.hardware
        prefill_s = hardware.prefill_s(batch.running, batch.total_progress_s()) * self._turns()
        self._set_timer(prefill_s, partial(self._end_prefill, prefill_s))
        self._report_soon()

    def pause(self) -> None:
        self._batch.advance(self._clock.now_s)
        self._batch.slowdown = None
        self._is_paused = True
        self._halt()

    def cut_off(self) -> None:
        self._batch.advance(self._clock.now_s)
        self._environment.result.cut_off += self.in_flight
        for served in self._batch.end_all():
            self._environment.on_served(served)
        self._is_paused = False
        self._resuming = 0
        self._halt()
        self._report_soon()

    # Running requests

    def _run(self) -> None:
        """Fill the batch, and time the next end of a request."""
        self._batch.advance(self._clock.now_s)
        self._batch.begin_queued()
        self._set_busy(self._batch.running > 0)
        self._update_speed()

    def _halt(self) -> None:
        self._timer += 1
        self._set_busy(False)

    def _set_busy(self, is_busy: bool) -> None:
        """Begin or cease to take turns on its devices, which changes its neighbours' speed."""
        if is_busy == self._is_busy:
            return
        self._is_busy = is_busy
        on_devices = [self._environment.busy[device] for device in self.devices]
        neighbours = [other for engines in on_devices for other in engines if other is not self]
        for engines in on_devices:
            if is_busy:
                engines.append(self)
            else:
                engines.remove(self)
        for neighbour in neighbours:
            neighbour._update_speed()

    def _turns(self) -> int:
        """Count the engines that take turns on the most crowded of its devices."""
        return max(len(self._environment.busy[device]) for device in self.devices)

    def _update_speed(self) -> None:
        batch = self._batch
        if self._is_busy and not self._is_paused:
            batch.advance(self._clock.now_s)
            batch.slowdown = self._environment.hardware.slowdown(batch.running, self._turns())
            self._set_timer(batch.until_next_end_s(), self._end_request)

    def _set_timer(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._timer += 1
        self._clock.call_later(delay_s, partial(self._on_timer, self._timer, callback))

    def _on_timer(self, timer: int, callback: Callable[[], None]) -> None:
        if timer == self._timer:
            callback()

    def _end_prefill(self, prefill_s: float) -> None:
        self._is_paused = False
        self._resuming = 0
        self._resume_s = prefill_s
        self._run()
        self._report()

    def _end_request(self) -> None:
        self._batch.advance(self._clock.now_s)
        self._environment.on_served(self._batch.end_next())
        self._run()
        if self.on_idle and not self.in_flight:
            self.on_idle()
        self._report_change()

    # Reporting

    def _report_change(self) -> None:
        is_small = abs(self.in_flight - self._reported_load) < _SMALL_CHANGE * self._reported_load
        if not is_small or self._clock.now_s >= self._reported_at_s + _SMALL_CHANGE_S:
            self._report()

    def _report_soon(self) -> None:
        """Report once, after the scheduler's present actions have all been carried out."""
        if not self._report_is_due:
            self._report_is_due = True
            self._clock.call_later(0, self._report)

    def _report(self) -> None:
        self._report_is_due = False
        self._environment.send(self.stats())
