"""Telling whether a model's files have changed, without reading gigabytes."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fma_ray.model_files.checkpoint import tensor_ranges

# What engines read. A folder may also hold notes, logs and a trainer's state, which come and go.
_READ_BY_ENGINES = re.compile(
    r"(?!\.)(.*\.(safetensors|jinja|model|model\.v\d+|tiktoken)|.*_linear\.pt"
    r"|((generation|adapter|.*processor|.*quant.*|sentence_.*)_)?config(_sentence.*)?\.json"
    r"|(tokenizer.*|special_tokens_map|added_tokens|.*vocab.*|chat_template|.*\.index)\.(json|txt)"
    r"|(modules|params|tekken)\.json|merges\.txt)"
)
# Beside safetensors these are copies for other programs. Elsewhere they may be the weights.
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".npz", ".h5")
_TRAINERS_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", ".")
# The first kind are sentence-transformers' modules, such as 1_Pooling.
_READ_SUBFOLDERS = re.compile(r"\d{1,2}_[A-Z]\w+|additional_chat_templates")
_WHOLE_BYTES = 2**20
_SAMPLE_BYTES = 1024
_EVEN_SAMPLES = 32
_MOST_TENSOR_SAMPLES = 512


@dataclass(frozen=True, kw_only=True)
class FileIdentity:
    contents: str  # A digest of names, sizes and samples. Equal for a copy on another node.
    times: str  # A digest of modification times, which show a change that the samples miss.


def identify(paths: Sequence[Path]) -> FileIdentity:
    """Describe these files, and those that an engine would read in these folders."""
    contents, times = hashlib.sha256(), hashlib.sha256()
    for number, path in enumerate(paths):
        for file in sorted(_files_in(path)):
            with file.open("rb", buffering=0) as opened:
                status = os.fstat(opened.fileno())
                if status.st_size > _WHOLE_BYTES:
                    times.update(b"%d," % status.st_mtime_ns)
                name = (number, file.relative_to(path).parts, status.st_size)
                contents.update(ascii(name).encode())
                for offset, length in _samples(file, status.st_size):
                    contents.update(os.pread(opened.fileno(), length, offset))
    return FileIdentity(contents=contents.hexdigest()[:16], times=times.hexdigest()[:16])


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        suffixes = set() if any(path.glob("*.safetensors")) else set(_OTHER_FORMATS)
        if _has_own_code(path):
            suffixes.add(".py")
        for entry in path.iterdir():
            names = _READ_SUBFOLDERS if entry.is_dir() else _READ_BY_ENGINES
            by_suffix = entry.suffix in suffixes and not entry.name.startswith(_TRAINERS_STATE)
            if by_suffix or names.fullmatch(entry.name):
                yield from _files_in(entry)


def _has_own_code(folder: Path) -> bool:
    """Whether transformers would import Python files from it, given --trust-remote-code."""
    return any(b'"auto_map"' in file.read_bytes() for file in folder.glob("*config.json"))


def _samples(file: Path, size: int) -> list[tuple[int, int]]:
    """Return offsets and lengths. Each tensor has its own: a fine-tune may change only a few."""
    if size <= _WHOLE_BYTES:
        return [(0, size)]
    offsets = [size * step // _EVEN_SAMPLES for step in range(_EVEN_SAMPLES)]
    middles = sorted((start + end) // 2 for start, end, _ in tensor_ranges(file))
    offsets += middles[:: 1 + len(middles) // _MOST_TENSOR_SAMPLES]
    return [(offset, _SAMPLE_BYTES) for offset in offsets if 0 <= offset < size]
