"""The queues of pending activations, one on each portion."""

from collections.abc import Mapping, Sequence

from fma_ray.scheduling import actions
from fma_ray.scheduling.state.activation import Obstacle, PendingActivation, Reservation, Trigger
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import EngineRecord
from fma_ray.scheduling.state.hardware import DevicePortion
from fma_ray.scheduling.state.model_record import ModelRecord
from fma_ray.scheduling.state.planned_devices import PlannedDevices
from fma_ray.scheduling.state.portion_index import PortionIndex


class ActivationQueues:
    """Puts activations into their portions' queues, and takes them out.

    These changes result from planning a model, so they mark its portions as dirty but not the
    model. Otherwise an activation that a portion's plan drops could be queued again without end.
    """

    def __init__(self, changes: ChangeSet, index: PortionIndex, planned: PlannedDevices) -> None:
        self._changes = changes
        self._planned = planned
        self._index = index

    def enqueue(self, activation: PendingActivation) -> None:
        """Queue the activation in place of any that its owner has, and fetch its weights."""
        self.dequeue(activation.owner)
        activation.owner.activation = activation
        if self._planned and activation.engine is None:
            self._planned.match(activation.portions[0], activation.model.policy)
        for portion in activation.portions:
            portion.activations.append(activation)
            # The next model may be placed before this portion is planned, and must see the queue.
            self._index.refresh(portion, self._changes.now_s)
        self._changes.mark_portions(activation.portions)
        if activation.trigger is Trigger.PIN:
            self._changes.mark_models_queued_on(activation.portions)
        self.ensure_fetch(activation)

    def dequeue(self, owner: ModelRecord | Reservation | EngineRecord) -> None:
        """Take the owner's activation out of its queues, if it has one."""
        if activation := owner.activation:
            owner.activation = None
            for portion in activation.portions:
                portion.activations.remove(activation)
            self._changes.mark_portions(activation.portions)

    def ensure_fetch(self, activation: PendingActivation) -> None:
        """Have the activation's launcher fetch the weights, unless that is done or under way."""
        model, launcher = activation.model, activation.launcher
        if activation.downloading and launcher not in model.fetching_on:
            model.fetching_on[launcher] = True
            self._changes.emit(actions.Fetch(launcher=launcher, model=model.name))

    def record_waits(
        self,
        portions: Sequence[DevicePortion],
        obstacles: Mapping[PendingActivation, Obstacle],
        *,
        short_of_host_memory: bool,
    ) -> None:
        """Record what the plan of these portions leaves waiting, and for what."""
        for portion in portions:
            portion.short_of_host_memory = short_of_host_memory
        for activation, obstacle in obstacles.items():
            if activation.obstacle != obstacle:
                activation.obstacle = obstacle
                self._changes.note_changed_wait(activation.model)
