"""The torch engine's server half.

It is apart from `TorchEngine`, so that a download or a check of flags does not import torch.
"""

import socket
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from fma_ray.engines.base import EngineServer, EngineSpec
from fma_ray.engines.gate import GateSecrets
from fma_ray.engines.torch.flags import parse_args
from fma_ray.engines.torch.support import served_kind
from fma_ray.model_files import hub, summary, validation

# The engine, and the modules that transformers and uvicorn would import only during a start.
_PRELOADED_MODULES = (
    "fma_ray.engines.torch.engine",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "uvicorn.protocols.http.httptools_impl",
    "uvloop",
)


class TorchServer(EngineServer):
    """The server that downloads a model for `TorchEngine`, and imports that only to run it."""

    _needs_config = True

    @classmethod
    def preload(cls) -> None:
        for module in _PRELOADED_MODULES:
            import_module(module)

    @classmethod
    def fetch(cls, model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
        directory = validation.require_whole_model(super().fetch(model, args, progress))
        served_kind(summary.read(Path(directory)))  # It refuses before another model has to sleep.
        return directory

    @classmethod
    def _uses_hub(cls, model: str) -> bool:
        return hub.is_name(model)

    @classmethod
    def _check_args(cls, args: Sequence[str]) -> None:
        parse_args(args)

    @classmethod
    def _serve(cls, spec: EngineSpec, listener: socket.socket, secrets: GateSecrets) -> None:
        from fma_ray.engines.torch.engine import TorchEngine

        TorchEngine._serve(spec, listener, secrets)
