"""The scheduler's record of one model, with the requests that wait for it."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.revision import RevisionKey
from fma_ray.protocol.swap import EngineGroup
from fma_ray.scheduling.settings import ModelPolicy
from fma_ray.scheduling.state.activation import PendingActivation, Reservation
from fma_ray.scheduling.state.backoff import ModelFailure
from fma_ray.scheduling.state.engine_record import EngineRecord
from fma_ray.scheduling.state.history import ModelHistory


class Waiter(NamedTuple):
    """A request that waits for its model."""

    since_s: float
    ticket: bool  # Whether a request follows its admission. None follows a manual wake.
    device_deadline_s: float  # Until when it may wait for the autoscaler to bring a GPU.


class LoadTrend(Enum):
    """What a model's present load says about its number of awake replicas."""

    STEADY = auto()
    HIGH = auto()  # It calls for one more.
    LOW = auto()  # One fewer would do.


@dataclass(eq=False, kw_only=True)
class ModelRecord:
    """A model that is in the config, or that still has engines, downloads or reservations."""

    name: str
    policy: ModelPolicy
    history: ModelHistory
    removed: bool  # It is not in the config.
    engines: list[EngineRecord] = field(default_factory=list)
    kept_in: list[EngineRecord] = field(default_factory=list)  # Other models' engines.
    routes: tuple[str, ...] = ()  # The engines that were last published to the gateways.
    trend: LoadTrend = LoadTrend.STEADY
    trend_since_s: float = 0.0

    # Who wants it. Waiters are keyed by their ids, oldest first.
    waiters: dict[str, Waiter] = field(default_factory=dict)
    device_waiters: dict[str, Waiter] = field(default_factory=dict)  # They wait for a new GPU.
    device_deadline_s: float = math.inf  # None of those has an earlier deadline than this.
    awaits_worker: bool = False  # The device waiters wait for a missing worker.
    reservations: dict[str, Reservation] = field(default_factory=dict)
    activation: PendingActivation | None = None
    wants_restart: bool = False  # Its engine has ended only to get another share.
    no_place_at_s: float = -math.inf  # When its requests last found no device that could take it.

    # Its weights, by launcher. In `fetching_on`, False marks a cancelled download yet to end.
    fetching_on: dict[str, bool] = field(default_factory=dict)
    fetched_on: dict[str, None] = field(default_factory=dict)
    weight_bytes: int = 0  # The least that they take on GPUs, or 0 if that is not known.
    group: EngineGroup | None = None  # None if it cannot share an engine, or has not been fetched.

    size_due_s: float = -math.inf  # While it is not sized, its starts wait until then.

    # Its failures
    failure: ModelFailure | None = None
    early_crashes: int = 0  # How many of its engines in a row have crashed soon after starting.
    ended_engine: bool = False  # A swap that loaded it has failed, and no start has worked since.

    @property
    def all_activations(self) -> list[PendingActivation]:
        """Its own pending activation, and those of its reservations and its engines."""
        owners: list[ModelRecord | Reservation | EngineRecord]
        owners = [self, *self.reservations.values(), *self.engines]
        return [owner.activation for owner in owners if owner.activation]

    @property
    def pinned_replicas(self) -> list[EngineRecord]:
        """The engines that replicas.min keeps awake, but for those that leave a draining node."""
        return [e for e in self.engines if e.pinned and not (e.reservation or e.node.draining)]

    @property
    def revision_key(self) -> RevisionKey:
        """How launchers know its present revision."""
        trial = self.policy.trial_of
        return trial.model if trial else self.name, self.policy.revision

    @property
    def copies(self) -> int:
        """The number of engines that have its weights: its own, and those that keep an image."""
        return len(self.engines) + len(self.kept_in)

    @property
    def return_s(self) -> float:
        """How long it is expected to need to serve again, once it has been preempted."""
        operation = EngineState.WAKING if self.policy.can_sleep else EngineState.STARTING
        return self.history.cost_s[operation]

    def awaits_size(self, now_s: float) -> bool:
        """Return whether it starts only on the kinds of device for which it has a planned share."""
        return now_s < self.size_due_s

    def has_files_on(self, launcher: str) -> bool:
        """Return whether a start on `launcher` would need no long download.

        An adopted engine shows that the files are there, though a Fetch has yet to look them up.
        """
        return (
            launcher in self.fetched_on
            or any(engine.launcher == launcher and not engine.retired for engine in self.engines)
            or any(engine.launcher == launcher for engine in self.kept_in)
        )

    def may_start(self, now_s: float) -> bool:
        """Return whether the back-off after its last failure is over, if there was one."""
        return self.failure is None or now_s >= self.failure.retry_at_s
