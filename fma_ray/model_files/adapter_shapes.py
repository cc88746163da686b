"""Compares the shapes of a LoRA adapter's tensors with those of its base's checkpoint.

A checkpoint and a loaded model may put different prefixes before a layer's name. So a layer is
known by its name from its number on, such as `3.self_attn.q_proj`. Whatever cannot be compared is
taken to fit, and is left for the engine to judge.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fma_ray.model_files import checkpoint, validation

Shapes = Mapping[str, Sequence[int]]  # By a tensor's name.

_MAX_HEADER_BYTES = 10**8  # The safetensors format sets this limit.
_LORA_TENSOR = re.compile(r"(?P<layer>.+)\.lora_(embedding_)?(?P<factor>[AB])(\.weight)?")
_FROM_NUMBER_ON = re.compile(r"(?:.*?\.)??(?P<number>\d+)\.(?P<kind>.+)")


class AdapterError(Exception):
    """An adapter cannot be served. The text is a clause that says why."""


class _Layer(NamedTuple):
    """The part of a layer's name that is the same in a checkpoint and in an adapter."""

    number: str  # It is empty for an embedding or an output head.
    kind: str

    @classmethod
    def of(cls, name: str) -> "_Layer":
        if found := _FROM_NUMBER_ON.fullmatch(name):
            return cls(found["number"], found["kind"])
        return cls("", name.rpartition(".")[2])

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def read_shapes(path: Path) -> Shapes:
    """Return the shapes in a safetensors file, or raise AdapterError if it is not complete."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = dict(json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES))))
        header.pop("__metadata__", None)
        data_bytes = max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
        if path.stat().st_size == 8 + header_bytes + data_bytes:
            return {name: tuple(map(int, tensor["shape"])) for name, tensor in header.items()}
    except OSError as error:
        raise AdapterError(f"its {path.name} cannot be read: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise AdapterError(f"its {path.name} is cut short or damaged")


def of_base(directory: Path | None) -> Shapes:
    """Return the shapes of a base's matrices. The result is empty if they cannot be compared."""
    # A base whose download is under way would seem to lack some of its layers.
    if directory is None or validation.why_not_a_model(directory, args=()):
        return {}
    if checkpoint.read(directory).is_quantized:
        return {}
    shapes: dict[str, Sequence[int]] = {}
    with suppress(AdapterError):
        for file in directory.glob("model*.safetensors"):
            shapes |= read_shapes(file)
        return {name: shape for name, shape in shapes.items() if len(shape) == 2}
    return {}


def require_fit(adapter: Shapes, rank: int, base: Shapes) -> None:
    """Raise AdapterError unless the tensors are LoRA pairs of at most `rank` that fit `base`."""
    # The sizes are sorted, because some models store their matrices transposed.
    adapted = {_Layer.of(name): sorted(sizes) for name, sizes in _adapted_layers(adapter, rank)}
    in_base = defaultdict[_Layer, list[list[int]]](list)
    for name, shape in base.items():
        in_base[_Layer.of(name.removesuffix(".weight"))].append(sorted(shape))
    base_kinds = {layer.kind for layer in in_base}
    for layer, sizes in adapted.items():
        if layer.kind not in base_kinds:
            continue
        if layer not in in_base:
            raise _wrong_base(f"the base has no layer {layer}")
        if sizes not in in_base[layer]:
            ours, theirs = (" x ".join(map(str, each)) for each in (sizes, in_base[layer][0]))
            raise _wrong_base(f"its layer {layer} is {ours}, and the base's is {theirs}")
    kinds = {layer.kind for layer in adapted if layer.number}
    if base and kinds and not kinds & base_kinds:
        raise _wrong_base(f"the base has no layers named {min(kinds)}")


def _adapted_layers(adapter: Shapes, rank: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each layer that the adapter changes, with its numbers of inputs and outputs."""
    factors = defaultdict[str, dict[str, Sequence[int]]](dict)
    for name, shape in adapter.items():
        if found := _LORA_TENSOR.fullmatch(name):
            factors[found["layer"]][found["factor"]] = shape
    if not factors:
        raise AdapterError("its weights hold no LoRA tensors")
    for layer, pair in factors.items():
        if len(pair) < 2:
            raise AdapterError(f"its weights hold only one of the two matrices for {layer}")
        # A mixture's experts may be adapted all together, with their ranks side by side.
        if len(pair["A"]) != 2 or len(pair["B"]) != 2 or "experts" in layer:
            continue
        if pair["A"][0] > rank:
            raise AdapterError(f"its weights have rank {pair['A'][0]}, but its config says {rank}")
        yield layer, (pair["A"][1], pair["B"][0])


def _wrong_base(difference: str) -> AdapterError:
    return AdapterError(f"it was made for another base: {difference}")
