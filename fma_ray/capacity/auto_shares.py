"""Divides one kind of device among a config's models, which is what `gpu: auto` means.

The controller, `fma check` and `fma simulate` all call `plan`. docs/shares.md has the rules.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate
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

    @property
    def is_pinned(self) -> bool:
        return self.demand.min_replicas > 0


@dataclass(frozen=True, kw_only=True)
class _Room:
    """How many devices the models that take whole ones leave for the others."""

    unpinned: int  # Those that no such model is pinned to.
    unused: int  # Those that are left while all such models are awake.
    # Those on which the others may be pinned, so that each such model can still have its turn.
    for_pins: int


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
    room = _room_beside(whole, demands, pool)
    devices = _pack_all(parts, room, pool)
    planned = _awake_together(devices, pool) if devices else _taking_turns(parts, room, pool)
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


def _room_beside(
    whole: Mapping[str, Share], demands: Mapping[str, Demand], pool: DevicePool
) -> _Room:
    """Count the devices that are left by the models which have the shares in `whole`."""
    pinned = sum(share.devices * demands[name].min_replicas for name, share in whole.items())
    unpinned = pool.count - pinned
    in_turn = [share.devices for name, share in whole.items() if not demands[name].min_replicas]
    # A model that needs all of the devices cannot run here beside a pin, however small that is.
    largest = max((devices for devices in in_turn if devices < unpinned), default=0)
    return _Room(unpinned=unpinned, unused=unpinned - sum(in_turn), for_pins=unpinned - largest)


def _size_of(demand: Demand, pool: DevicePool) -> int:
    """Return what a model that can share a device takes of it."""
    if demand.share:
        return pool.bytes_of(demand.share)
    return _rounded_up(needs.healthy_bytes(demand.profile, pool.memory), pool)


def _workable_bytes(part: _Part, pool: DevicePool) -> int:
    """Return the least that a chat model is left with for the sake of other models."""
    workable = needs.bytes_for(part.demand.profile, pool.memory, needs.WORKABLE_TOKENS)
    return min(_rounded_up(workable, pool), part.size_bytes)


def _pack_all(parts: list[_Part], room: _Room, pool: DevicePool) -> list[list[_Part]] | None:
    """Return devices on which all of the models are awake at once, or None if there are too few.

    If the unused devices do not suffice, they get as few others as they can, and take turns there
    with the models that need whole ones.
    """
    devices = _pack(parts, room.unused, pool) or _place(parts, room.unpinned, pool, evenly=False)
    with_pins = sum(any(part.is_pinned for part in device) for device in devices or ())
    return devices if with_pins <= room.for_pins else None


def _pack(parts: list[_Part], count: int, pool: DevicePool) -> list[list[_Part]] | None:
    """Put the models' replicas on `count` devices, or return None if they do not all fit.

    They are spread evenly, which leaves each the most cache, unless they fit only when packed.
    """
    return _place(parts, count, pool, evenly=True) or _place(parts, count, pool, evenly=False)


def _place(
    parts: list[_Part], count: int, pool: DevicePool, *, evenly: bool
) -> list[list[_Part]] | None:
    """Put each replica, the largest first, on the emptiest device or on the fullest with room."""
    devices: list[list[_Part]] = [[] for _ in range(count)]
    free = [(pool.memory.usable_bytes, index) for index in range(count)]  # It stays sorted.
    for part in sorted(parts, key=lambda part: (-part.size_bytes, part.name)):
        replicas = max(part.demand.min_replicas, 1)
        while replicas:
            first = bisect_left(free, (part.size_bytes, 0))
            # As in the scheduler, replicas share a device only if no other has room for them.
            taken = min(replicas, len(free) - first)
            if not taken:
                return None
            start = count - taken if evenly else first
            chosen, free[start : start + taken] = free[start : start + taken], []
            for free_bytes, index in chosen:
                insort(free, (free_bytes - part.size_bytes, index))
                devices[index].append(part)
            replicas -= taken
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


def _taking_turns(parts: list[_Part], room: _Room, pool: DevicePool) -> dict[str, PlannedShare]:
    """Give each chat model a device, less the room for as many of the others as fit beside it."""
    usable = pool.memory.usable_bytes
    chats = [part for part in parts if part.can_grow]
    others = [part for part in parts if not part.can_grow]
    pins = sum(part.demand.min_replicas for part in parts)
    is_crowded = pins >= room.unpinned  # There may be no device without a pin.
    if is_crowded or pins > room.for_pins:
        others += _pinned_chats_made_smaller(parts, room, pool)
        chats = [chat for chat in chats if not chat.is_pinned]
    others.sort(key=lambda other: (other.size_bytes, other.name))
    planned = {other.name: PlannedShare(_share(other, other.size_bytes, pool)) for other in others}
    pinned = [other for other in others if other.is_pinned] if is_crowded else []
    optional = [other for other in others if not (is_crowded and other.is_pinned)]
    pinned_devices = _pack(pinned, room.unpinned, pool) or [pinned]
    beside_pins = usable - min(sum(part.size_bytes for part in each) for each in pinned_devices)
    for chat in chats:
        workable = _workable_bytes(chat, pool)
        size = beside_pins if beside_pins >= workable else usable
        least = min(chat.size_bytes, max(workable, int(size * (1 - _MOST_GIVEN_UP))))
        for other in optional:
            if size - other.size_bytes < least:
                break
            size -= other.size_bytes
        planned[chat.name] = PlannedShare(_share(chat, size, pool))
    return planned


def _pinned_chats_made_smaller(parts: list[_Part], room: _Room, pool: DevicePool) -> list[_Part]:
    """Size the pinned chat models, which with a device each would leave none for the others.

    Room is kept for the other pins, for the largest model that is not pinned, and if possible for
    the small ones. Each chat model among these gets a workable context and an equal part of the
    rest, but no pinned model gets more than a healthy cache.
    """
    chats = [part for part in parts if part.can_grow and part.is_pinned]
    least = sorted(
        (replace(p, size_bytes=_workable_bytes(p, pool)) if p.can_grow else p for p in parts),
        key=lambda part: (part.size_bytes, part.name),
    )
    pinned = [part for part in least if part.is_pinned]
    unpinned = [part for part in least if not part.is_pinned]
    # The devices that are kept for whole shares also give any other model its turn.
    largest = unpinned[-1:] if room.for_pins == room.unpinned else []
    small = [part for part in unpinned if not part.can_grow and part not in largest]
    totals = list(accumulate(part.size_bytes for part in small))
    small = small[: bisect_right(totals, pool.memory.usable_bytes * _MOST_GIVEN_UP)]
    for beside in (largest + small, largest, []):
        if devices := _pack(pinned + beside, room.for_pins, pool):
            found = _awake_together(devices, pool)
            sizes = {name: pool.bytes_of(each.share) for name, each in found.items()}
            return [replace(c, size_bytes=min(c.size_bytes, sizes[c.name])) for c in chats]
    return chats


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
