"""A Pod's request for a part of a GPU, in any of KAI's spellings."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction

from fma_ray.units import parse_quantity
from k8s_bridge import names, objects
from k8s_bridge.objects import Object, at
from k8s_bridge.sharing import quantities

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
COUNT = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
NVIDIA = "nvidia.com/container."
REQUEST, LIMIT, DEVICES = ".gpu-memory.request", ".gpu-memory.limit", ".gpus.devices"

_MODE = ".gpu-compute.mode"
_ENDINGS = "|".join(map(re.escape, (REQUEST, LIMIT, DEVICES)))
_NVIDIA_KEY = re.compile(rf"{re.escape(NVIDIA)}([^.]+)({_ENDINGS}|\.gpu-compute\.[\w.-]+)")
_PORTION_LIMIT = re.compile(r"kai\.scheduler/container\.([^.]*)\.gpu-memory\.portion\.limit")
_DECIMAL = re.compile(r"\+?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][+-]?\d{1,2})?", re.A)


class InvalidError(ValueError):
    def __init__(self, key: str, value: str, why: str) -> None:
        super().__init__(f"{key}: {value[:40]!r} {why}")


@dataclass(frozen=True)
class Request:
    """Sizes are for each device. `request_bytes` goes before `fraction`."""

    container: str
    devices: int = 1
    fraction: Fraction | None = None
    request_bytes: int | None = None
    limit_bytes: int | None = None
    portion_limit: Fraction | None = None
    # Its size's key and value.
    as_written: tuple[str, str] = field(default=("", ""), compare=False)


def is_fractional(pod: Object) -> bool:
    return any(
        key in (FRACTION, MEMORY) or (key.startswith(NVIDIA) and key.endswith((REQUEST, LIMIT)))
        for key in objects.annotations(pod)
    )


def parse(pod: Object) -> Request | None:
    """None for a Pod that asks for no fraction. Raise InvalidError if KAI would refuse it."""
    notes = objects.annotations(pod)
    named, keys = _nvidia_keys(notes)
    fraction = number(FRACTION, notes[FRACTION], below=1) if notes.get(FRACTION) else None
    memory = _whole(MEMORY, notes[MEMORY]) * quantities.MIB if notes.get(MEMORY) else None
    request, limit = (
        _bytes(keys[end], notes[keys[end]]) if end in keys else None for end in (REQUEST, LIMIT)
    )
    portion_limit = _portion_limit(pod, fraction)
    if not is_fractional(pod):
        if COUNT in notes:
            raise InvalidError(COUNT, notes[COUNT], "needs a fraction or a size beside it")
        return None
    if fraction and memory:
        raise InvalidError(MEMORY, notes[MEMORY], f"conflicts with {FRACTION}")
    if limit and (memory or (fraction and not portion_limit)):  # Binding a portion limit adds one.
        raise InvalidError(
            keys[LIMIT], notes[keys[LIMIT]], f"conflicts with {MEMORY if memory else FRACTION}"
        )
    if request and memory and request != memory:
        raise InvalidError(keys[REQUEST], notes[keys[REQUEST]], f"differs from {MEMORY}")
    if request and limit and request > limit:
        raise InvalidError(keys[REQUEST], notes[keys[REQUEST]], f"is above {keys[LIMIT]}")
    if not (fraction or memory or request or limit):
        raise InvalidError(FRACTION if FRACTION in notes else MEMORY, "", "gives no size")
    for container in _containers(pod):
        if (whole := at(container, "resources", "limits", names.GPU)) not in (None, "0"):
            raise InvalidError(
                names.GPU, str(whole), f"on {container['name']} conflicts with a fraction"
            )
    devices = _whole(COUNT, notes[COUNT]) if COUNT in notes else 1
    size = request or memory or limit
    key = MEMORY if memory else keys.get(REQUEST) or keys.get(LIMIT) or FRACTION
    return Request(
        _container(pod, named), devices, fraction, size, limit, portion_limit, (key, notes[key])
    )


def number(key: str, text: str, *, below: int | None = None) -> Fraction:
    """A finite number above 0."""
    value = Fraction(text) if _DECIMAL.fullmatch(text) else 0
    if not (value and (below is None or value < below)):
        raise InvalidError(
            key, text, "should be a number above 0" + f" and below {below}" * bool(below)
        )
    return Fraction(value)


def _whole(key: str, text: str) -> int:
    if not re.fullmatch(r"\+?0*[1-9]\d{0,11}", text, re.A):
        raise InvalidError(key, text, "should be a whole number above 0, with no unit")
    return int(text)


def _bytes(key: str, text: str) -> int:
    with suppress(ValueError):
        if (value := parse_quantity(text)) > 0:
            return math.ceil(value)
    raise InvalidError(key, text, "should be a quantity above 0, such as 20Gi")


def _nvidia_keys(notes: Mapping[str, str]) -> tuple[tuple[str, str] | None, dict[str, str]]:
    """The container that they name, with one key that does; and each key, by its ending."""
    named, keys = None, {}
    for key in sorted(key for key in notes if key.startswith(NVIDIA)):
        if not (parts := _NVIDIA_KEY.fullmatch(key)):
            raise InvalidError(
                key, notes[key], "is under a key with no container's name, or an unknown ending"
            )
        if parts[2] == _MODE and notes[key] not in ("time-slicing", "sm-sharing"):
            raise InvalidError(key, notes[key], "should be time-slicing or sm-sharing")
        if named and named[0] != parts[1]:
            raise InvalidError(key, notes[key], f"is for another container than {named[1]}")
        named, keys[parts[2]] = (parts[1], key), key
    return named, keys


def _portion_limit(pod: Object, fraction: Fraction | None) -> Fraction | None:
    notes, found = objects.annotations(pod), None
    for key, text in notes.items():
        if not (parts := _PORTION_LIMIT.fullmatch(key)):
            continue
        found = number(key, text, below=1)
        expected = notes.get(CONTAINER) or pod["spec"]["containers"][0]["name"]
        if fraction is None:
            raise InvalidError(key, text, f"needs {FRACTION} beside it")
        if parts[1] != expected:
            raise InvalidError(key, text, f"should be under the container {expected}")
        if found < fraction:
            raise InvalidError(key, text, f"is below {FRACTION}")
        if len(text.partition(".")[2]) > 5:
            raise InvalidError(key, text, "has more than 5 characters after the point")
    return found


def _container(pod: Object, named: tuple[str, str] | None) -> str:
    notes = objects.annotations(pod)
    if named and notes.get(CONTAINER, named[0]) != named[0]:
        raise InvalidError(
            CONTAINER, notes[CONTAINER], f"is another container than {named[1]} names"
        )
    name, key = named or (notes.get(CONTAINER) or pod["spec"]["containers"][0]["name"], CONTAINER)
    if name not in (container["name"] for container in _containers(pod)):
        raise InvalidError(key, notes[key], f"is for {name!r}, and the Pod has no such container")
    return str(name)


def _containers(pod: Object) -> list[Object]:
    return objects.each(pod, "spec", "initContainers") + objects.each(pod, "spec", "containers")
