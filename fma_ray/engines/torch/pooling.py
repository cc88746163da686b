"""The jobs of a model that embeds, scores or classifies, and the runner that computes them.

Pooling reduces a model's hidden states, one for each token, to a single vector: an embedding, or
a score for each label.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fma_ray.engines.torch.steps import Chunk, Job, Step, plan_padded
from fma_ray.engines.torch.support import USE_VLLM
from fma_ray.errors import FmaError

Pooling = Callable[[torch.Tensor], torch.Tensor]

# The keys are the values of `pooling_mode` in a sentence-transformers model's pooling config.
_POOLINGS: dict[str, Pooling] = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
}
# An older config has a switch for each mode instead.
_MODES_BY_SWITCH = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
}
_SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}


@dataclass(eq=False, kw_only=True)
class Input(Job):
    """One text, or one pair of texts."""

    token_types: list[int] | None = None  # For each token, which text of a pair it is from.


class PoolingRunner:
    """The `Runner` of an embedding model, which has a `pooling`, or else of a classifier.

    Each result is an embedding of length 1, as OpenAI's are, or the logit of each label.
    """

    cache_tokens: int | None = None

    def __init__(self, config: Any, pooling: Pooling | None, step_tokens: int) -> None:
        self._pooling = pooling
        self._padding = getattr(config.get_text_config(), "pad_token_id", None)
        # A decoder that classifies finds an input's end by its padding token, so it needs one.
        self._step_tokens = step_tokens if pooling or self._padding is not None else 0

    def has_room(self, submitted: Sequence[Input], job: Input) -> bool:
        """Let a request have the inputs of one step."""
        return len(job.tokens) * (len(submitted) + 1) <= self._step_tokens

    def plan(self, jobs: Sequence[Input]) -> Step[Input]:
        return plan_padded(jobs, self._step_tokens)

    def compute(self, module: Any, chunks: Sequence[Chunk[Input]]) -> list[Any]:
        jobs = [chunk.job for chunk in chunks]
        width = max(len(job.tokens) for job in jobs)

        def padded(rows: list[list[int]], padding: int = 0) -> torch.Tensor:
            full_rows = [row + [padding] * (width - len(row)) for row in rows]
            return torch.tensor(full_rows, device=module.device)

        inputs = {
            "input_ids": padded([job.tokens for job in jobs], max(0, self._padding or 0)),
            "attention_mask": padded([[1] * len(job.tokens) for job in jobs]),
        }
        if any(job.token_types for job in jobs):
            inputs["token_type_ids"] = padded([job.token_types or [] for job in jobs])
        output = module(**inputs)
        if self._pooling:
            states = zip(output.last_hidden_state, jobs, strict=True)
            pooled = [self._pooling(each[: len(job.tokens)].float()) for each, job in states]
            vectors = torch.nn.functional.normalize(torch.stack(pooled), dim=1)
        else:
            vectors = output.logits.float()
        results = list(vectors.cpu())
        for job in jobs:
            job.is_done = True
        return results

    def release(self, job: Input) -> None:
        """Do nothing, because an input has no cache."""


def find_pooling(directory: Path) -> Pooling:
    """Return the pooling of the embedding model in `directory`. A plain encoder takes the mean."""
    if (directory / "modules.json").exists():
        return _sentence_transformers_pooling(directory)
    return _POOLINGS["mean"]


def find_activation(config: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return the function that turns a classifier's logits into its scores, as vLLM chooses it."""
    problem = config.problem_type
    named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    named = named or getattr(config, "sbert_ce_default_activation_function", None)
    name = str(named).rpartition(".")[2] if named and not problem else "Softmax"
    if problem == "regression" or name == "Identity":
        return lambda logits: logits
    if name not in ("Sigmoid", "Softmax"):
        message = f"The torch engine cannot apply this model's activation, {name}. To serve it, "
        raise FmaError("engine_start_failed", f"{message}{USE_VLLM}.")
    if problem == "multi_label_classification" or config.num_labels == 1:
        return torch.sigmoid
    return lambda logits: logits.softmax(-1)


def _sentence_transformers_pooling(directory: Path) -> Pooling:
    """Return the pooling that modules.json asks for. Raise FmaError if it asks for more."""
    modules = json.loads((directory / "modules.json").read_text())
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" in paths and paths.keys() <= _SUPPORTED_MODULES:
        settings = json.loads((directory / paths["Pooling"] / "config.json").read_text())
        modes = [
            _MODES_BY_SWITCH.get(key, str(value))
            for key, value in settings.items()
            if key.startswith("pooling_mode") and value
        ]
        if len(modes) == 1 and modes[0] in _POOLINGS:
            return _POOLINGS[modes[0]]
    message = (
        "The torch engine cannot run this model's sentence-transformers modules "
        f"({', '.join(paths)}). To serve it, {USE_VLLM}."
    )
    raise FmaError("engine_start_failed", message)
