"""Chooses, downloads and describes the files of a GGUF model on the hub.

A repository holds many quantizations, and only the one that the model's name selects is fetched.
`hub` calls this module, and turns the errors of the hub's library into fma-ray's.
"""

import glob
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fma_ray.cli_flags import flag_value
from fma_ray.errors import FmaError
from fma_ray.model_files import gguf_files, gguf_names
from fma_ray.model_files.gguf_files import GgufModel
from fma_ray.model_files.gguf_header import CHUNK_BYTES, read_header
from fma_ray.model_files.hub_repository import HubRepository


def select(model: str, args: Sequence[str], files: Sequence[str]) -> list[str]:
    """Return those of a repository's `files` that `model` needs: its parts, then any projector.

    Raise FmaError, with the names that could be written instead, if it selects none.
    """
    name = gguf_names.parse_hub_name(model)
    models = gguf_names.models_among(files)
    if not models:
        message = f"{name.repository} has no GGUF model."
        if any(file.endswith(".safetensors") for file in files):
            message += " To serve its safetensors, give it no tag, and set `engine: vllm`."
        raise FmaError("engine_start_failed", message)
    chosen = gguf_names.parts_of(name.file)[0] if name.file else gguf_names.choose(models, name.tag)
    if chosen is None or chosen not in models:
        wanted = f"model file {name.file}" if name.file else f"tag {name.tag}"
        tags = ", ".join(gguf_names.tags_of(models))
        message = f"{name.repository} has no {wanted}. Its tags are {tags}."
        raise FmaError("engine_start_failed", message)
    parts = gguf_names.parts_of(chosen)
    if missing := sorted(set(parts) - set(files)):
        message = f"{name.repository} lacks {missing[0]}, which is a part of its weights."
        raise FmaError("engine_start_failed", message)
    projector = gguf_names.projector_for(chosen, files, in_repository=True)
    return [*parts, projector] if projector and gguf_files.wants_projector(args) else parts


def download(model: str, args: Sequence[str], tqdm_class: Any, timeout_s: float) -> Path:
    """Download the files that `model` selects, and return the first one."""
    from huggingface_hub import model_info

    repository = gguf_names.parse_hub_name(model).repository
    # Unlike `list_repo_files`, this does not keep a cached model waiting while the hub is down.
    info = model_info(repository, revision=_revision(args), timeout=timeout_s)
    files = select(model, args, [file.rfilename for file in info.siblings or ()])
    first = _snapshot(repository, args, files, tqdm_class=tqdm_class) / files[0]
    if not first.exists():
        raise FileNotFoundError(f"{files[0]} has just been removed from the repository.")
    return first


def cached(model: str, args: Sequence[str], cache: Path | None = None) -> Path | None:
    """Return the model's first file, if all of its files are in the hub's cache."""
    repository = gguf_names.parse_hub_name(model).repository
    with suppress(Exception):  # Each release of the library raises different types.
        snapshot = _snapshot(repository, args, [], cache_dir=cache, local_files_only=True)
        files = _select_offline(model, args, snapshot, cache)
        if all((snapshot / file).exists() for file in files):
            return snapshot / files[0]
    return None


def describe(repository: HubRepository, model: str, args: Sequence[str]) -> GgufModel:
    """Describe a model by downloading only the header of its first file."""
    sizes = repository.file_sizes()
    files = select(model, args, list(sizes))
    parts = gguf_names.parts_of(files[0])
    with repository.open(files[0]) as response:
        header = read_header(response.iter_bytes(CHUNK_BYTES))
    return GgufModel(
        metadata=header.metadata,
        tensor_names=header.tensor_names,
        file_bytes=sum(sizes[part] for part in parts),
        projector_bytes=sum(sizes[file] for file in files[len(parts) :]),
    )


def _select_offline(
    model: str, args: Sequence[str], snapshot: Path, cache: Path | None
) -> list[str]:
    """Like `select`, but from the repository's listing in the cache.

    There is none if the files were downloaded one by one. A name without a tag then stands only for
    the default quantization, and not for whichever happens to be there.
    """
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    name = gguf_names.parse_hub_name(model)
    with suppress(CachedRepoTreeNotFoundError):
        listing = get_cached_repo_tree(name.repository, revision=snapshot.name, cache_dir=cache)
        return select(model, args, [entry.path for entry in listing])
    if not name.file and name.tag in ("", gguf_names.DEFAULT_TAG):
        model = f"{name.repository}:{gguf_names.DEFAULT_QUANTIZATION}"
    return select(model, args, gguf_files.files_below(snapshot))


def _revision(args: Sequence[str]) -> str | None:
    return flag_value(args, "--revision")


def _snapshot(repository: str, args: Sequence[str], files: Sequence[str], **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(file) for file in files]
    directory = snapshot_download(
        repository, revision=_revision(args), allow_patterns=patterns, **options
    )
    return Path(str(directory))
