"""Reads the header of a GGUF file: its metadata, and the names and the extent of its tensors.

The `gguf` package needs numpy, and takes seconds to build a large vocabulary, which is skipped
here. Every length in a header is checked before it is used, because the file may be anyone's.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

CHUNK_BYTES = 2**20  # A good size for the chunks that `read_header` takes.

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # Those that llama.cpp reads.
_MAX_HEADER_BYTES = 2**27  # The largest vocabularies take about a tenth of this.
_MAX_ENTRIES = 2**12  # Real files have under a hundred keys.
_MAX_TENSORS = 2**16
_MAX_DIMENSIONS = 4
_MAX_KEPT_ITEMS = 1024  # An array with an item for each layer is kept, and a vocabulary is not.
_MAX_KEPT_TEXT_BYTES = 2**10
_DEFAULT_ALIGNMENT = 32
_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
# For each type of tensor, the number of values in a block and the block's size in bytes.
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292),
    16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110),
    22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8), 28: (1, 8),
    29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17),
    40: (64, 36), 41: (128, 18),
}  # fmt: skip


class DamagedGgufError(ValueError):
    """A file cannot be read as GGUF. The text is a predicate, such as "is not a GGUF file"."""


@dataclass(frozen=True, kw_only=True)
class GgufHeader:
    """What one GGUF file says about itself."""

    # A long array, and any array of strings, is given as its length. A long text is cut short.
    metadata: Mapping[str, Any]
    tensor_names: frozenset[str]
    least_file_bytes: int  # Where its last tensor ends. A shorter file is incomplete.


def read_header(chunks: Iterator[bytes]) -> GgufHeader:
    """Parse a header from as many of a file's `chunks` as it takes, or raise DamagedGgufError."""
    reader = _Reader(chunks)
    if not reader.starts_with(_MAGIC):
        raise DamagedGgufError("is not a GGUF file")
    _, version, tensor_count, entry_count = reader.unpack("4sIQQ")
    if version not in _VERSIONS:
        raise DamagedGgufError(f"has version {version} of the GGUF format, and not 2 or 3")
    _require(entry_count <= _MAX_ENTRIES and tensor_count <= _MAX_TENSORS)
    metadata = {reader.text(): reader.value() for _ in range(entry_count)}
    tensor_ends = {reader.text(): _read_tensor_end(reader) for _ in range(tensor_count)}
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    _require(isinstance(alignment, int) and alignment > 0)
    data_start = reader.position + (-reader.position % alignment if tensor_ends else 0)
    return GgufHeader(
        metadata=metadata,
        tensor_names=frozenset(tensor_ends),
        least_file_bytes=data_start + max(tensor_ends.values(), default=0),
    )


class _Reader:
    """A position in a file whose beginning is read into memory as far as it is needed."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._data = bytearray()
        self.position = 0

    def starts_with(self, prefix: bytes) -> bool:
        self._data += next(self._chunks, b"")
        return self._data.startswith(prefix)

    def unpack(self, layout: str) -> tuple[Any, ...]:
        start = self._advance(struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self._data, start)

    def text(self) -> str:
        [length] = self.unpack("Q")
        start = self._advance(length)
        kept = self._data[start : start + min(length, _MAX_KEPT_TEXT_BYTES)]
        return kept.decode(errors="replace")

    def value(self) -> Any:
        [value_type] = self.unpack("I")
        if value_type == _STRING:
            return self.text()
        if value_type != _ARRAY:
            return self.unpack(_number_format(value_type))[0]
        item_type, count = self.unpack("IQ")
        if item_type == _STRING:
            self._skip_texts(count)
        elif count <= _MAX_KEPT_ITEMS:
            return list(self.unpack(f"{count}{_number_format(item_type)}"))
        else:
            self._advance(count * struct.calcsize(f"<{_number_format(item_type)}"))
        return count

    def _skip_texts(self, count: int) -> None:
        """Pass over an array of strings. A header's time goes here, so the loop calls little."""
        _require(count * _LENGTH.size <= _MAX_HEADER_BYTES)
        data, position, length_at, size = (
            self._data,
            self.position,
            _LENGTH.unpack_from,
            _LENGTH.size,
        )
        last_loaded = len(data) - size
        for _ in range(count):
            if position > last_loaded:
                self._load(position + size)
                last_loaded = len(data) - size
            position += size + length_at(data, position)[0]
        self._advance(position - self.position)

    def _advance(self, length: int) -> int:
        """Move past `length` bytes, and return where they begin."""
        start, self.position = self.position, self.position + length
        self._load(self.position)
        return start

    def _load(self, end: int) -> None:
        _require(end <= _MAX_HEADER_BYTES)
        while len(self._data) < end:
            chunk = next(self._chunks, b"")
            if not chunk:
                raise DamagedGgufError("is incomplete: it ends within its header")
            self._data += chunk


def _read_tensor_end(reader: _Reader) -> int:
    """Return where a tensor ends, from the start of the data. An unknown type counts as empty."""
    [dimensions] = reader.unpack("I")
    _require(dimensions <= _MAX_DIMENSIONS)
    *shape, tensor_type, offset = reader.unpack(f"{dimensions}QIQ")
    block_values, block_bytes = BLOCKS.get(tensor_type, (1, 0))
    return int(offset + math.prod(shape) // block_values * block_bytes)


def _number_format(value_type: int) -> str:
    _require(value_type in _NUMBER_FORMATS)
    return _NUMBER_FORMATS[value_type]


def _require(is_plausible: bool) -> None:
    if not is_plausible:
        raise DamagedGgufError("has a damaged header")
