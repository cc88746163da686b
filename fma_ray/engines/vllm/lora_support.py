"""Starts vLLM without LoRA if the model's architecture has no support for it.

vLLM would refuse to start, so one adapter would take down its base and the base's whole group. Only
vLLM knows which architectures have that support, so the launcher cannot leave the flags out.
"""

from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from fma_ray.engines.vllm import patches


def disable_lora_where_unsupported() -> None:
    """Have vLLM drop --enable-lora once it has read the config of such a model."""
    arguments_class = import_module("vllm.engine.arg_utils").EngineArgs
    create_model_config = arguments_class.create_model_config

    def create_and_check(arguments: Any) -> Any:
        config = create_model_config(arguments)
        # The check imports the model's code, which may initialise CUDA.
        if patches.run_in_fork(partial(_lacks_lora, config)):
            print(f"vLLM has no LoRA support for {config.architecture}.", flush=True)
            arguments.enable_lora = False
        return config

    arguments_class.create_model_config = create_and_check


def _lacks_lora(model_config: Any) -> bool:
    with suppress(Exception):  # In doubt, the flags stay as they are.
        loader = import_module("vllm.model_executor.model_loader.utils")
        model_class, _ = loader.get_model_architecture(model_config)
        return not getattr(model_class, "supports_lora", False)
    return False
