"""Tells which kind of model a running vLLM serves, from the tasks for which it has routes."""

from collections.abc import Collection
from typing import Any

from fma_ray.protocol.profile import ModelKind

_KIND_BY_POOLING_TASK = {
    "embed": ModelKind.EMBED,
    "token_embed": ModelKind.RERANK,  # A late-interaction model, which scores pairs of texts.
    "classify": ModelKind.CLASSIFY,
    "token_classify": ModelKind.CLASSIFY,
}


def kind_of(tasks: Collection[str], model_config: Any) -> ModelKind | None:
    """Return the kind for vLLM's supported `tasks`, or None if no one kind has all its routes."""
    if set(tasks) == {"generate"}:
        return ModelKind.GENERATE
    if set(tasks) == {"transcription"}:
        return ModelKind.TRANSCRIBE
    task = model_config.get_pooling_task(tasks)
    if task == "classify" and getattr(model_config.hf_config, "num_labels", 0) == 1:
        return ModelKind.RERANK
    return _KIND_BY_POOLING_TASK.get(task)
