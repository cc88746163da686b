"""Reads what a model's small files and its headers say about it, without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fma_ray.model_files.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class ModelSummary:
    """All that a driver needs in order to profile a model. The default says nothing is known."""

    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    configs: Mapping[str, Any] = field(default_factory=dict)  # Its JSON files, by relative path.
    gguf: Mapping[str, Any] | None = None  # The metadata in the header of a GGUF file.
