"""What a new engine is told: its model, its devices, and how much memory it may take."""

from dataclasses import replace

from fma_ray.config import ModelConfig
from fma_ray.engines import vllm
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.flags import flag_name
from fma_ray.launcher.memory import memory_fraction
from fma_ray.launcher.scale import Readings
from fma_ray.scheduling.shares import Share


class Sizing:
    """For one revision of a model on one launcher.

    vLLM sizes its KV cache from the whole card's free memory, which awake neighbours disturb. So
    where a card is shared, later engines are given the size that the first one found.
    """

    def __init__(self, name: str, model: ModelConfig, location: str, reserve: float) -> None:
        self.location = location
        self._reserve = reserve
        self._spec = EngineSpec(
            names=[name, *model.aliases],
            model=location,
            args=model.args,
            device_count=model.share.devices,
            sleep_level=model.sleep_level,
        )
        self._cache_bytes: dict[tuple[str, float], int] = {}
        self._last: dict[str, tuple[str, float]] = {}

    def describe(self, engine_id: str, share: Share, free: Readings) -> EngineSpec:
        if not free:
            return self._spec
        fraction = min(
            memory_fraction(gpu, self._reserve, share, memory.free_bytes)
            for gpu, memory in free.items()
        )
        spec = replace(self._spec, device="cuda", memory_fraction=fraction)
        gpu = next(iter(free))
        shared = share.fraction or share.size_bytes or gpu.portion < 1
        if shared and vllm.MEASURING_FLAG not in map(flag_name, spec.args):
            key = self._last[engine_id] = (gpu.name, fraction)
            if size := self._cache_bytes.get(key):  # The user's own flag comes later, and wins.
                spec = replace(spec, args=[vllm.CACHE_SIZE_FLAG, str(size), *spec.args])
        return spec

    def learn(self, engine_id: str, log: str) -> None:
        """From the log of an engine that has started."""
        if (key := self._last.pop(engine_id, None)) and (size := vllm.cache_size_in(log)):
            self._cache_bytes.setdefault(key, size)

    def forget(self, engine_id: str) -> None:
        """For an engine that failed to start. The size that it was given may be why.

        It may come from a measurement that was upset too little for vLLM to notice, or have been
        rounded to less than the model's longest sequence needs.
        """
        if key := self._last.pop(engine_id, None):
            self._cache_bytes.pop(key, None)
