"""Which driver a model's `engine` stands for."""

from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.torch.driver import TorchDriver
from fma_ray.engines.vllm.driver import VllmDriver

VLLM, TORCH = VllmDriver(), TorchDriver()
BUILT_IN: dict[str, EngineDriver] = {driver.name: driver for driver in (VLLM, TORCH)}


def driver_for(engine: str) -> EngineDriver:
    """Until a device is known, `auto` counts as vLLM: the torch engine takes a few of its flags."""
    return VLLM if engine == "auto" else BUILT_IN.get(engine) or EngineDriver(engine, engine)
