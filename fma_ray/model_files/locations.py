"""Finds a model's files on this machine. Nothing here downloads, or uses the network.

A config's `model` is a path or a hub name, and `org/name` could be either. It is a path if it
exists relative to the config's directory, which the functions here take as `directory`.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from fma_ray.cli_flags import flag_value
from fma_ray.model_files import adapter, gguf_files, gguf_hub, gguf_names
from fma_ray.model_files.hub import is_path
from fma_ray.model_files.validation import MAIN_FILE, holds_only_gguf


def find_model(
    model: str, args: Sequence[str], directory: Path, env: Mapping[str, str]
) -> Path | None:
    """Return the model's own path or its snapshot in the hub's cache, or None if it has neither.

    For a GGUF model, that is its file. `env` is the environment in which its engine runs, which
    says where HOME and the cache are.
    """
    if path := local_path(model, directory, env):
        return path
    if is_path(model):
        return None
    if gguf_names.is_gguf(model):
        return gguf_hub.cached(model, args, hub_cache(env))
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):  # It is not in the cache, or is not a valid hub name.
        snapshot = snapshot_download(
            model,
            revision=flag_value(args, "--revision"),
            cache_dir=hub_cache(env),
            # Without a pattern, the library would require every file of the repository.
            allow_patterns=["config.json"],
            local_files_only=True,
        )
        return Path(snapshot)
    return None


def find_adapter(source: str, directory: Path, env: Mapping[str, str]) -> Path | None:
    """Return an adapter's own path or its snapshot in the hub's cache, or None if it has neither.

    The snapshot has the adapter's config, but may lack its weights.
    """
    if path := local_path(source, directory, env):
        return path
    if is_path(source):
        return None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = adapter.split_source(source)
    with suppress(OSError, ValueError):  # It is not a valid hub name.
        config = try_to_load_from_cache(repository, adapter.CONFIG_FILE, hub_cache(env), revision)
        if isinstance(config, str):
            return Path(config).parent
    return None


def local_path(name: str, directory: Path, env: Mapping[str, str]) -> Path | None:
    """Return the file or directory that `name` stands for in an engine's `env`, if it exists."""
    path = directory / _expand_home(name, env)
    return path if exists(path) else None


def expand_path(name: str, directory: Path) -> Path:
    """Return the path that `name` stands for in this process, whether or not it exists."""
    return directory / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser can raise)


def make_absolute(model: str, directory: Path) -> str:
    """Return a relative path as an absolute one, and a hub name as it is.

    A leading `~` also stays, because it means the home directory on the engine's node.
    """
    path = os.path.normpath(directory / model)
    return path if model.startswith(".") or exists(path) else model


def model_directory(path: Path) -> Path | None:
    """Return the model's directory, if `path` is only close to it. Otherwise return None.

    People name a file in that directory, or the hub cache's directory for the whole repository.
    """
    if MAIN_FILE.fullmatch(path.name):
        return path.parent
    # huggingface_hub finds a repository only by its name within a cache. This directory may have
    # been copied out of a cache and renamed, so its main branch is read directly.
    with suppress(OSError, ValueError):
        snapshot = path / "snapshots" / (path / "refs/main").read_text().strip()
        if snapshot.is_dir():
            return snapshot
    return None


def gguf_file_in(directory: Path) -> Path | None:
    """Return the file to serve, if the only weights in `directory` are those of one GGUF model."""
    with suppress(OSError, ValueError):
        if holds_only_gguf([entry.name for entry in directory.iterdir()]):
            return gguf_files.only_model_in(directory)
    return None


def real_path(path: Path) -> Path:
    """Return `path` with its links followed, so that it stays the same if one of them changes.

    A GGUF file keeps its name if it links to a blob, as in the hub's cache, because its other parts
    are found by that name.
    """
    real = path.resolve()
    loses_name = gguf_names.is_gguf_file(path.name) and not gguf_names.is_gguf_file(real.name)
    return path.parent.resolve() / path.name if loses_name else real


def exists(path: str | Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, it does not raise for a bad name."""
    return os.path.exists(path)  # noqa: PTH110


def hub_cache(env: Mapping[str, str]) -> Path:
    """Return the hub's cache under `env`. The library can answer only for this process's own."""
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    return _expand_home(cache, env) if cache else hub_home(env) / "hub"


def hub_home(env: Mapping[str, str]) -> Path:
    """Return the directory under `env` that has the hub's token and, by default, its cache."""
    user_cache = env.get("XDG_CACHE_HOME", "~/.cache")
    return _expand_home(env.get("HF_HOME") or f"{user_cache}/huggingface", env)


def _expand_home(path: str, env: Mapping[str, str]) -> Path:
    return Path(env.get("HOME", "/"), path[2:]) if path.startswith("~/") else Path(path)
