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
from fma_ray.model_files import gguf_files, gguf_names
from fma_ray.model_files.gguf_header import DamagedGgufError

# The files that people name when they mean the directory that holds them.
MAIN_FILE = re.compile(
    r"config\.json|(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)

_CONFIG_FILES = ("config.json", "params.json")  # Mistral's models have the second.
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_ADVICE = "List it under the `adapters` of its base model"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")  # vLLM's own loader reads `.pt` files.
_OTHER_WEIGHT_SUFFIXES = (".gguf", ".pth", ".onnx")
_GGUF_ENGINE = "is a GGUF model, which only the llama.cpp engine serves. Remove its `engine` key"
_NO_WEIGHTS = "has no .safetensors or .bin weights"
_LFS_POINTER_START = b"version https://git-lfs"


def has_own_loader(args: Sequence[str]) -> bool:
    """Return whether these flags make vLLM find the files in its own way, which is not checked."""
    return any(flag_value(args, flag) for flag in ("--hf-config-path", "--load-format"))


def path_noun(model: str) -> str:
    """Return what `model` would be on the disk, for a message: a file or a directory."""
    return "file" if gguf_names.is_gguf_file(model) else "directory"


def holds_only_gguf(files: Sequence[str]) -> bool:
    """Return whether these names include a GGUF model, and no weights for vLLM or torch."""
    has_other_weights = any(file.endswith(_WEIGHT_SUFFIXES) for file in files)
    return bool(gguf_names.models_among(files)) and not has_other_weights


def is_model_file(path: Path) -> bool:
    """Return whether `path` is one of a model's files, rather than an fma-ray config."""
    if path.suffix.lower() in (*_WEIGHT_SUFFIXES, *_OTHER_WEIGHT_SUFFIXES):
        return True
    is_beside_weights = any(path.parent.glob("*.safetensors")) or any(path.parent.glob("*.bin"))
    return is_beside_weights and bool(MAIN_FILE.fullmatch(path.name))


def why_not_a_model(path: Path, args: Sequence[str]) -> str | None:
    """Return why vLLM and torch cannot load `path`. Return None if they can, or it is absent."""
    if has_own_loader(args) or not os.access(path, os.R_OK):
        return None
    if gguf_names.is_gguf_file(path.name):
        return f"{path} {_GGUF_ENGINE}"
    if not path.is_dir():
        return f"{path} is a file. Name the directory that holds the model's config.json"
    if holds_only_gguf([entry.name for entry in path.iterdir()]):
        return _name_a_gguf_file(path)
    if any((path / name).exists() for name in _CONFIG_FILES):
        return _why_weights_are_incomplete(path)
    if (path / _ADAPTER_CONFIG).exists():
        return f"{path} holds a LoRA adapter. {_ADAPTER_ADVICE}"
    nested = sorted([*path.glob("*/config.json"), *path.glob("snapshots/*/config.json")])
    advice = f"Did you mean {nested[-1].parent}?" if nested else "Name the model's own directory"
    return f"{path} has no config.json. {advice}"


def why_not_gguf(path: Path) -> str | None:
    """Return why llama-server cannot load `path`. Return None if it can, or it is absent."""
    if not os.access(path, os.R_OK):
        return None
    if path.is_dir():
        return _name_a_gguf_file(path)
    parts = gguf_files.parts_of(path)
    if missing := [part for part in parts if not part.exists()]:
        return f"{path.parent} lacks {missing[0].name}, which is a part of its weights"
    return next(filter(None, map(_why_gguf_file_is_unusable, parts)), None)


def require_whole_model(directory: str) -> str:
    """Return `directory`, or raise FmaError if it holds only a LoRA adapter."""
    if Path(directory, _ADAPTER_CONFIG).exists() and not Path(directory, "config.json").exists():
        raise _adapter_error("Its directory")
    return directory


def require_model_in_repository(model: str, files: Sequence[str], *, needs_config: bool) -> None:
    """Raise FmaError if a repository's `files` lack weights or, with `needs_config`, a config."""
    if holds_only_gguf(files):
        raise _gguf_repository_error(model, gguf_names.models_among(files))
    if not any(file.endswith(_WEIGHT_SUFFIXES) for file in files):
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


def _gguf_repository_error(model: str, models: Sequence[str]) -> FmaError:
    if gguf_names.is_gguf(model):
        return FmaError("engine_start_failed", f"{model} {_GGUF_ENGINE}.")
    tags = dict(zip(models, gguf_names.tags_of(models), strict=True))
    example = f"{model}:{tags[gguf_names.choose(models) or models[0]]}"
    message = f"{model} holds only GGUF files. To serve one, add its tag, as in {example}."
    return FmaError("engine_start_failed", message)


def _name_a_gguf_file(directory: Path) -> str:
    if example := gguf_names.choose(gguf_files.models_in(directory)):
        return f"{directory} holds GGUF files. Name one of them, such as {directory / example}"
    return f"{directory} holds no GGUF model, and the llama.cpp engine serves no other kind"


def _why_gguf_file_is_unusable(file: Path) -> str | None:
    if not file.is_file():
        return f"{file} is not a regular file"
    if are_lfs_pointers([file]):
        return f"{file} is a Git LFS pointer in place of weights. Run `git lfs pull` there"
    try:
        header, file_bytes = gguf_files.header_of(file), file.stat().st_size
    except DamagedGgufError as error:
        return f"{file} {error}. Download it again"
    except OSError as error:
        return f"{file} cannot be read: {error.strerror}"
    if file_bytes < header.least_file_bytes:
        sizes = f"{file_bytes:,} of {header.least_file_bytes:,} bytes"
        return f"{file} is incomplete: it has {sizes}. Download it again"
    if header.metadata.get("general.type") == "adapter":
        return f"{file} is a LoRA adapter. Give it in the `args` of its base model, with --lora"
    if header.metadata.get("general.architecture") == "clip":
        return f"{file} is a vision projector. Name the file of the model that it belongs to"
    return None


def _why_weights_are_incomplete(directory: Path) -> str | None:
    """Recognise what an interrupted copy, or a clone without Git LFS, leaves behind."""
    files = [file for suffix in _WEIGHT_SUFFIXES for file in directory.glob(f"*{suffix}")]
    if not files:
        return f"{directory} {_NO_WEIGHTS}"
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
