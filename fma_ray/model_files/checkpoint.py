"""How large a model's weights are, from files that are already on this machine."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fma_ray.cli_flags import flag_value

_ITEM_BYTES = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2}
_SAFETENSORS_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_MAX_HEADER_BYTES = 10**8  # The format's own limit.


@dataclass(frozen=True)
class Checkpoint:
    file_bytes: int = 0
    dtype: str | None = None  # Of most of those bytes, where that is a known floating-point type.
    is_quantized: bool = False

    def bytes_in(self, dtype: str | None) -> int:
        """Return the size of the weights once they are loaded as `dtype`, or as they are."""
        if self.is_quantized or self.dtype not in _ITEM_BYTES or dtype not in _ITEM_BYTES:
            return self.file_bytes
        return self.file_bytes * _ITEM_BYTES[dtype] // _ITEM_BYTES[self.dtype]


def local_path(name: str, directory: Path, env: Mapping[str, str]) -> Path | None:
    """Return the file or folder that `name` stands for, if there is one."""
    path = Path(env.get("HOME", "/"), name[2:]) if name.startswith("~/") else directory / name
    return path if os.access(path, os.F_OK) else None  # Unlike Path.exists, that never raises.


def find(model: str, args: Sequence[str], directory: Path, env: Mapping[str, str]) -> Path | None:
    """The model's folder, or its place in the hub's cache. Nothing is downloaded."""
    if folder := local_path(model, directory, env):
        return folder
    home = Path(env.get("HOME", "/"))
    with suppress(OSError, ValueError):
        hub_home = env.get("HF_HOME") or Path(
            env.get("XDG_CACHE_HOME", home / ".cache"), "huggingface"
        )
        cache = Path(env.get("HF_HUB_CACHE") or Path(hub_home, "hub"))
        repository = cache / f"models--{model.replace('/', '--')}"
        commit = (repository / "refs" / (flag_value(args, "--revision") or "main")).read_text()
        return repository / "snapshots" / commit.strip()
    return None


def read(folder: Path) -> Checkpoint:
    """Describe the weights in `folder`. What cannot be read stays unknown."""
    sizes: dict[Path, int] = {}
    config: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):
        files = [f for f in folder.glob("*.safetensors") if not f.name.startswith("consolidated")]
        sizes = {file: file.stat().st_size for file in files or folder.glob("pytorch_model*.bin")}
        top = dict(json.loads((folder / "config.json").read_bytes()))
        config = {**(top.get("text_config") or {}), **{k: v for k, v in top.items() if v}}
    # The files know best: a config may name no type, or another than the weights were saved in.
    stored = _stored_dtype(max(sizes, key=sizes.__getitem__)) if sizes else None
    dtype = stored or config.get("dtype") or config.get("torch_dtype")
    return Checkpoint(sum(sizes.values()), dtype and str(dtype), "quantization_config" in config)


def tensor_ranges(path: Path) -> list[tuple[int, int, str]]:
    """List the start, end and type of each tensor in a safetensors file; none for another kind."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = dict(json.loads(file.read(length if length < _MAX_HEADER_BYTES else 0)))
        header.pop("__metadata__", None)
        first = file.tell()
        return [
            (first + int(t["data_offsets"][0]), first + int(t["data_offsets"][1]), str(t["dtype"]))
            for t in header.values()
        ]
    return []


def _stored_dtype(path: Path) -> str | None:
    """Return the type of the largest tensor in a safetensors file."""
    largest = max(tensor_ranges(path), key=lambda tensor: tensor[1] - tensor[0], default=None)
    return _SAFETENSORS_DTYPES.get(largest[2]) if largest else None
