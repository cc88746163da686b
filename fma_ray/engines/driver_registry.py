"""The built-in engine kinds, and the lookup from a model's `engine` key to its driver."""

from fma_ray.engines.command.driver import CommandDriver
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.llama_cpp.driver import LlamaCppDriver
from fma_ray.engines.torch.driver import TorchDriver
from fma_ray.engines.vllm.driver import VllmDriver
from fma_ray.model_files import gguf_names

VLLM = VllmDriver()
TORCH = TorchDriver()
LLAMA_CPP = LlamaCppDriver()
COMMAND = CommandDriver(name="command", server="fma_ray.engines.command.server:CommandServer")
# The kinds that a model's `engine` key may name.
BUILT_IN: dict[str, EngineDriver] = {driver.name: driver for driver in (VLLM, TORCH, LLAMA_CPP)}


def driver_of(*, engine: str, model: str, has_command: bool) -> EngineDriver:
    """Return the driver for a model that has these keys in its config."""
    if has_command:
        return COMMAND
    if engine == "auto" and gguf_names.is_gguf(model):
        return LLAMA_CPP
    return driver_for(engine)


def driver_for(engine: str) -> EngineDriver:
    """Return the driver for `engine`: a built-in kind, `auto`, or an `Engine`'s import path.

    Only a launcher, which knows its devices, can decide what `auto` means. Elsewhere `auto` counts
    as vLLM, because the torch engine's few flags are all vLLM's too.
    """
    if engine == "auto":
        return VLLM
    return BUILT_IN.get(engine) or EngineDriver(name=engine, server=engine)
