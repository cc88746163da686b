"""Checks a model's path for the launcher."""

from collections.abc import Sequence
from pathlib import Path

from fma_ray.config.vllm_args import ENGINES
from fma_ray.model_files import validation


def why_not_a_model(path: Path, engine: str, args: Sequence[str]) -> str | None:
    return validation.why_not_a_model(path, args) if engine in ENGINES else None
