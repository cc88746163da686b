"""The simulated launchers carry out the scheduler's operations, and report each outcome."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import assert_never

from fma_ray.config import Config, ModelConfig
from fma_ray.protocol.engine import AfterDrain, DrainIncomplete, EngineSlept, StartKind
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling import actions, events
from fma_ray.simulation.engine import Environment, SimulatedEngine
from fma_ray.simulation.result import AwakeSpan, SwapRecord

UNLISTED_MODEL = ModelConfig(model="default")  # The settings of a model that the config lacks.


@dataclass(kw_only=True)
class _LaunchedEngine:
    engine: SimulatedEngine
    model: str
    image: WeightImage
    kept: dict[str, WeightImage] = field(default_factory=dict)  # For other models, by name.
    awake_since_s: float | None = None


class SimulatedLaunchers:
    """Stands in for all the launchers of a cluster."""

    def __init__(self, config: Config, environment: Environment) -> None:
        self._config = config
        self._environment = environment
        self._hardware = environment.hardware
        self._clock = environment.clock
        self._launched: dict[str, _LaunchedEngine] = {}

    def engine(self, engine_id: str) -> SimulatedEngine:
        return self._launched[engine_id].engine

    def execute(self, operation: actions.Operation) -> None:
        match operation:
            case actions.Wake():
                self._wake(self._launched[operation.engine])
            case actions.Swap():
                self._swap(self._launched[operation.engine], operation)
            case actions.DropImage(revision=(model, _)):
                del self._launched[operation.engine].kept[model]
                self._environment.result.drops += 1
            case actions.Sleep() | actions.Stop():
                self._drain(self._launched[operation.engine], operation)
            case actions.CloseGate():
                pass  # The routes change at once here, so no request reaches a closed gate.
            case actions.ReopenGate():
                launched = self._launched[operation.engine]
                ready = events.EngineReady(operation.engine, StartKind.AWAKE)
                self._open_gate_later(0, launched, ready)
            case actions.Start():
                self._start(operation)
            case actions.MoveImage():
                self._move_image(self._launched[operation.engine], operation.tier)
            case actions.Fetch():
                self._fetch(operation)
            case _:
                assert_never(operation)

    def begin_recording(self) -> None:
        """Count the present engines, and date the spans of those that are awake from now."""
        self._environment.result.peak_engines = len(self._launched)
        for launched in self._launched.values():
            if launched.awake_since_s is not None:
                launched.awake_since_s = self._clock.now_s

    def end_awake_spans(self) -> None:
        for launched in self._launched.values():
            self._end_awake_span(launched)

    def _fetch(self, fetch: actions.Fetch) -> None:
        finished = events.FetchFinished(
            fetch.launcher,
            fetch.model,
            weight_bytes=self._hardware.measured_weights.get(fetch.model, 0),
            group=self._hardware.groups.get(fetch.model),
        )
        self._send_later(0, finished)

    def _start(self, start: actions.Start) -> None:
        hardware, model = self._hardware, self._config.models.get(start.model, UNLISTED_MODEL)
        engine = SimulatedEngine(
            self._environment,
            engine_id=start.engine,
            devices=start.devices,
            concurrency=hardware.concurrency_of(model),
            can_pause=hardware.can_pause and model.has_built_in_engine,
        )
        image = self._image_of(start.model, Tier.DEVICE)
        launched = _LaunchedEngine(engine=engine, model=start.model, image=image)
        self._launched[start.engine] = launched
        result = self._environment.result
        result.peak_engines = max(result.peak_engines, len(self._launched))

        def end_profiling() -> None:
            engine.profiled = True
            self._environment.send(engine.stats())

        start_s = hardware.start_s_of(model, image.size_bytes)
        ready = events.EngineReady(engine.id, StartKind.WARM)
        if model.driver.can_sleep:  # Any other has no image, and holds its GPUs for all its start.
            self._later(hardware.profile_fraction * start_s, launched, end_profiling)
            group = hardware.groups.get(start.model)
            ready = replace(ready, memory=self._memory(launched), group=group)
        self._open_gate_later(start_s, launched, ready)

    def _wake(self, launched: _LaunchedEngine) -> None:
        image, devices = launched.image, len(launched.engine.devices)
        wake_s = self._hardware.wake_s(image.size_bytes, tier=image.tier, devices=devices)
        ready = events.EngineReady(launched.engine.id, StartKind.HOT)
        self._open_gate_later(wake_s, launched, ready)

    def _swap(self, launched: _LaunchedEngine, swap: actions.Swap) -> None:
        assert not launched.engine.in_flight, "A swap would give requests the wrong weights."
        if swap.options.keep_previous:
            launched.kept[launched.model] = launched.image
        else:
            self._environment.result.drops += 1
        kept = launched.kept.pop(swap.model, None)
        launched.model = swap.model
        launched.image = image = kept or self._image_of(swap.model, swap.options.tier)
        if not swap.options.wake:
            return
        if kept:
            swap_s = self._hardware.wake_s(image.size_bytes, tier=image.tier)
        else:
            swap_s = self._hardware.first_load_s(image.size_bytes, image.tier)
        self._environment.result.swaps.append(SwapRecord(self._clock.now_s, is_first_load=not kept))
        ready = events.EngineReady(swap.engine, StartKind.HOT, self._memory(launched))
        self._open_gate_later(swap_s, launched, ready)

    def _open_gate_later(
        self, delay_s: float, launched: _LaunchedEngine, ready: events.EngineReady
    ) -> None:
        def open_gate() -> None:
            if launched.awake_since_s is None:
                launched.awake_since_s = self._clock.now_s
            launched.engine.open_gate()
            self._environment.send(ready)

        self._later(delay_s, launched, open_gate)

    def _drain(self, launched: _LaunchedEngine, operation: actions.Sleep | actions.Stop) -> None:
        """Give the engine's requests the drain's time to end, and then go on with `operation`."""
        engine = launched.engine
        if not (engine.in_flight and operation.drain.timeout_s):
            self._end_drain(launched, operation)
            return

        def end_drain() -> None:
            if engine.on_idle is end_drain:  # Otherwise it has ended already.
                engine.on_idle = None
                self._end_drain(launched, operation)

        engine.on_idle = end_drain
        self._later(operation.drain.timeout_s, launched, end_drain)

    def _end_drain(
        self, launched: _LaunchedEngine, operation: actions.Sleep | actions.Stop
    ) -> None:
        engine, then = launched.engine, operation.drain.then
        if engine.in_flight:
            may_pause = then is AfterDrain.PAUSE and isinstance(operation, actions.Sleep)
            if may_pause and engine.pausable == engine.in_flight:
                engine.pause()
            elif then is AfterDrain.CUT_OFF:
                engine.cut_off()
            else:
                self._send_later(0, DrainIncomplete(engine.id, engine.stats()))
                return
        self._end_awake_span(launched)
        if isinstance(operation, actions.Sleep):
            self._sleep(launched, operation)
        else:
            del self._launched[engine.id]
            stop_s = self._hardware.sleep_s(launched.image.size_bytes)
            self._send_later(stop_s, events.EngineExited(engine.id))

    def _sleep(self, launched: _LaunchedEngine, sleep: actions.Sleep) -> None:
        engine, stores_in = launched.engine, None
        if launched.image.tier is Tier.DEVICE:
            stores_in = sleep.tier
            launched.image = self._image_of(launched.model, sleep.tier)
        stats = engine.stats() if engine.in_flight else None
        sleep_s = self._hardware.sleep_s(launched.image.size_bytes, stores_in=stores_in)
        slept = EngineSlept(engine.id, self._memory(launched), stats)
        # Before a swap, the engine only drains.
        self._send_later(0 if sleep.swap_follows else sleep_s, slept)

    def _move_image(self, launched: _LaunchedEngine, tier: Tier) -> None:
        def end_move() -> None:
            launched.image = replace(launched.image, tier=tier)
            self._environment.send(events.ImageMoved(launched.engine.id, self._memory(launched)))

        self._later(launched.image.size_bytes / self._hardware.disk_bytes_per_s, launched, end_move)

    def _image_of(self, name: str, tier: Tier) -> WeightImage:
        """Return a model's image. Its engines on one node share that, because it has one id."""
        model = self._config.models.get(name, UNLISTED_MODEL)
        size_bytes = self._hardware.weight_bytes(name, model, self._config)
        image_id = "" if tier is Tier.DEVICE else f"image of {name}"
        return WeightImage(size_bytes=size_bytes, tier=tier, id=image_id)

    def _memory(self, launched: _LaunchedEngine) -> SleeperMemory:
        return SleeperMemory(
            residue_bytes=self._hardware.residue_bytes,
            host_bytes=self._hardware.process_bytes * len(launched.engine.devices),
            image=launched.image,
        )

    def _end_awake_span(self, launched: _LaunchedEngine) -> None:
        if launched.awake_since_s is None:
            return
        span = AwakeSpan(
            model=launched.model,
            devices=launched.engine.devices,
            from_s=launched.awake_since_s,
            to_s=self._clock.now_s,
        )
        self._environment.result.spans.append(span)
        launched.awake_since_s = None

    def _later(self, delay_s: float, launched: _LaunchedEngine, step: Callable[[], None]) -> None:
        """Take a step of an operation after `delay_s`, unless its engine is stopped meanwhile."""

        def take_step() -> None:
            if launched.engine.id in self._launched:
                step()

        self._clock.call_later(delay_s, take_step)

    def _send_later(self, delay_s: float, event: events.Event) -> None:
        self._clock.call_later(delay_s, partial(self._environment.send, event))
