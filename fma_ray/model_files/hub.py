"""Getting a model's files from a folder or the Hugging Face hub."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fma_ray.cli_flags import flag_value
from fma_ray.errors import FmaError

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.py"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", "training_args.bin"]
# Many repositories hold the same weights several times. Take the first form that is there.
_WEIGHTS = [("*.safetensors", ["consolidated*"]), ("*.safetensors", []), ("*.bin", [])]
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")  # vLLM's own download takes the last.
_LOOKUP_S = 5.0
LOOKUPS_AT_ONCE = 8
GGUF_ADVICE = "is a GGUF model, which fma-ray cannot serve. Name the model that it was made from"


class NotGivenError(FmaError):
    """The hub did not answer, does not know the name, or refused this machine's token."""


def is_path(model: str) -> bool:
    """Whether `model` cannot be a hub name."""
    return model.startswith(("/", ".", "~"))


def is_name(model: str) -> bool:
    """Whether `model` is to be looked up on the hub, and not in the working folder."""
    return not (is_path(model) or Path(model).exists())


def fetch(model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
    """Return the local folder of `model`. Whenever the hub fails, its cache serves."""
    if not is_name(model):
        if (path := Path(model).expanduser().absolute()).exists():
            return str(path)
        message = "Its folder does not exist."
        raise FmaError("engine_start_failed", message, detail=f"There is no folder {path}.")
    for weights, skipped in _WEIGHTS:
        files = _files(args, weights, skipped)
        try:
            folder = _snapshot(model, **files, tqdm_class=_reporting_to(progress))
        except Exception as error:  # Each release of the library has other kinds.
            if not (folder := _cached(model, args)):
                raise _not_given(model, error) from error
            return folder
        if any(Path(folder).glob(weights)):
            return folder
    raise _no_weights(model)


def resolve(
    model: str, args: Sequence[str], known_commit: str = "", *, needs_config: bool = False
) -> str:
    """Return the commit that `model` now stands for. Nothing is downloaded.

    If the hub does not say, return `known_commit`, or else that of its cache. Raise FmaError if the
    repository has no weights, or with `needs_config`, no config.json.
    """
    from huggingface_hub import auth_check, model_info

    try:
        info = model_info(model, revision=flag_value(args, "--revision"), timeout=_LOOKUP_S)
        if info.gated:
            auth_check(model)
    except Exception as error:
        if commit := known_commit or commit_at(_cached(model, args)):
            return commit
        raise _not_given(model, error) from error
    names = [file.rfilename for file in info.siblings or ()]
    if names and not has_own_loader(args):
        _require_model(model, names, needs_config=needs_config)
    return info.sha or ""


def is_new_head(model: str, args: Sequence[str], commit: str) -> bool:
    """Whether `commit` has yet to be downloaded, and the model's branch still stands at it."""
    with suppress(FmaError):
        return not _cached(model, [*args, "--revision", commit]) and resolve(model, args) == commit
    return False


def has_own_loader(args: Sequence[str]) -> bool:
    """Whether these flags make vLLM look for the model's files in its own way."""
    return any(flag_value(args, flag) for flag in ("--hf-config-path", "--load-format"))


def commit_at(location: str) -> str:
    """Return the commit of a snapshot in the hub's cache, and nothing for any other place."""
    path = Path(location)
    return path.name if path.parent.name == "snapshots" else ""


def require_whole_model(folder: str) -> str:
    """Return `folder`, unless it holds only a LoRA adapter."""
    if Path(folder, "adapter_config.json").exists() and not Path(folder, "config.json").exists():
        raise _only_an_adapter("Its folder")
    return folder


def _require_model(model: str, files: Sequence[str], *, needs_config: bool) -> None:
    if not any(file.endswith(WEIGHT_SUFFIXES) for file in files):
        if any(file.endswith(".gguf") for file in files):
            raise FmaError("engine_start_failed", f"{model} {GGUF_ADVICE}.")
        raise _no_weights(model)
    if needs_config and {"config.json", "params.json"}.isdisjoint(files):  # That is Mistral's.
        if "adapter_config.json" in files:
            raise _only_an_adapter(model)
        raise FmaError("engine_start_failed", f"{model} has no config.json at its top.")


def _files(args: Sequence[str], weights: str, skipped: list[str]) -> dict[str, Any]:
    return {
        "revision": flag_value(args, "--revision"),
        "allow_patterns": [*_SMALL_FILES, weights],
        "ignore_patterns": [*_OTHER_FORMATS, *skipped],
    }


def _cached(model: str, args: Sequence[str]) -> str:
    """Return the model's folder in the cache if it has whole weights there, or else nothing."""
    for weights, skipped in _WEIGHTS:
        with suppress(OSError, ValueError):
            folder = _snapshot(model, **_files(args, weights, skipped), local_files_only=True)
            if any(Path(folder).glob(weights)):
                return folder
    return ""


def _snapshot(model: str, **options: Any) -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(model, **options))


def _not_given(model: str, error: Exception) -> NotGivenError:
    message = f"{model} is not a folder, and the model hub did not give it."
    cause = error.__cause__ or error
    detail = " ".join(f"{type(cause).__name__}: {cause}".split())
    return NotGivenError("engine_start_failed", message, detail=detail)


def _only_an_adapter(place: str) -> FmaError:
    return FmaError(
        "engine_start_failed",
        f"{place} holds a LoRA adapter, not a whole model. Merge it into its base model "
        "(PEFT's merge_and_unload does that), and serve the result.",
    )


def _no_weights(model: str) -> FmaError:
    return FmaError("engine_start_failed", f"{model} has no .safetensors or .bin weights.")


def _reporting_to(progress: Callable[[int, int], None]) -> Any:
    from tqdm import tqdm

    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "disable": False, "file": io.StringIO()})

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.total:
                progress(int(self.n), int(self.total))

    return Reporter
