"""The config, in the scheduler's terms."""

from dataclasses import replace

from fma_ray.config.declared import DeclaredModel
from fma_ray.config.schema import Budgets, Config, ModelConfig
from fma_ray.protocol.shares import Device, DeviceCapacity
from fma_ray.scheduling import ModelPolicy, SleeperLimits


def limits(budgets: Budgets) -> SleeperLimits:
    return SleeperLimits(
        sleepers_per_device=budgets.sleepers_per_gpu, spare_copies=budgets.spare_copies
    )


def policies(config: Config) -> dict[str, ModelPolicy]:
    return {name: policy(model, config.budgets) for name, model in config.models.items()}


def policy(model: ModelConfig, budgets: Budgets) -> ModelPolicy:
    return ModelPolicy(
        revision=model.revision,
        share=model.share,
        min_replicas=model.replicas.min,
        max_replicas=model.replicas.max,
        requests_per_replica=model.replicas.requests_each,
        preload=model.preload,
        idle_sleep_s=model.idle_sleep,
        max_wait_s=model.max_wait,
        max_queue=model.max_queue,
        drain_timeout_s=model.drain_timeout,
        priority=model.priority,
        sleeps_on_disk=model.sleep_level == 2,
        strict_lru=budgets.eviction == "lru",
    )


def declared_policy(model: DeclaredModel, budgets: Budgets) -> ModelPolicy:
    return replace(
        policy(model, budgets),
        strict_lru=True,
        launcher_config=model.launcher_config,
        launcher_config_limit=model.launcher_config_limit,
    )


def capacity_of(device: Device, budgets: Budgets) -> DeviceCapacity:
    reserve = budgets.reserve(device.memory_bytes)
    return DeviceCapacity(device.memory_bytes, device.portion, reserve, device.name)
