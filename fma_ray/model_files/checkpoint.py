"""Reads the size and the type of a model's weights from local files, without loading them."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_BYTES_PER_VALUE = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}
_SAFETENSORS_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_MAX_HEADER_BYTES = 10**8  # The safetensors format sets this limit.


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
        if self.is_quantized or self.dtype not in _BYTES_PER_VALUE or dtype not in _BYTES_PER_VALUE:
            return self.file_bytes
        return self.file_bytes * _BYTES_PER_VALUE[dtype] // _BYTES_PER_VALUE[self.dtype]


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
    sizes: dict[Path, int] = {}
    config: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):
        files = weight_files(directory) or directory.glob("pytorch_model*.bin")
        sizes = {file: file.stat().st_size for file in files}
        config = _read_config(directory)
    # The files come first, because a config may name no type, or not the one that was saved.
    stored_dtype = _stored_dtype(max(sizes, key=sizes.__getitem__)) if sizes else None
    dtype = stored_dtype or config.get("dtype") or config.get("torch_dtype")
    return Checkpoint(
        file_bytes=sum(sizes.values()),
        dtype=str(dtype) if dtype else None,
        is_quantized="quantization_config" in config,
        model_type=str(config["model_type"]) if "model_type" in config else None,
        has_own_code="auto_map" in config,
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
    files = sorted(directory.glob("*.safetensors"))
    return [file for file in files if not file.name.startswith("consolidated")]


def _read_config(directory: Path) -> dict[str, Any]:
    """Read config.json. What it leaves unset comes from a multimodal model's `text_config`."""
    config = dict(json.loads((directory / "config.json").read_bytes()))
    given = {key: value for key, value in config.items() if value}
    return {**(config.get("text_config") or {}), **given}


def _stored_dtype(path: Path) -> str | None:
    """Return the type of the largest tensor in a safetensors file."""
    largest = max(tensor_ranges(path), key=lambda tensor: tensor.end - tensor.start, default=None)
    return _SAFETENSORS_DTYPES.get(largest.dtype) if largest else None
