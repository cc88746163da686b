"""fma-ray serves many language models from few GPUs.

The four names here are its public Python API. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fma_ray.client import Client
    from fma_ray.engines.base import Engine, EngineSpec
    from fma_ray.errors import FmaError

__all__ = ["Client", "Engine", "EngineSpec", "FmaError"]

_MODULE_OF = {
    "Client": "fma_ray.client",
    "Engine": "fma_ray.engines.base",
    "EngineSpec": "fma_ray.engines.base",
    "FmaError": "fma_ray.errors",
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used.

    Engines and the slim image import this package under interpreters that lack its dependencies.
    """
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
