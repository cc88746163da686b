"""Tells whether a model's local files have changed, without reading gigabytes.

Small files are hashed whole, and large ones are sampled. The digests are stored with each revision,
so a change to how they are computed makes every local model look changed.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fma_ray.model_files import gguf_files, gguf_names
from fma_ray.model_files.checkpoint import tensor_ranges

# Only the files that engines read are counted. A directory may also hold notes, logs and a
# trainer's state, which change without changing the model.
_FILES_THAT_ENGINES_READ = re.compile(
    r"(?!\.)(.*\.(safetensors|jinja|model|model\.v\d+|tiktoken)|.*_linear\.pt"
    r"|((generation|adapter|.*processor|.*quant.*|sentence_.*)_)?config(_sentence.*)?\.json"
    r"|(tokenizer.*|special_tokens_map|added_tokens|.*vocab.*|chat_template|.*\.index)\.(json|txt)"
    r"|(modules|params|tekken)\.json|merges\.txt)"
)
# The first form matches the modules of sentence-transformers, such as 1_Pooling.
_SUBDIRECTORIES_THAT_ENGINES_READ = re.compile(r"\d{1,2}_[A-Z]\w+|additional_chat_templates")
# Beside safetensors files, these are copies for other programs. Otherwise they may be the weights.
_OTHER_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".npz", ".h5")
# A trainer's state has the same suffixes as weights do. Hidden files are left out too.
_IGNORED_PREFIXES = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", ".")

_SMALL_FILE_BYTES = 2**20
_SAMPLE_BYTES = 1024
_EVENLY_SPACED_SAMPLES = 32
_MAX_TENSOR_SAMPLES = 512


@dataclass(frozen=True, kw_only=True)
class FileIdentity:
    """Two digests of a set of files."""

    # Of their names, sizes and sampled bytes. A copy on another node has the same one.
    contents: str
    # Of the large files' modification times, which reveal a change that the samples miss.
    times: str


def identify(paths: Sequence[Path]) -> FileIdentity:
    """Compute the identity of these files, and of those that engines read in these directories."""
    contents = hashlib.sha256()
    times = hashlib.sha256()
    for index, path in enumerate([*paths, *_gguf_companions(paths)]):
        for file in sorted(files_in(path)):
            with file.open("rb", buffering=0) as opened:
                stat = os.fstat(opened.fileno())
                if stat.st_size > _SMALL_FILE_BYTES:
                    times.update(b"%d," % stat.st_mtime_ns)
                name_and_size = (index, file.relative_to(path).parts, stat.st_size)
                contents.update(ascii(name_and_size).encode())
                for offset, length in _samples(file, stat.st_size):
                    contents.update(os.pread(opened.fileno(), length, offset))
    return FileIdentity(contents=contents.hexdigest()[:16], times=times.hexdigest()[:16])


def files_in(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, or the files below it that an engine would read."""
    if path.is_file():
        yield path
    elif path.is_dir():
        suffixes = _further_suffixes(path)
        for entry in path.iterdir():
            names = (
                _SUBDIRECTORIES_THAT_ENGINES_READ if entry.is_dir() else _FILES_THAT_ENGINES_READ
            )
            has_suffix = entry.suffix in suffixes and not entry.name.startswith(_IGNORED_PREFIXES)
            if has_suffix or names.fullmatch(entry.name):
                yield from files_in(entry)


def _gguf_companions(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the other parts and the vision projector of each GGUF file among `paths`."""
    for path in paths:
        if gguf_names.is_gguf_file(path.name):
            companions = (*gguf_files.parts_of(path), gguf_files.projector_of(path))
            yield from (file for file in companions if file and file != path)


def _further_suffixes(directory: Path) -> set[str]:
    """Return the suffixes of files that engines read in this directory, though not in every one."""
    suffixes: set[str] = set()
    if not any(directory.glob("*.safetensors")):
        suffixes.update(_OTHER_WEIGHT_SUFFIXES)
    # With --trust-remote-code, transformers imports the Python files that `auto_map` names.
    if any(b'"auto_map"' in file.read_bytes() for file in directory.glob("*config.json")):
        suffixes.add(".py")
    return suffixes


def _samples(file: Path, size: int) -> list[tuple[int, int]]:
    """Return the offset and the length of each piece of `file` to hash.

    Tensors are sampled one by one, because a fine-tune may change only a few of them.
    """
    if size <= _SMALL_FILE_BYTES:
        return [(0, size)]
    offsets = [size * step // _EVENLY_SPACED_SAMPLES for step in range(_EVENLY_SPACED_SAMPLES)]
    middles = sorted((tensor.start + tensor.end) // 2 for tensor in tensor_ranges(file))
    stride = 1 + len(middles) // _MAX_TENSOR_SAMPLES
    offsets += middles[::stride]
    return [(offset, _SAMPLE_BYTES) for offset in offsets if 0 <= offset < size]
