"""The settings that the scheduler acts on. `capacity/policies.py` makes them from the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray.protocol.shares import DeviceCapacity, PlannedShare, Share

# An engine on a draining node stays this long after its last request, so that a client that polls
# for a background response gets the result.
LINGER_S = 3.0


@dataclass(frozen=True, kw_only=True)
class TrialOf:
    """Marks a model as the new revision of another, which a rollout is trying."""

    model: str
    # A trial of this rollout has the same files as its model, which may have been overwritten. The
    # old weights then exist only in engines.
    replaces_files: bool


@dataclass(frozen=True, kw_only=True)
class ModelPolicy:
    """How one model is scheduled. docs/configuration.md describes the keys behind most fields."""

    revision: str = ""  # Engines of another revision are replaced.
    share: Share = field(default_factory=Share)
    has_auto_share: bool = False  # Then its engines may have other shares than a new one would.
    # Its share of each kind of device, and its neighbours there. `share` holds for any other kind.
    planned: Mapping[DeviceCapacity, PlannedShare] = field(default_factory=dict)
    is_sized: bool = True  # Otherwise its starts wait a while for `planned` to be completed.
    can_sleep: bool = True  # Otherwise its engines are stopped to make room.
    min_replicas: int = 0
    max_replicas: int = 1
    requests_per_replica: int = 16
    preload: bool = False
    idle_sleep_s: float | None = None
    max_wait_s: float = 30.0
    max_queue: int = 2048
    drain_timeout_s: float | None = None  # If set, its requests are cut off, and never paused.
    priority: int = 0
    sleeps_on_disk: bool = False  # Its image goes to the disk even if host memory has room.
    # Whether it may share an engine with the other models of the group that its fetch reports.
    shares_engine: bool = False
    # Among themselves, the sleepers of such models are evicted least recently used first.
    strict_lru: bool = False
    # Its sleepers are evicted last. During a rollout, one may hold the only copy of old weights.
    evict_last: bool = False
    trial_of: TrialOf | None = None
    # Models with one launcher config may have `launcher_config_limit` engines on a device between
    # them. They prefer the launchers of the worker group that has the config's name.
    launcher_config: str = ""
    launcher_config_limit: int | None = None

    def share_on(self, capacity: DeviceCapacity) -> Share:
        """Return the share with which a new engine starts on this kind of device."""
        planned = self.planned.get(capacity) if self.planned else None
        return planned.share if planned else self.share

    def share_bytes_on(self, capacity: DeviceCapacity) -> int:
        return capacity.share_bytes(self.share_on(capacity))

    def takes_whole_devices(self, capacity: DeviceCapacity) -> bool:
        return self.share_bytes_on(capacity) >= capacity.usable_bytes

    def place_on(self, capacity: DeviceCapacity) -> int | None:
        """Return the number of its planned device of this kind, or None if it may go anywhere."""
        planned = self.planned.get(capacity) if self.planned else None
        return planned.place if planned else None


@dataclass(frozen=True, kw_only=True)
class SleeperLimits:
    """The settings for sleepers that hold for the whole cluster.

    The budgets of memory and disk space differ between nodes, and come with `LauncherJoined`.
    """

    sleepers_per_device: int = 8
    standby_replicas: bool = True  # The config's `spare_copies`.
