"""Getting a model's files from a folder or the Hugging Face hub."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fma_ray.engines.flags import flag_value
from fma_ray.errors import FmaError

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.py"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", "training_args.bin"]
# Many repositories hold the same weights several times. Take the first form that is there.
_WEIGHTS = [("*.safetensors", ["consolidated*"]), ("*.safetensors", []), ("*.bin", [])]


def is_path(model: str) -> bool:
    """Whether `model` cannot be a hub name."""
    return model.startswith(("/", ".", "~"))


def fetch(model: str, args: Sequence[str], progress: Callable[[int, int], None]) -> str:
    """Return the local folder of `model`. Without a network, the hub's cache serves."""
    path = Path(model).expanduser()
    if path.exists():
        return str(path.absolute())
    if is_path(model):
        raise FmaError("engine_start_failed", f"There is no folder {path.absolute()}.")

    from huggingface_hub import snapshot_download

    for weights, skipped in _WEIGHTS:
        try:
            folder = snapshot_download(
                model,
                revision=flag_value(args, "--revision"),
                allow_patterns=[*_SMALL_FILES, weights],
                ignore_patterns=[*_OTHER_FORMATS, *skipped],
                tqdm_class=_reporting_to(progress),
            )
        except (OSError, ValueError) as error:
            cause = " ".join(str(error.__cause__ or error).split())
            message = f"{model} is not a folder, and the model hub did not give it: {cause}"
            raise FmaError("engine_start_failed", message) from error
        if any(Path(folder).glob(weights)):
            return folder
    raise FmaError("engine_start_failed", f"{model} has no .safetensors or .bin weights.")


def require_whole_model(folder: str) -> str:
    """Return `folder`, unless it holds only a LoRA adapter."""
    if Path(folder, "adapter_config.json").exists() and not Path(folder, "config.json").exists():
        raise FmaError(
            "engine_start_failed",
            f"{folder} holds a LoRA adapter, not a whole model. Merge it into its base model "
            "(PEFT's merge_and_unload does that), and serve the result.",
        )
    return folder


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
