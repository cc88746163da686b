"""This module plans the shares of all revisions, also during an apply. It does no I/O."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from fma_ray.capacity import pools
from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.config import ModelConfig
from fma_ray.controller.model_set import ModelSet
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.revision import RevisionKey
from fma_ray.protocol.shares import DeviceCapacity, DeviceKind, PlannedShare
from fma_ray.scheduling import ModelPolicy

# Each value is a `ModelPolicy.planned`. A trial keeps its key, and so its share, at the commit.
RevisionPlan = dict[RevisionKey, dict[DeviceCapacity, PlannedShare]]
ProfileOf = Callable[[RevisionKey, DeviceKind], ModelProfile]


def device_kind(pool: DevicePool) -> DeviceKind:
    return "gpu" if pool.memory.on_gpu else "cpu"


def plan(models: ModelSet, devices: Sequence[DevicePool], profile_of: ProfileOf) -> RevisionPlan:
    """Plan the config's models. Declared ones are left out, because their Pods choose their GPUs.

    While an apply has trials, the config that it would commit is planned too, and counts for every
    revision that it has. So a trial starts with the share that it will keep, and the other models
    make room for it. A revision that is on its way out keeps the share that it has.
    """
    served = _plan_config(models.config.models, models.keys, devices, profile_of)
    configs = {name: revision.config for name, revision in models.upcoming.items()}
    keys = {name: revision.key for name, revision in models.upcoming.items()}
    return served | _plan_config(configs, keys, devices, profile_of)


def policies(
    models: ModelSet, planned: RevisionPlan, capacities: Collection[DeviceCapacity]
) -> dict[str, ModelPolicy]:
    """Return the models' policies with the plan.

    A model with an automatic share may start only once that is planned for every kind of device.
    """
    result = dict(models.policies)
    for name, key in models.keys.items():
        policy, shares = result[name], planned.get(key, {})
        if policy.has_auto_share:
            is_sized = all(capacity in shares for capacity in capacities)
            result[name] = replace(policy, planned=dict(shares), is_sized=is_sized)
        elif places := {kind: each for kind, each in shares.items() if each.share == policy.share}:
            result[name] = replace(policy, planned=places)
    return result


def _plan_config(
    configs: Mapping[str, ModelConfig],
    keys: Mapping[str, RevisionKey],
    devices: Sequence[DevicePool],
    profile_of: ProfileOf,
) -> RevisionPlan:
    if not any(config.has_auto_share for config in configs.values()):
        return {}
    by_name = pools.plan(
        configs, devices, lambda name, pool: profile_of(keys[name], device_kind(pool))
    )
    return {keys[name]: dict(shares) for name, shares in by_name.items()}
