"""Estimates the memory that a model takes in this engine, from its files and its flags."""

from collections.abc import Sequence

from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.model_files.kinds import kind_of
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelProfile


def profile(summary: ModelSummary, args: Sequence[str], hardware: NodeHardware) -> ModelProfile:
    """Return the model's kind. Its size is unknown."""
    return ModelProfile(kind=None if args else kind_of(summary))
