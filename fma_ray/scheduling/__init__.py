"""The scheduler: it decides which engines are awake, asleep or stopped, and on which devices.

It does no I/O and has no clock. Its caller passes each event to `Scheduler.handle` with the time,
carries out the actions that come back, and reports their outcomes as further events. So the
controller, `fma check` and `fma simulate` all run this same code.

An event goes through three stages:

1. `handlers/` records it in the `ClusterState`. Each change marks the models and the portions (a
   launcher's part of a device) that it affects as dirty, so that they are planned again.
2. `planner/model_review.py` looks at each dirty model. If the model needs an engine, it chooses the
   devices, and queues a `PendingActivation` on them: a start or a wake that waits for room.
3. `planner/device_planner.py` goes through the queue of each dirty portion. It preempts awake
   engines and evicts sleepers to make room, and then wakes or starts the engine that is next.
   If that engine is another model's of the same group, `planner/swapper.py` swaps it.

The planner takes its rules from `policy/`, whose functions change nothing. An engine is preempted
in `_preempt` in `planner/device_planner.py`, and `policy/preemption.py` says which one and when.
Only `state/` writes the state.

Those four subpackages are private. Other code sends `events`, receives `actions`, and reads
through `Scheduler.queries`, which returns the frozen views that are exported here.
"""

from fma_ray.scheduling import actions, events
from fma_ray.scheduling.queries import SchedulerQueries
from fma_ray.scheduling.scheduler import Scheduler
from fma_ray.scheduling.settings import ModelPolicy, SleeperLimits, TrialOf
from fma_ray.scheduling.views import (
    BudgetView,
    EngineView,
    FailedEngine,
    FailureView,
    ModelView,
    NodeView,
    NodeWork,
    ReservationView,
    UnmetDemand,
    UnusedDevice,
)

__all__ = [
    "BudgetView",
    "EngineView",
    "FailedEngine",
    "FailureView",
    "ModelPolicy",
    "ModelView",
    "NodeView",
    "NodeWork",
    "ReservationView",
    "Scheduler",
    "SchedulerQueries",
    "SleeperLimits",
    "TrialOf",
    "UnmetDemand",
    "UnusedDevice",
    "actions",
    "events",
]
