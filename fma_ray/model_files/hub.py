"""Looks models up on the Hugging Face hub, and downloads them.

Whenever the hub fails, a complete copy in its local cache is used instead. The token, the endpoint
and the cache are those of this process's environment.
"""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet

from fma_ray.cli_flags import flag_value
from fma_ray.errors import FmaError
from fma_ray.model_files import gguf_files, gguf_hub, gguf_names, validation

LOOKUPS_AT_ONCE = 8
LOOKUP_TIMEOUT_S = 5.0
# Configs, tokenizers, chat templates and custom code.
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.py"]
_UNUSED_FILES = ["onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", "training_args.bin"]

ProgressCallback = Callable[[int, int], None]  # It gets the bytes done and the bytes in all.


@dataclass(frozen=True, kw_only=True)
class _WeightFormat:
    pattern: str
    excluded: tuple[str, ...] = ()


# Many repositories hold the same weights in several formats. The first that is there is used.
_WEIGHT_FORMATS = (
    _WeightFormat(pattern="*.safetensors", excluded=("consolidated*",)),
    _WeightFormat(pattern="*.safetensors"),
    _WeightFormat(pattern="*.bin"),
)


class HubLookupError(FmaError):
    """The hub did not answer, does not know the name, or refused this machine's token."""


def is_path(model: str) -> bool:
    """Return whether `model` is written as a path, and so cannot be a hub name."""
    return model.startswith(("/", ".", "~"))


def is_name(model: str) -> bool:
    """Return whether `model` is a hub name. A path in the working directory takes precedence."""
    return not (is_path(model) or Path(model).exists())


def fetch(model: str, args: Sequence[str], progress: ProgressCallback) -> str:
    """Return the local directory or GGUF file of `model`, after downloading it if it is a name."""
    if not is_name(model):
        return _existing_path(model)
    if gguf_names.parse_hub_name(model).repository != model:  # It has a tag, or names a file.
        return fetch_gguf(model, args, progress)
    for weights in _WEIGHT_FORMATS:
        try:
            directory = _snapshot(model, args, weights, tqdm_class=progress_bar_class(progress))
        except Exception as error:  # Each release of the library raises different types.
            if cached := _cached_snapshot(model, args):
                return cached
            raise _lookup_error(model, error) from error
        if any(Path(directory).glob(weights.pattern)):
            return directory
    if gguf_names.is_gguf(model):
        return fetch_gguf(model, args, progress)
    resolve(model, args, needs_config=True)  # Its error says what the repository holds instead.
    raise validation.no_weights_error(model)


def fetch_gguf(model: str, args: Sequence[str], progress: ProgressCallback) -> str:
    """Like `fetch`, but take a repository's GGUF files even if it has other weights too."""
    if not is_name(model):
        return _existing_path(model)
    try:
        return str(gguf_hub.download(model, args, progress_bar_class(progress), LOOKUP_TIMEOUT_S))
    except FmaError:
        raise
    except Exception as error:  # Each release of the library raises different types.
        if cached := gguf_hub.cached(model, args):
            return str(cached)
        raise _lookup_error(model, error) from error


def resolve(
    model: str, args: Sequence[str], known_commit: str = "", *, needs_config: bool = False
) -> str:
    """Return the commit that `model` stands for on the hub. Nothing is downloaded.

    If the lookup fails, return `known_commit`, or else the commit in the cache. Raise FmaError if
    the repository has no weights or, with `needs_config`, no config.json.
    """
    from huggingface_hub import auth_check, model_info

    repository = gguf_names.parse_hub_name(model).repository
    revision = flag_value(args, "--revision")
    try:
        info = model_info(repository, revision=revision, timeout=LOOKUP_TIMEOUT_S)
        if info.gated:
            auth_check(repository)
    except Exception as error:
        if commit := known_commit or commit_at(_cached_location(model, args)):
            return commit
        raise _lookup_error(model, error) from error
    files = [file.rfilename for file in info.siblings or ()]
    if gguf_names.is_gguf(model) and not needs_config:
        gguf_hub.select(model, args, files)
    elif files and not validation.has_own_loader(args):
        validation.require_model_in_repository(model, files, needs_config=needs_config)
    return info.sha or ""


def is_new_head(model: str, args: Sequence[str], commit: str) -> bool:
    """Return whether `commit` is not yet in the cache, and is the head of the model's branch."""
    with suppress(FmaError):
        is_cached = bool(_cached_location(model, [*args, "--revision", commit]))
        return not is_cached and resolve(model, args) == commit
    return False


def commit_at(location: str) -> str:
    """Return the commit of a snapshot in the hub's cache, or of a file in one. Otherwise ""."""
    path = gguf_files.snapshot_above(Path(location)) or Path(location)
    return path.name if path.parent.name == "snapshots" else ""


def _existing_path(model: str) -> str:
    path = Path(model).expanduser().absolute()
    if not path.exists():
        noun = validation.path_noun(model)
        detail = f"There is no {noun} {path}."
        raise FmaError("engine_start_failed", f"Its {noun} does not exist.", detail=detail)
    return str(path)


def _cached_location(model: str, args: Sequence[str]) -> str:
    """Return where the cache has the model's weights in any format, or an empty string."""
    return _cached_snapshot(model, args) or str(gguf_hub.cached(model, args) or "")


def _cached_snapshot(model: str, args: Sequence[str]) -> str:
    """Return the model's directory in the cache if its weights are complete, or an empty string."""
    for weights in _WEIGHT_FORMATS:
        with suppress(OSError, ValueError):
            directory = _snapshot(model, args, weights, local_files_only=True)
            if any(Path(directory).glob(weights.pattern)):
                return directory
    return ""


def _snapshot(model: str, args: Sequence[str], weights: _WeightFormat, **options: Any) -> str:
    """Get the model's small files and its weights in one format. Return their directory."""
    from huggingface_hub import snapshot_download

    directory = snapshot_download(
        model,
        revision=flag_value(args, "--revision"),
        allow_patterns=[*_SMALL_FILES, weights.pattern],
        ignore_patterns=[*_UNUSED_FILES, *weights.excluded],
        **options,
    )
    return str(directory)


def _lookup_error(model: str, error: Exception) -> HubLookupError:
    noun = validation.path_noun(model)
    message = f"{model} is not a local {noun}, and could not be fetched from the model hub."
    cause = error.__cause__ or error
    detail = " ".join(f"{type(cause).__name__}: {cause}".split())  # On one line.
    return HubLookupError("engine_start_failed", message, detail=detail)


def progress_bar_class(progress: ProgressCallback) -> Any:
    """Return a tqdm class that calls `progress` and prints nothing.

    A progress bar is the only way in which `snapshot_download` reports its progress.
    """
    from tqdm import tqdm

    class CallbackBar(tqdm):  # type: ignore[misc]
        # The library leaves its bars to the garbage collector, which breaks any iteration over
        # tqdm's set of all bars that it interrupts. So these bars have a set of their own, and no
        # thread that monitors it.
        _instances: ClassVar[WeakSet[Any]] = WeakSet()
        monitor_interval = 0

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)  # Only the library's own subclass takes this argument.
            kwargs.update(disable=False, file=io.StringIO(), miniters=1)
            super().__init__(*args, **kwargs)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total:  # Another bar counts files.
                progress(int(self.n), int(self.total))

    return CallbackBar
