"""The models that are due an engine which nobody waits for: a preload, or a standby replica."""

from fma_ray.scheduling.state.model_record import ModelRecord
from fma_ray.scheduling.state.sorted_index import SortedIndex


class PrewarmQueue:
    """The candidates that `planner/prewarmer.py` tries to place, in the order of its attempts."""

    def __init__(self) -> None:
        self.preloads: dict[ModelRecord, None] = {}
        self.standbys: SortedIndex[ModelRecord] = SortedIndex()

    def __bool__(self) -> bool:
        return bool(self.preloads or self.standbys)

    def request_preload(self, model: ModelRecord) -> None:
        """Queue the model if its policy asks for a preload that replicas.min does not cover."""
        if model.policy.preload and not (model.policy.min_replicas or model.removed):
            self.preloads[model] = None

    def take_preload(self) -> ModelRecord:
        model = next(iter(self.preloads))
        del self.preloads[model]
        return model

    def set_standby_priority(self, model: ModelRecord, priority: float | None) -> None:
        """Queue the model for a standby replica, highest priority first. None takes it out."""
        if priority is None:
            self.standbys.discard(model)
        else:
            self.standbys.set(model, -priority)

    def cancel(self, model: ModelRecord) -> None:
        """Take the model out of both queues."""
        self.preloads.pop(model, None)
        self.standbys.discard(model)
