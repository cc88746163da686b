"""Reads the size and the type of a model's weights from local files, without loading them."""

import fnmatch
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

BYTES_PER_VALUE = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}
_SAFETENSORS_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_MAX_HEADER_BYTES = 10**8  # The safetensors format sets this limit.
# transformers names a further copy of the weights in this way, as in model.fp32.safetensors.
_VARIANT = re.compile(r"(pytorch_)?model\.(?!safetensors|bin)[^.]+\.(safetensors|bin)")


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights as they are stored. The defaults mean that nothing is known."""

    file_bytes: int = 0
    dtype: str | None = None  # The type of most of those bytes, if it is a known float type.
    is_quantized: bool = False
    model_type: str | None = None
    has_own_code: bool = False

    def bytes_in(self, dtype: str | None) -> int:
        """Return the size of the weights once loaded as `dtype`. If in doubt, the files' size."""
        if self.is_quantized or self.dtype not in BYTES_PER_VALUE or dtype not in BYTES_PER_VALUE:
            return self.file_bytes
        return self.file_bytes * BYTES_PER_VALUE[dtype] // BYTES_PER_VALUE[self.dtype]


class TensorRange(NamedTuple):
    """What one tensor of a safetensors file is, and where it lies."""

    start: int
    end: int
    dtype: str  # As safetensors names it, such as BF16.
    name: str
    shape: tuple[int, ...]
    file: Path


def read(directory: Path) -> Checkpoint:
    """Describe the weights in `directory`. What cannot be read is left unknown."""
    sizes: dict[str, int] = {}
    config = None
    with suppress(OSError, ValueError, RecursionError):
        names = loaded_names(file.name for file in directory.iterdir())
        sizes = {name: (directory / name).stat().st_size for name in names}
        config = json.loads((directory / "config.json").read_bytes())
    tensors = tensor_ranges(directory / max(sizes, key=sizes.__getitem__)) if sizes else []
    largest = max(tensors, key=lambda tensor: tensor.end - tensor.start, default=None)
    return describe(sum(sizes.values()), largest.dtype if largest else None, config)


def describe(file_bytes: int, stored_dtype: str | None, config: Any) -> Checkpoint:
    """Describe a checkpoint from the size of its files and from what its config.json holds.

    `stored_dtype` is safetensors' name for the type of the largest tensor. It comes first, because
    a config may name no type, or not the one that was saved.
    """
    settings = _with_text_config(config)
    dtype = (
        _SAFETENSORS_DTYPES.get(stored_dtype or "")
        or settings.get("dtype")
        or settings.get("torch_dtype")
    )
    return Checkpoint(
        file_bytes=file_bytes,
        dtype=str(dtype) if dtype else None,
        is_quantized="quantization_config" in settings,
        model_type=str(settings["model_type"]) if "model_type" in settings else None,
        has_own_code="auto_map" in settings,
    )


def tensor_ranges(path: Path) -> list[TensorRange]:
    """List the tensors of a safetensors file. For any other file, the list is empty."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes >= _MAX_HEADER_BYTES:
            return []
        header = dict(json.loads(file.read(header_bytes)))
        header.pop("__metadata__", None)
        data_start = file.tell()
        return [
            TensorRange(
                start=data_start + int(tensor["data_offsets"][0]),
                end=data_start + int(tensor["data_offsets"][1]),
                dtype=str(tensor["dtype"]),
                name=name,
                shape=tuple(tensor.get("shape", ())),
                file=path,
            )
            for name, tensor in header.items()
        ]
    return []


def only_float_type(directory: Path) -> str | None:
    """Return the type of a checkpoint's floats, if they all have the same, known one."""
    dtypes = {tensor.dtype for file in weight_files(directory) for tensor in tensor_ranges(file)}
    floats = [dtype for dtype in dtypes if dtype.startswith(("F", "BF"))]
    return _SAFETENSORS_DTYPES.get(floats[0]) if len(floats) == 1 else None


def weight_files(directory: Path) -> list[Path]:
    """List the safetensors files of a checkpoint, without Mistral's second, consolidated copy."""
    names = weight_names(file.name for file in directory.glob("*.safetensors"))
    return [directory / name for name in names]


def weight_names(names: Iterable[str]) -> list[str]:
    """Choose, from the names in a model's directory, those of one copy of its weights."""
    candidates = sorted(name for name in names if not name.startswith("consolidated"))
    safetensors = fnmatch.filter(candidates, "*.safetensors")
    return safetensors or fnmatch.filter(candidates, "pytorch_model*.bin")


def loaded_names(names: Iterable[str]) -> list[str]:
    """Like `weight_names`, but without the copies in other types, which take no more memory."""
    weights = weight_names(names)
    return [name for name in weights if not _VARIANT.fullmatch(name)] or weights


def _with_text_config(config: Any) -> dict[str, Any]:
    """Return a config's settings. Those that it leaves unset come from its `text_config`."""
    if not isinstance(config, dict):
        return {}
    text_config = config.get("text_config")
    given = {key: value for key, value in config.items() if value}
    return (text_config if isinstance(text_config, dict) else {}) | given
