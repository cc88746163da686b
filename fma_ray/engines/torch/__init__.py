"""The built-in engine: `transformers` on a CPU or a GPU, for where vLLM is absent."""

import socket
from collections.abc import Callable, Sequence
from importlib import import_module

from fma_ray.engines.base import EngineSpec, Server
from fma_ray.engines.gate import Secrets
from fma_ray.engines.torch.args import parse_args
from fma_ray.model_files import hub

_PRELOADS = (
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "uvicorn.protocols.http.httptools_impl",
    "uvloop",
)


class TorchServer(Server):
    """Stands in front of the engine, so that a download does not have to import torch."""

    _needs_config = True

    @classmethod
    def preload(cls) -> None:
        for name in (f"{__name__}.engine", *_PRELOADS):
            import_module(name)

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        return hub.require_whole_model(super().fetch(model, args, progress))

    @classmethod
    def _uses_hub(cls, model: str) -> bool:
        return hub.is_name(model)

    @classmethod
    def _check_args(cls, args: Sequence[str]) -> None:
        parse_args(args)

    @classmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: Secrets) -> None:
        from fma_ray.engines.torch.engine import TorchEngine

        TorchEngine._serve(spec, listener, secrets)
