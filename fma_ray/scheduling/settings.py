"""The part of the config that the scheduler acts on."""

from dataclasses import dataclass, field

from fma_ray.protocol.shares import Share


@dataclass(frozen=True, kw_only=True)
class ModelPolicy:
    """One model's."""

    revision: str = ""  # Engines of another revision are replaced.
    share: Share = field(default_factory=Share)
    min_replicas: int = 0
    max_replicas: int = 1
    requests_per_replica: int = 16
    preload: bool = False
    idle_sleep_s: float | None = None
    max_wait_s: float = 30.0
    max_queue: int = 2048
    drain_timeout_s: float = 120.0
    priority: int = 0
    sleeps_on_disk: bool = False  # Even where host memory has room for its image.
    # Among themselves, the sleepers of such models are evicted least recently used first.
    strict_lru: bool = False
    # During a rollout, its sleeper may hold the only copy of weights that have been overwritten.
    evict_last: bool = False
    # Models of one family may have `family_limit` engines on a device between them, and prefer
    # the hosts of a group with its name.
    launcher_config: str = ""
    launcher_config_limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class SleeperLimits:
    sleepers_per_device: int = 8
    spare_copies: bool = True
