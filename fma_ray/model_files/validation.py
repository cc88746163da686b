"""Says why a local directory or a hub repository holds no model that a built-in engine can load.

An engine would find the same problems, but only after a slow start and with a less helpful error.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fma_ray.cli_flags import flag_value
from fma_ray.errors import FmaError

# The files that people name when they mean the directory that holds them.
MAIN_FILE = re.compile(
    r"config\.json|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
GGUF_ADVICE = "is a GGUF model, which fma-ray cannot serve. Name the model that it was made from"

_CONFIG_FILES = ("config.json", "params.json")  # Mistral's models have the second.
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_ADVICE = "List it under the `adapters` of its base model"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")  # vLLM's own loader reads `.pt` files.
_UNSUPPORTED_WEIGHT_SUFFIXES = (".gguf", ".pth", ".onnx")
_NO_WEIGHTS = "has no .safetensors or .bin weights"
_LFS_POINTER_START = b"version https://git-lfs"


def has_own_loader(args: Sequence[str]) -> bool:
    """Return whether these flags make vLLM find the files in its own way, which is not checked."""
    return any(flag_value(args, flag) for flag in ("--hf-config-path", "--load-format"))


def is_model_file(path: Path) -> bool:
    """Return whether `path` is one of a model's files, rather than an fma-ray config."""
    if path.suffix in (*_WEIGHT_SUFFIXES, *_UNSUPPORTED_WEIGHT_SUFFIXES):
        return True
    is_beside_weights = any(path.parent.glob("*.safetensors")) or any(path.parent.glob("*.bin"))
    return is_beside_weights and bool(MAIN_FILE.fullmatch(path.name))


def why_not_a_model(path: Path, args: Sequence[str]) -> str | None:
    """Return why a built-in engine cannot load `path`. Return None if it can, or it is absent."""
    if has_own_loader(args) or not os.access(path, os.R_OK):
        return None
    if path.suffix.lower() == ".gguf":
        return f"{path} {GGUF_ADVICE}"
    if not path.is_dir():
        return f"{path} is a file. Name the directory that holds the model's config.json"
    if any((path / name).exists() for name in _CONFIG_FILES):
        return _why_weights_are_incomplete(path)
    if (path / _ADAPTER_CONFIG).exists():
        return f"{path} holds a LoRA adapter. {_ADAPTER_ADVICE}"
    if any(path.glob("*.gguf")):
        return f"{path} {GGUF_ADVICE}"
    nested = sorted([*path.glob("*/config.json"), *path.glob("snapshots/*/config.json")])
    advice = f"Did you mean {nested[-1].parent}?" if nested else "Name the model's own directory"
    return f"{path} has no config.json. {advice}"


def require_whole_model(directory: str) -> str:
    """Return `directory`, or raise FmaError if it holds only a LoRA adapter."""
    if Path(directory, _ADAPTER_CONFIG).exists() and not Path(directory, "config.json").exists():
        raise _adapter_error("Its directory")
    return directory


def require_model_in_repository(model: str, files: Sequence[str], *, needs_config: bool) -> None:
    """Raise FmaError if a repository's `files` lack weights or, with `needs_config`, a config."""
    if not any(file.endswith(_WEIGHT_SUFFIXES) for file in files):
        if any(file.endswith(".gguf") for file in files):
            raise FmaError("engine_start_failed", f"{model} {GGUF_ADVICE}.")
        raise no_weights_error(model)
    if needs_config and not any(name in files for name in _CONFIG_FILES):
        if _ADAPTER_CONFIG in files:
            raise _adapter_error(model)
        raise FmaError("engine_start_failed", f"{model} has no config.json at its top level.")


def no_weights_error(model: str) -> FmaError:
    """Return the error for a repository whose weights are in no format that the engines read."""
    return FmaError("engine_start_failed", f"{model} {_NO_WEIGHTS}.")


def _adapter_error(subject: str) -> FmaError:
    message = f"{subject} holds a LoRA adapter, not a whole model. {_ADAPTER_ADVICE}."
    return FmaError("engine_start_failed", message)


def _why_weights_are_incomplete(directory: Path) -> str | None:
    """Recognise what an interrupted copy, or a clone without Git LFS, leaves behind."""
    files = [file for suffix in _WEIGHT_SUFFIXES for file in directory.glob(f"*{suffix}")]
    if not files:
        return f"{directory} {GGUF_ADVICE if any(directory.glob('*.gguf')) else _NO_WEIGHTS}"
    if are_lfs_pointers(files):
        return f"{directory} holds Git LFS pointers in place of weights. Run `git lfs pull` there"
    # Mistral's repositories hold the weights twice, and the consolidated file alone is enough.
    if any(file.name.startswith("consolidated") for file in files):
        return None
    if missing := _missing_shards(directory):
        return f"{directory} lacks {missing[0]}, which is a part of its weights"
    return None


def are_lfs_pointers(files: Sequence[Path]) -> bool:
    """Return whether the largest of `files` is only what a clone without Git LFS puts there."""
    with suppress(OSError), max(files, key=lambda file: file.stat().st_size).open("rb") as largest:
        return largest.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START
    return False


def _missing_shards(directory: Path) -> list[str]:
    """List the files that the safetensors index names and the directory lacks."""
    try:
        index = json.loads((directory / "model.safetensors.index.json").read_bytes())
        shards = sorted(set(index["weight_map"].values()))
        missing = [shard for shard in shards if not (directory / shard).exists()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    # If every shard is missing, the index is a stale one from another form of the weights.
    return [] if missing == shards else missing
