"""The scheduling core: events go in, and actions come out. It has no I/O and no clock."""

from fma_ray.scheduling import actions, events
from fma_ray.scheduling.queries import SchedulerQueries
from fma_ray.scheduling.scheduler import Scheduler
from fma_ray.scheduling.settings import ModelPolicy, SleeperLimits
from fma_ray.scheduling.views import (
    BudgetView,
    EngineView,
    FailedEngine,
    FailureView,
    ModelView,
    NodeView,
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
    "ReservationView",
    "Scheduler",
    "SchedulerQueries",
    "SleeperLimits",
    "UnmetDemand",
    "UnusedDevice",
    "actions",
    "events",
]
