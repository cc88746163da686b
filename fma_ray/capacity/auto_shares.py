"""Divides one kind of device among a config's models, which is what `gpu: auto` means.

The controller, `fma check` and `fma simulate` all call `plan`. docs/shares.md has the rules.
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import ceil

from fma_ray.capacity import needs
from fma_ray.capacity.needs import Memory
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.shares import DeviceCapacity, PlannedShare, Share

# A chat model whose cache suffers for it gives at most this fraction of its device to others.
_MOST_GIVEN_UP = 0.5
# A share of a CPU slot is a whole number of these parts, so that it reads well.
_CPU_SLOT_PARTS = 1000


@dataclass(frozen=True, kw_only=True)
class DevicePool:
    """All of a cluster's devices of one kind."""

    capacity: DeviceCapacity
    memory: Memory
    count: int
    most_together: int  # The most that one launcher has, from which an engine gets all its devices.

    def bytes_of(self, share: Share) -> int:
        """Return the memory that a share stands for on each of its devices."""
        part = Fraction(self.capacity.share_bytes(share), self.capacity.usable_bytes)
        return ceil(part * self.memory.usable_bytes)


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What one model asks of the devices."""

    profile: ModelProfile = field(default_factory=ModelProfile)
    share: Share | None = None  # The share that its config gives. None stands for `gpu: auto`.
    min_replicas: int = 0


@dataclass(frozen=True, kw_only=True)
class _Part:
    """A model that takes only a part of a device."""

    name: str
    demand: Demand
    size_bytes: int  # With a healthy cache, or as its config says.

    @property
    def can_grow(self) -> bool:
        """Whether it is a chat model with an automatic share, which can use any room for cache."""
        return self.demand.share is None and self.demand.profile.kind in needs.CHAT_KINDS


def plan(demands: Mapping[str, Demand], pool: DevicePool) -> dict[str, PlannedShare]:
    """Return the share of each model that has `gpu: auto`, and which models are awake together.

    The result also has the models with a share of their own, so that it says where they belong.
    """
    whole = {name: share for name, each in demands.items() if (share := _whole_devices(each, pool))}
    parts = [
        _Part(name=name, demand=demand, size_bytes=_size_of(demand, pool))
        for name, demand in demands.items()
        if name not in whole
    ]
    taken = sum(share.devices * max(demands[name].min_replicas, 1) for name, share in whole.items())
    pinned = sum(share.devices * demands[name].min_replicas for name, share in whole.items())
    # Failing all else, the models that take whole devices take turns with all the others together.
    for count in dict.fromkeys((pool.count - taken, pool.count - pinned)):
        if (devices := _pack(parts, count, pool)) is not None:
            planned = _awake_together(devices, pool)
            break
    else:
        planned = _taking_turns(parts, pool)
    planned |= {name: PlannedShare(share) for name, share in whole.items()}
    return {name: planned[name] for name in demands}


def _whole_devices(demand: Demand, pool: DevicePool) -> Share | None:
    """Return the model's share if that has to be one or more whole devices."""
    if demand.share:
        is_whole = pool.capacity.share_bytes(demand.share) >= pool.capacity.usable_bytes
        return demand.share if is_whole else None
    profile, memory = demand.profile, pool.memory
    if not profile.weight_bytes:
        return Share()
    if needs.bytes_for(profile, memory, needs.WORKABLE_TOKENS) <= memory.usable_bytes:
        return None
    most = pool.most_together if memory.on_gpu else 1
    counts = [count for count in profile.device_counts if count <= most] or [1]
    for count in counts:
        if needs.bytes_for(profile, memory, needs.WORKABLE_TOKENS, count) <= memory.usable_bytes:
            return Share(count)
    return Share(counts[-1])


def _size_of(demand: Demand, pool: DevicePool) -> int:
    """Return what a model that can share a device takes of it."""
    if demand.share:
        return pool.bytes_of(demand.share)
    return _rounded_up(needs.healthy_bytes(demand.profile, pool.memory), pool)


def _workable_bytes(part: _Part, pool: DevicePool) -> int:
    """Return the least that a chat model is left with for the sake of other models."""
    workable = needs.bytes_for(part.demand.profile, pool.memory, needs.WORKABLE_TOKENS)
    return min(_rounded_up(workable, pool), part.size_bytes)


