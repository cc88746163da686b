"""What the scheduler knows, and the only code that changes it.

The records (`ModelRecord`, `EngineRecord`, `DevicePortion` and so on) form one graph, which the
other subpackages read freely and never write. Every change is a method of `ClusterState` or of one
of its tables. Such a method keeps the graph consistent, emits the actions that the change implies,
and marks the models and portions that it affects as dirty, so that the planner visits them.
"""

from fma_ray.scheduling.state.activation import (
    NO_OBSTACLE,
    PREEMPTING,
    PREWARMING,
    Obstacle,
    PendingActivation,
    Reservation,
    Trigger,
)
from fma_ray.scheduling.state.cluster_state import ClusterState
from fma_ray.scheduling.state.engine_record import TICKET_GRACE_S, EngineRecord
from fma_ray.scheduling.state.hardware import DevicePortion, DeviceRecord, NodeRecord
from fma_ray.scheduling.state.model_record import LoadTrend, ModelRecord, Waiter

__all__ = [
    "NO_OBSTACLE",
    "PREEMPTING",
    "PREWARMING",
    "TICKET_GRACE_S",
    "ClusterState",
    "DevicePortion",
    "DeviceRecord",
    "EngineRecord",
    "LoadTrend",
    "ModelRecord",
    "NodeRecord",
    "Obstacle",
    "PendingActivation",
    "Reservation",
    "Trigger",
    "Waiter",
]
