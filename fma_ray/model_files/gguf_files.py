"""Finds, describes and checks the files of a GGUF model on this machine.

A GGUF model's location is its file, or the first part of a split one. Its other parts and its
vision projector are found beside that.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fma_ray.model_files import gguf_names
from fma_ray.model_files.gguf_header import CHUNK_BYTES, DamagedGgufError, GgufHeader, read_header

_NO_PROJECTOR_FLAGS = ("--no-mmproj", "--no-mmproj-auto", "--mmproj", "-mm")


@dataclass(frozen=True, kw_only=True)
class GgufModel:
    """What the headers and the sizes of a GGUF model's files say about it."""

    metadata: Mapping[str, Any] = field(default_factory=dict)  # As in `GgufHeader`.
    tensor_names: frozenset[str] = frozenset()  # Those of its first part.
    file_bytes: int = 0  # Of all its parts.
    projector_bytes: int = 0  # Of the vision projector that comes with it, if any.


def describe(path: Path) -> GgufModel | None:
    """Describe the model whose file is `path`. Return None unless that is a readable GGUF file."""
    with suppress(OSError, DamagedGgufError):
        if path.is_file():
            parts, projector = parts_of(path), projector_of(path)
            header = header_of(parts[0])
            return GgufModel(
                metadata=header.metadata,
                tensor_names=header.tensor_names,
                file_bytes=sum(part.stat().st_size for part in parts),
                projector_bytes=projector.stat().st_size if projector else 0,
            )
    return None


def header_of(file: Path) -> GgufHeader:
    """Read a file's header. Raise OSError or DamagedGgufError if that fails."""
    with file.open("rb") as opened:
        return read_header(iter(lambda: opened.read(CHUNK_BYTES), b""))


def parts_of(path: Path) -> list[Path]:
    """Return all parts of the model that `path` belongs to, whether or not they exist."""
    return [path.with_name(name) for name in gguf_names.parts_of(path.name)]


def wants_projector(args: Sequence[str]) -> bool:
    """Return whether llama-server's flags leave the choice of a vision projector to fma-ray."""
    return not any(flag in args for flag in _NO_PROJECTOR_FLAGS)


def projector_of(path: Path) -> Path | None:
    """Return the vision projector that comes with the model at `path`, if there is one."""
    snapshot = snapshot_above(path)
    if snapshot:  # In a repository, the model may be in a directory below its projector.
        directory, names = snapshot, files_below(snapshot)
    else:
        directory, names = path.parent, _files_in(path.parent)
    name = gguf_names.projector_for(path.name, names, in_repository=bool(snapshot))
    return directory / name if name else None


def snapshot_above(path: Path) -> Path | None:
    """Return the snapshot in the hub's cache that holds `path`, if it is in one."""
    for above in path.parents:
        if above.parent.name == "snapshots" and above.parents[1].name.startswith("models--"):
            return above
    return None


def files_below(directory: Path) -> list[str]:
    """List the GGUF files in and below a directory, by their relative paths."""
    files = (file for file in directory.rglob("*") if gguf_names.is_gguf_file(file.name))
    return sorted(str(file.relative_to(directory)) for file in files if file.is_file())


def models_in(directory: Path) -> list[str]:
    """List the names of the GGUF models in a directory. A split one is listed by its first part."""
    return gguf_names.models_among(_files_in(directory))


def only_model_in(directory: Path) -> Path | None:
    """Return the file to serve from a directory that has one GGUF model, in any quantizations."""
    models = models_in(directory)
    chosen = gguf_names.choose(models)
    return directory / chosen if chosen and gguf_names.are_one_model(models) else None


def _files_in(directory: Path) -> list[str]:
    with suppress(OSError, ValueError), os.scandir(directory) as entries:
        return [e.name for e in entries if gguf_names.is_gguf_file(e.name) and e.is_file()]
    return []
