"""Sorts a cluster's devices into pools of one kind, and plans a config's models on each pool."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fma_ray.capacity import auto_shares
from fma_ray.capacity.auto_shares import Demand, DevicePool
from fma_ray.capacity.needs import Memory
from fma_ray.config.model_schema import ModelConfig
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.shares import DeviceCapacity, PlannedShare

# By model, and then by the kind of device. Each value is a `ModelPolicy.planned`.
Plan = Mapping[str, Mapping[DeviceCapacity, PlannedShare]]
NO_PLAN: Plan = {}


@dataclass(frozen=True, kw_only=True)
class LauncherDevices:
    """The devices of one launcher."""

    capacities: Sequence[DeviceCapacity]
    host_memory_bytes: int = 0  # Its node's, which only CPU slots need.


def pools_of(launchers: Iterable[LauncherDevices]) -> list[DevicePool]:
    """Return a pool for each kind of device. All CPU slots count as the one with least memory."""
    pools: dict[DeviceCapacity, DevicePool] = {}
    for launcher in launchers:
        for capacity, count in Counter(launcher.capacities).items():
            if capacity.memory_bytes:
                memory = Memory.of_gpu(capacity)
            else:
                memory = Memory.of_cpu_slot(launcher.host_memory_bytes, count)
            pool = pools.get(capacity)
            pool = pool or DevicePool(capacity=capacity, memory=memory, count=0, most_together=0)
            pools[capacity] = replace(
                pool,
                memory=min(pool.memory, memory, key=lambda each: each.usable_bytes),
                count=pool.count + count,
                most_together=max(pool.most_together, count),
            )
    return list(pools.values())


def plan(
    models: Mapping[str, ModelConfig],
    pools: Iterable[DevicePool],
    profile_of: Callable[[str, DevicePool], ModelProfile],
) -> Plan:
    """Plan the models on each pool as if it were the only one, so that any pool can serve them."""
    planned: dict[str, dict[DeviceCapacity, PlannedShare]] = {name: {} for name in models}
    for pool in pools:
        demands = {
            name: Demand(
                profile=profile_of(name, pool),
                share=None if model.has_auto_share else model.share,
                min_replicas=model.replicas.min,
            )
            for name, model in models.items()
        }
        for name, share in auto_shares.plan(demands, pool).items():
            planned[name][pool.capacity] = share
    return planned
