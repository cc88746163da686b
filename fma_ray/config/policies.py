"""The config, in the scheduler's terms."""

from fma_ray.config.schema import Budgets, Config, ModelConfig
from fma_ray.scheduling.policy import Limits, Policy


def limits(budgets: Budgets) -> Limits:
    return Limits(sleepers_per_device=budgets.sleepers_per_gpu, spare_copies=budgets.spare_copies)


def policies(config: Config) -> dict[str, Policy]:
    return {name: policy(model, config.budgets) for name, model in config.models.items()}


def policy(model: ModelConfig, budgets: Budgets) -> Policy:
    return Policy(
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
