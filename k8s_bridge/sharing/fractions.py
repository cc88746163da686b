"""Parses a Pod's request for a fraction of a GPU, and refuses what KAI Scheduler would refuse.

A Pod can give the size in three ways:

    gpu-fraction: "0.5"                                   a fraction of the GPU
    gpu-memory: "20480"                                   whole MiB, with no unit
    nvidia.com/container.NAME.gpu-memory.request: 20Gi    a quantity, with an optional `.limit`

With `gpu-fraction`, `kai.scheduler/container.NAME.gpu-memory.portion.limit` gives a limit as a
fraction too.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction

from fma_ray.units import parse_quantity
from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at
from k8s_bridge.sharing.quantities import MIB

# KAI's own annotations.
FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
COUNT = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"

# Each of NVIDIA's annotations is this prefix, a container's name, and one of the suffixes.
NVIDIA = "nvidia.com/container."
REQUEST = ".gpu-memory.request"
LIMIT = ".gpu-memory.limit"
DEVICES = ".gpus.devices"
_COMPUTE_MODE = ".gpu-compute.mode"

_SUFFIXES = "|".join(map(re.escape, (REQUEST, LIMIT, DEVICES)))
_NVIDIA_KEY = re.compile(rf"{re.escape(NVIDIA)}([^.]+)({_SUFFIXES}|\.gpu-compute\.[\w.-]+)")
_PORTION_LIMIT_KEY = re.compile(r"kai\.scheduler/container\.([^.]*)\.gpu-memory\.portion\.limit")
_DECIMAL = re.compile(r"\+?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][+-]?\d{1,2})?", re.A)
_POSITIVE_INTEGER = re.compile(r"\+?0*[1-9]\d{0,11}", re.A)
_MAX_PORTION_LIMIT_DECIMALS = 5


class InvalidError(ValueError):
    """An annotation or a label is invalid. The message reads "key: 'value' problem"."""

    def __init__(self, key: str, value: str, problem: str) -> None:
        super().__init__(f"{key}: {value[:40]!r} {problem}")


@dataclass(frozen=True, kw_only=True)
class FractionRequest:
    """What a Pod asks for on each of `devices` GPUs. A size in bytes overrides a fraction."""

    container: str
    devices: int = 1
    fraction: Fraction | None = None
    request_bytes: int | None = None
    limit_bytes: int | None = None
    portion_limit: Fraction | None = None
    # The annotation that gave the size, for error messages.
    size_key: str = field(default="", compare=False)
    size_text: str = field(default="", compare=False)


@dataclass(kw_only=True)
class _NvidiaKeys:
    """The keys of a Pod's annotations from NVIDIA, which must all be for one container."""

    container: str | None = None
    last_key: str = ""  # Error messages use this one as an example.
    by_suffix: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class _Sizes:
    """Each size that a Pod's annotations give. They may still conflict."""

    fraction: Fraction | None
    memory_bytes: int | None
    request_bytes: int | None
    limit_bytes: int | None
    portion_limit: Fraction | None


def is_fractional(pod: Object) -> bool:
    """Return whether the Pod has an annotation that asks for a fraction, valid or not."""
    return any(
        key in (FRACTION, MEMORY) or (key.startswith(NVIDIA) and key.endswith((REQUEST, LIMIT)))
        for key in objects.annotations(pod)
    )


def parse(pod: Object) -> FractionRequest | None:
    """Return the Pod's request, or None if it has none. Raise InvalidError if it is invalid."""
    annotations = objects.annotations(pod)
    nvidia = _find_nvidia_keys(annotations)
    sizes = _parse_sizes(pod, nvidia)
    if not is_fractional(pod):
        if COUNT in annotations:
            raise InvalidError(COUNT, annotations[COUNT], "needs a fraction or a size beside it")
        return None
    _check_sizes_agree(sizes, annotations, nvidia)
    _check_no_whole_gpus(pod)
    devices = _parse_positive_integer(COUNT, annotations[COUNT]) if COUNT in annotations else 1
    if sizes.memory_bytes:
        size_key = MEMORY
    else:
        size_key = nvidia.by_suffix.get(REQUEST) or nvidia.by_suffix.get(LIMIT) or FRACTION
    return FractionRequest(
        container=_find_container(pod, nvidia),
        devices=devices,
        fraction=sizes.fraction,
        request_bytes=sizes.request_bytes or sizes.memory_bytes or sizes.limit_bytes,
        limit_bytes=sizes.limit_bytes,
        portion_limit=sizes.portion_limit,
        size_key=size_key,
        size_text=annotations[size_key],
    )


def parse_positive_number(key: str, text: str, *, below: int | None = None) -> Fraction:
    """Parse a finite decimal above 0. Raise InvalidError, which names `key`, for anything else."""
    value = Fraction(text) if _DECIMAL.fullmatch(text) else Fraction(0)
    if value and (below is None or value < below):
        return value
    bounds = "above 0" if below is None else f"above 0 and below {below}"
    raise InvalidError(key, text, f"should be a number {bounds}")


def _parse_positive_integer(key: str, text: str) -> int:
    if not _POSITIVE_INTEGER.fullmatch(text):
        raise InvalidError(key, text, "should be a whole number above 0, with no unit")
    return int(text)


