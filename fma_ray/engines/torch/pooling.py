"""Telling an embedding model from one that generates text, and finding how it pools its output.

Pooling reduces a model's hidden states, one for each token, to the single vector of an embedding.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fma_ray.errors import FmaError

Pooling = Callable[[torch.Tensor], torch.Tensor]

# The keys are those of a sentence-transformers model's pooling config.
_POOLINGS: dict[str, Pooling] = {
    "pooling_mode_mean_tokens": lambda states: states.mean(0),
    "pooling_mode_cls_token": lambda states: states[0],
    "pooling_mode_lasttoken": lambda states: states[-1],
    "pooling_mode_max_tokens": lambda states: states.amax(0),
}
_SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}
_GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def find_pooling(directory: Path, config: Any) -> Pooling | None:
    """Return the pooling of the model in `directory`, or None if the model generates text.

    `config` is the model's `transformers` config. A plain encoder gets mean pooling.
    """
    if (directory / "modules.json").exists():
        return _sentence_transformers_pooling(directory)
    if not config.architectures or config.architectures[0].endswith(_GENERATIVE_SUFFIXES):
        return None
    return _POOLINGS["pooling_mode_mean_tokens"]


def _sentence_transformers_pooling(directory: Path) -> Pooling:
    """Return the pooling that modules.json asks for. Raise FmaError if it asks for more."""
    modules = json.loads((directory / "modules.json").read_text())
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" in paths and paths.keys() <= _SUPPORTED_MODULES:
        settings = json.loads((directory / paths["Pooling"] / "config.json").read_text())
        modes = [key for key, is_on in settings.items() if key.startswith("pooling_mode") and is_on]
        if len(modes) == 1 and modes[0] in _POOLINGS:
            return _POOLINGS[modes[0]]
    message = (
        "The torch engine cannot run this model's sentence-transformers modules "
        f"({', '.join(paths)}). Run the model on vLLM."
    )
    raise FmaError("engine_start_failed", message)
