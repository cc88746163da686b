"""Divides one kind of device among a config's models, which is what `gpu: auto` means.

The controller, `fma check` and `fma simulate` all call `plan`. docs/sizing.md has the rules.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil

from fma_ray.capacity import needs
from fma_ray.capacity.needs import Memory
from fma_ray.protocol.profile import ModelKind, ModelProfile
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


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What one model asks of the devices."""

    profile: ModelProfile = field(default_factory=ModelProfile)
    share: Share | None = None  # The share that its config gives. None stands for `gpu: auto`.
    min_replicas: int = 0


@dataclass(frozen=True, kw_only=True)
class _Tenant:
    """A model that takes only a part of a device."""

    name: str
    demand: Demand
    size_bytes: int  # With a healthy cache, or as its config says.

    @property
    def can_grow(self) -> bool:
        """Whether it is a chat model with an automatic share, which can use any room for cache."""
        return self.demand.share is None and self.demand.profile.kind is ModelKind.GENERATE


def plan(demands: Mapping[str, Demand], pool: DevicePool) -> dict[str, PlannedShare]:
    """Return the share of each model that has `gpu: auto`, and which models are awake together.

    The result also has the models with a share of their own, so that it says where they belong.
    """
    whole = {name: share for name, each in demands.items() if (share := _whole_devices(each, pool))}
    tenants = [
        _Tenant(name=name, demand=demand, size_bytes=_size_of(demand, pool))
        for name, demand in demands.items()
        if name not in whole
    ]
    taken = sum(share.devices * max(demands[name].min_replicas, 1) for name, share in whole.items())
    pinned = sum(share.devices * demands[name].min_replicas for name, share in whole.items())
    # Failing all else, the models that take whole devices take turns with all the others together.
    for count in dict.fromkeys((pool.count - taken, pool.count - pinned)):
        if (devices := _pack(tenants, count, pool)) is not None:
            planned = _awake_together(devices, pool)
            break
    else:
        planned = _taking_turns(tenants, pool)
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
    usable = pool.memory.usable_bytes
    if demand.share:
        share_bytes = pool.capacity.share_bytes(demand.share)
        return ceil(Fraction(share_bytes * usable, pool.capacity.usable_bytes))
    wanted = max(needs.healthy_bytes(demand.profile, pool.memory), _least_bytes(pool))
    step = _step_bytes(pool)
    return min(ceil(wanted / step) * step, usable)


def _pack(tenants: list[_Tenant], count: int, pool: DevicePool) -> list[list[_Tenant]] | None:
    """Spread the models' replicas over `count` devices, or return None if they do not all fit."""
    devices: list[list[_Tenant]] = [[] for _ in range(count)]
    free = [pool.memory.usable_bytes] * len(devices)
    for tenant in sorted(tenants, key=lambda tenant: (-tenant.size_bytes, tenant.name)):
        for _ in range(max(tenant.demand.min_replicas, 1)):
            emptiest = max(range(len(devices)), key=free.__getitem__, default=None)
            if emptiest is None or free[emptiest] < tenant.size_bytes:
                return None
            devices[emptiest].append(tenant)
            free[emptiest] -= tenant.size_bytes
    return devices


def _awake_together(devices: list[list[_Tenant]], pool: DevicePool) -> dict[str, PlannedShare]:
    """Give each device's spare room to its chat models, or to the one model that is alone there."""
    sizes: dict[str, int] = {}
    places: dict[str, int | None] = {}
    tenants: dict[str, _Tenant] = {}
    for place, neighbours in enumerate(devices):
        spare = pool.memory.usable_bytes - sum(tenant.size_bytes for tenant in neighbours)
        growing = [tenant for tenant in neighbours if tenant.can_grow or len(neighbours) == 1]
        for tenant in neighbours:
            size = tenant.size_bytes + (spare // len(growing) if tenant in growing else 0)
            # A model has one share, so its replicas all get what the most crowded one has.
            sizes[tenant.name] = min(size, sizes.get(tenant.name, size))
            places[tenant.name] = None if tenant.name in places else place
            tenants[tenant.name] = tenant
    return {
        name: PlannedShare(_share(tenant, sizes[name], pool), places[name])
        for name, tenant in tenants.items()
    }


def _taking_turns(tenants: list[_Tenant], pool: DevicePool) -> dict[str, PlannedShare]:
    """Give each chat model a device, less the room for as many of the others as fit beside it."""
    usable = pool.memory.usable_bytes
    others = [tenant for tenant in tenants if not tenant.can_grow]
    others.sort(key=lambda tenant: (not tenant.demand.min_replicas, tenant.size_bytes))
    planned = {other.name: PlannedShare(_share(other, other.size_bytes, pool)) for other in others}
    for chat in (tenant for tenant in tenants if tenant.can_grow):
        workable = needs.bytes_for(chat.demand.profile, pool.memory, needs.WORKABLE_TOKENS)
        least = min(chat.size_bytes, max(workable, int(usable * (1 - _MOST_GIVEN_UP))))
        size = usable
        for other in others:
            if size - other.size_bytes >= (workable if other.demand.min_replicas else least):
                size -= other.size_bytes
        planned[chat.name] = PlannedShare(_share(chat, size, pool))
    return planned


def _share(tenant: _Tenant, size_bytes: int, pool: DevicePool) -> Share:
    if tenant.demand.share:
        return tenant.demand.share
    if size_bytes >= pool.memory.usable_bytes:
        return Share()
    steps = size_bytes // _step_bytes(pool)
    if pool.memory.on_gpu:
        return Share(size_bytes=steps * _step_bytes(pool))
    return Share(fraction=Fraction(steps, _CPU_SLOT_PARTS))


def _step_bytes(pool: DevicePool) -> int:
    """Return the unit in which automatic shares of these devices are counted."""
    return 2**20 if pool.memory.on_gpu else ceil(pool.memory.usable_bytes / _CPU_SLOT_PARTS)


def _least_bytes(pool: DevicePool) -> int:
    return Share().least_bytes if pool.memory.on_gpu else 1