def _find_nvidia_keys(annotations: Mapping[str, str]) -> _NvidiaKeys:
    found = _NvidiaKeys()
    for key in sorted(key for key in annotations if key.startswith(NVIDIA)):
        text = annotations[key]
        match = _NVIDIA_KEY.fullmatch(key)
        if not match:
            problem = "is under a key with no container's name, or with an unknown suffix"
            raise InvalidError(key, text, problem)
        container, suffix = match.groups()
        if suffix == _COMPUTE_MODE and text not in ("time-slicing", "sm-sharing"):
            raise InvalidError(key, text, "should be time-slicing or sm-sharing")
        if found.container not in (None, container):
            raise InvalidError(key, text, f"is for a different container than {found.last_key}")
        found.container = container
        found.last_key = key
        found.by_suffix[suffix] = key
    return found


def _parse_sizes(pod: Object, nvidia: _NvidiaKeys) -> _Sizes:
    annotations = objects.annotations(pod)
    fraction = None
    if annotations.get(FRACTION):
        fraction = parse_positive_number(FRACTION, annotations[FRACTION], below=1)
    memory_bytes = None
    if annotations.get(MEMORY):
        memory_bytes = _parse_positive_integer(MEMORY, annotations[MEMORY]) * MIB
    return _Sizes(
        fraction=fraction,
        memory_bytes=memory_bytes,
        request_bytes=_bytes_under(nvidia.by_suffix.get(REQUEST), annotations),
        limit_bytes=_bytes_under(nvidia.by_suffix.get(LIMIT), annotations),
        portion_limit=_parse_portion_limit(pod, fraction),
    )


def _bytes_under(key: str | None, annotations: Mapping[str, str]) -> int | None:
    if key is None:
        return None
    with suppress(ValueError):
        quantity = parse_quantity(annotations[key])
        if quantity > 0:
            return math.ceil(quantity)
    raise InvalidError(key, annotations[key], "should be a quantity above 0, such as 20Gi")


def _parse_portion_limit(pod: Object, fraction: Fraction | None) -> Fraction | None:
    limit = None
    for key, text in objects.annotations(pod).items():
        match = _PORTION_LIMIT_KEY.fullmatch(key)
        if not match:
            continue
        limit = parse_positive_number(key, text, below=1)
        if fraction is None:
            raise InvalidError(key, text, f"needs {FRACTION} beside it")
        if match[1] != _kai_container(pod):
            raise InvalidError(key, text, f"should be under the container {_kai_container(pod)}")
        if limit < fraction:
            raise InvalidError(key, text, f"is below {FRACTION}")
        if len(text.partition(".")[2]) > _MAX_PORTION_LIMIT_DECIMALS:
            problem = f"has more than {_MAX_PORTION_LIMIT_DECIMALS} characters after the point"
            raise InvalidError(key, text, problem)
    return limit


def _check_sizes_agree(sizes: _Sizes, annotations: Mapping[str, str], nvidia: _NvidiaKeys) -> None:
    def invalid(key: str, problem: str) -> InvalidError:
        return InvalidError(key, annotations[key], problem)

    keys = nvidia.by_suffix
    if sizes.fraction and sizes.memory_bytes:
        raise invalid(MEMORY, f"conflicts with {FRACTION}")
    if sizes.limit_bytes and sizes.memory_bytes:
        raise invalid(keys[LIMIT], f"conflicts with {MEMORY}")
    # A limit is allowed beside a portion limit, because KAI's binder adds it to such a Pod.
    if sizes.limit_bytes and sizes.fraction and not sizes.portion_limit:
        raise invalid(keys[LIMIT], f"conflicts with {FRACTION}")
    if sizes.request_bytes and sizes.memory_bytes and sizes.request_bytes != sizes.memory_bytes:
        raise invalid(keys[REQUEST], f"differs from {MEMORY}")
    if sizes.request_bytes and sizes.limit_bytes and sizes.request_bytes > sizes.limit_bytes:
        raise invalid(keys[REQUEST], f"is above {keys[LIMIT]}")
    if not (sizes.fraction or sizes.memory_bytes or sizes.request_bytes or sizes.limit_bytes):
        raise invalid(FRACTION if FRACTION in annotations else MEMORY, "gives no size")


def _check_no_whole_gpus(pod: Object) -> None:
    for container in objects.all_containers(pod["spec"]):
        limit = at(container, "resources", "limits", names.GPU)
        if limit not in (None, "0"):
            problem = f"on {container['name']} conflicts with a fraction"
            raise InvalidError(names.GPU, str(limit), problem)


def _kai_container(pod: Object) -> str:
    """Return the container that KAI's own annotations apply to, which by default is the first."""
    return objects.annotations(pod).get(CONTAINER) or str(pod["spec"]["containers"][0]["name"])


def _find_container(pod: Object, nvidia: _NvidiaKeys) -> str:
    """Return the container that gets the fraction. Every annotation must name the same one."""
    annotations = objects.annotations(pod)
    if nvidia.container:
        name = nvidia.container
        naming_key = nvidia.last_key
        if annotations.get(CONTAINER, name) != name:
            problem = f"is a different container than {naming_key} names"
            raise InvalidError(CONTAINER, annotations[CONTAINER], problem)
    else:
        name = _kai_container(pod)
        naming_key = CONTAINER
    if all(container["name"] != name for container in objects.all_containers(pod["spec"])):
        problem = f"is for {name!r}, but the Pod has no such container"
        raise InvalidError(naming_key, annotations[naming_key], problem)
    return name
