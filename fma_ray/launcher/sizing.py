"""What a new engine is told: its model, its devices, and how much memory it may take."""

from collections.abc import Sequence
from dataclasses import replace

from fma_ray.capacity.policies import capacity_of
from fma_ray.config import ModelConfig
from fma_ray.config.schema import Budgets
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher.memory import memory_fraction
from fma_ray.launcher.scale import Readings
from fma_ray.protocol.shares import Share


class Sizing:
    """For one revision of a model on one launcher.

    An engine may size its KV cache from the whole card's free memory, which awake neighbours
    disturb. So where a card is shared, later engines are given the size that an earlier one found.
    """

    def __init__(
        self,
        name: str,
        model: ModelConfig,
        location: str,
        *,
        driver: EngineDriver,
        budgets: Budgets,
        default_args: Sequence[str] = (),
        weight_bytes: int = 0,
    ) -> None:
        self.weight_bytes = weight_bytes
        self._driver = driver
        self._budgets = budgets
        self._spec = EngineSpec(
            names=[name, *model.aliases],
            model=location,
            args=[*default_args, *model.args],
            device_count=model.share.devices,
            sleep_level=model.sleep_level,
        )
        self._measured_args: dict[tuple[str, float], list[str]] = {}
        self._last: dict[str, tuple[str, float]] = {}

    def describe(self, engine_id: str, share: Share, free: Readings) -> EngineSpec:
        if not free:
            return self._spec
        fraction = min(
            memory_fraction(gpu, capacity_of(gpu, self._budgets), share, memory.free_bytes)
            for gpu, memory in free.items()
        )
        spec = replace(self._spec, device="cuda", memory_fraction=fraction)
        gpu = next(iter(free))
        if share.fraction or share.size_bytes or gpu.portion < 1:
            key = self._last[engine_id] = (gpu.name, fraction)
            # The user's own flags come later, and win.
            spec = replace(spec, args=[*self._measured_args.get(key, ()), *spec.args])
        return spec

    def learn(self, engine_id: str, log: str, *, disturbed: bool) -> None:
        """From the log of an engine that has started, unless a neighbour changed meanwhile."""
        key = self._last.pop(engine_id, None)
        if key and not disturbed and (args := self._driver.measured_args(self._spec.args, log)):
            self._measured_args.setdefault(key, args)

    def forget(self, engine_id: str) -> None:
        """For an engine that failed to start. The size that it was given may be why.

        It may come from a measurement that was upset too little to be noticed, or have been
        rounded to less than the model's longest sequence needs.
        """
        if key := self._last.pop(engine_id, None):
            self._measured_args.pop(key, None)