def _pack(parts: list[_Part], count: int, pool: DevicePool) -> list[list[_Part]] | None:
    """Spread the models' replicas over `count` devices, or return None if they do not all fit."""
    devices: list[list[_Part]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]  # A heap, with the emptiest device first.
    for part in sorted(parts, key=lambda part: (-part.size_bytes, part.name)):
        for _ in range(max(part.demand.min_replicas, 1)):
            if not loads or loads[0][0] + part.size_bytes > pool.memory.usable_bytes:
                return None
            taken_bytes, index = loads[0]
            heapq.heapreplace(loads, (taken_bytes + part.size_bytes, index))
            devices[index].append(part)
    return devices


def _awake_together(devices: list[list[_Part]], pool: DevicePool) -> dict[str, PlannedShare]:
    """Give each device's spare room to its chat models, or to the one model that is alone there."""
    sizes: dict[str, int] = {}
    places: dict[str, int | None] = {}
    parts: dict[str, _Part] = {}
    for place, neighbours in enumerate(devices):
        spare = pool.memory.usable_bytes - sum(part.size_bytes for part in neighbours)
        growing = [part for part in neighbours if part.can_grow or len(neighbours) == 1]
        for part in neighbours:
            size = part.size_bytes + (spare // len(growing) if part in growing else 0)
            # A model has one share, so its replicas all get what the most crowded one has.
            sizes[part.name] = min(size, sizes.get(part.name, size))
            places[part.name] = None if part.name in places else place
            parts[part.name] = part
    return {
        name: PlannedShare(_share(part, sizes[name], pool), places[name])
        for name, part in parts.items()
    }


def _taking_turns(parts: list[_Part], pool: DevicePool) -> dict[str, PlannedShare]:
    """Give each chat model a device, less the room for as many of the others as fit beside it."""
    usable = pool.memory.usable_bytes
    chats = [part for part in parts if part.can_grow]
    others = [part for part in parts if not part.can_grow]
    if sum(chat.demand.min_replicas for chat in chats) >= pool.count and len(chats) > 1:
        others += _pinned_chats_made_smaller(chats, pool)
        chats = [chat for chat in chats if not chat.demand.min_replicas]
    others.sort(key=lambda other: (not other.demand.min_replicas, other.size_bytes, other.name))
    planned = {other.name: PlannedShare(_share(other, other.size_bytes, pool)) for other in others}
    for chat in chats:
        workable = _workable_bytes(chat, pool)
        least = min(chat.size_bytes, max(workable, int(usable * (1 - _MOST_GIVEN_UP))))
        size = usable
        for other in others:
            # It can never run unless it leaves the room of a pinned model.
            if size - other.size_bytes >= (workable if other.demand.min_replicas else least):
                size -= other.size_bytes
        planned[chat.name] = PlannedShare(_share(chat, size, pool))
    return planned


def _pinned_chats_made_smaller(chats: list[_Part], pool: DevicePool) -> list[_Part]:
    """Size the pinned chat models, which with a device each would leave none for the others.

    They and the largest of the others each get a workable context and an equal part of the rest,
    but no pinned model gets more than a healthy cache.
    """
    pinned = [chat for chat in chats if chat.demand.min_replicas]
    unpinned = [chat for chat in chats if not chat.demand.min_replicas]
    largest = sorted(unpinned, key=lambda chat: _workable_bytes(chat, pool))[-1:]
    least = [replace(chat, size_bytes=_workable_bytes(chat, pool)) for chat in pinned + largest]
    devices = _pack(least, pool.count, pool)
    if devices is None:
        return pinned
    found = _awake_together(devices, pool)
    sizes = {
        chat.name: min(chat.size_bytes, pool.bytes_of(found[chat.name].share)) for chat in pinned
    }
    return [replace(chat, size_bytes=sizes[chat.name]) for chat in pinned]


def _share(part: _Part, size_bytes: int, pool: DevicePool) -> Share:
    if part.demand.share:
        return part.demand.share
    if size_bytes >= pool.memory.usable_bytes:
        return Share()
    steps = size_bytes // _step_bytes(pool)
    if pool.memory.on_gpu:
        return Share(size_bytes=steps * _step_bytes(pool))
    return Share(fraction=Fraction(steps, _CPU_SLOT_PARTS))


def _rounded_up(size_bytes: int, pool: DevicePool) -> int:
    """Return the size of the smallest automatic share that has this much, or of a whole device."""
    step = _step_bytes(pool)
    least = Share().least_bytes if pool.memory.on_gpu else step
    return min(ceil(max(size_bytes, least) / step) * step, pool.memory.usable_bytes)


def _step_bytes(pool: DevicePool) -> int:
    """Return the unit in which automatic shares of these devices are counted."""
    return 2**20 if pool.memory.on_gpu else pool.memory.usable_bytes // _CPU_SLOT_PARTS
