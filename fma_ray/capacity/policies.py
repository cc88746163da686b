"""Translates the config into the scheduler's settings, so that the scheduler need not know it."""

from dataclasses import replace

from fma_ray.config.declared import DeclaredModel
from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.schema import Budgets, Config
from fma_ray.protocol.shares import Device, DeviceCapacity
from fma_ray.scheduling import ModelPolicy, SleeperLimits


def limits(budgets: Budgets) -> SleeperLimits:
    """Return the scheduler's settings for the whole cluster."""
    return SleeperLimits(
        sleepers_per_device=budgets.sleepers_per_gpu, standby_replicas=budgets.spare_copies
    )


def policies(config: Config) -> dict[str, ModelPolicy]:
    """Return the policy of each model in the config, by name."""
    return {name: policy(model, config.budgets) for name, model in config.models.items()}


def policy(model: ModelConfig, budgets: Budgets) -> ModelPolicy:
    """Return the policy of one model. A model's key reaches the scheduler through this."""
    return ModelPolicy(
        revision=model.settings_digest,
        share=model.share,
        has_auto_share=model.has_auto_share,
        can_sleep=model.driver.can_sleep,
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
        shares_engine=model.share_engine,
        strict_lru=budgets.eviction == "lru",
    )


def declared_policy(model: DeclaredModel, budgets: Budgets) -> ModelPolicy:
    """Return the policy of a model that Kubernetes declares. Its sleepers always go by LRU."""
    return replace(
        policy(model, budgets),
        shares_engine=False,  # A provider Pod stands for one engine of one model.
        strict_lru=True,
        launcher_config=model.launcher_config,
        launcher_config_limit=model.launcher_config_limit,
    )


def capacity_of(device: Device, budgets: Budgets) -> DeviceCapacity:
    """Return what a launcher can use of the device, given the sleepers' reserve."""
    return DeviceCapacity(
        memory_bytes=device.memory_bytes,
        portion=device.portion,
        reserve=budgets.reserve(device.memory_bytes),
        name=device.name,
    )
