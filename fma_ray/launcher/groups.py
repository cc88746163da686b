"""This module decides whether a model can share an engine, and with which others.

A launcher uses it when it fetches a model, and `fma check` to show the groups beforehand.
"""

from collections.abc import Sequence
from pathlib import Path

from fma_ray.config import ModelConfig
from fma_ray.config.declared import DeclaredModel
from fma_ray.engines.driver import EngineDriver
from fma_ray.model_files import checkpoint, signature
from fma_ray.model_files.signature import NoSignatureError, Signature


def signature_of(
    model: ModelConfig, driver: EngineDriver, directory: Path, inputs: Sequence[Path]
) -> Signature:
    """Return what a model has in common with its group. This reads the disk.

    `directory` holds its checkpoint, and `inputs` are the files that its flags name. If it needs an
    engine of its own, raise NoSignatureError with a clause that says why.
    """
    if why_not := _why_settings_prevent_it(model) or driver.why_no_swap(directory, model.args):
        raise NoSignatureError(why_not)
    return signature.read(
        directory,
        engine=driver.name,
        args=model.args,
        env=model.env,
        # An automatic share may give an engine another cache, and so another context.
        share="automatic" if model.has_auto_share else str(model.share),
        inputs=inputs,
    )


def tensor_bytes(directory: Path) -> int:
    """Return a number that is equal within a group, and much quicker to read than a signature."""
    files = checkpoint.weight_files(directory)
    return sum(each.end - each.start for file in files for each in checkpoint.tensor_ranges(file))


def _why_settings_prevent_it(model: ModelConfig) -> str | None:
    if not model.share_engine:
        return "it sets share_engine to false"
    if isinstance(model, DeclaredModel):
        return "Kubernetes declares it"
    if model.share.devices > 1:
        return "it runs on several GPUs"
    return None
