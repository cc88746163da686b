"""Collects what one event changes: the actions to return, and what has to be planned again."""

from collections.abc import Iterable

from fma_ray.scheduling.actions import Action, Budget, EventKind, RecordEvent
from fma_ray.scheduling.state.activation import PendingActivation
from fma_ray.scheduling.state.engine_record import EngineRecord
from fma_ray.scheduling.state.hardware import DevicePortion
from fma_ray.scheduling.state.model_record import ModelRecord


class ChangeSet:
    """The actions, the dirty models and the dirty portions of the event in hand.

    The state's tables write to it, and the planning loop empties it. Handlers never see it. Only
    what is dirty is planned again, so the cost of an event does not grow with the cluster.
    """

    def __init__(self) -> None:
        self.now_s = 0.0
        self.actions: list[Action] = []
        # These are dicts rather than sets, so that the order of the decisions is reproducible.
        self.dirty_models: dict[ModelRecord, None] = {}
        self.dirty_portions: dict[DevicePortion, None] = {}
        # These need no plan, but an engine on each has become busy or has fallen idle.
        self.toggled_portions: tuple[DevicePortion, ...] = ()
        # The ids of the engines that have come or gone, or have another state or model.
        self.changed_engines: dict[str, None] = {}
        # The names of the models whose requests may now wait for something else.
        self.changed_waits: dict[str, None] = {}

    def begin_event(self, now_s: float) -> None:
        self.now_s = now_s
        self.actions = []
        self.toggled_portions = ()
        self.changed_engines = {}
        self.changed_waits = {}

    def emit(self, action: Action) -> None:
        self.actions.append(action)

    def log(
        self,
        engine: EngineRecord,
        kind: EventKind,
        reason: str,
        budget: Budget | None = None,
        *,
        model: ModelRecord | None = None,
        requests: int = 0,
        paused_s: float = 0.0,
    ) -> None:
        """Emit a line for the event log, which `fma events` shows. It is about `model` if given."""
        self.emit(
            RecordEvent(
                model=(model or engine.model).name,
                engine=engine.id,
                devices=engine.devices,
                kind=kind,
                reason=reason,
                budget=budget,
                requests=requests,
                paused_s=paused_s,
            )
        )

    def note_changed_wait(self, model: ModelRecord) -> None:
        self.changed_waits[model.name] = None

    def mark(self, subject: EngineRecord | PendingActivation) -> None:
        """Mark the subject's model and portions as dirty."""
        self.dirty_models[subject.model] = None
        for portion in subject.portions:
            self.dirty_portions[portion] = None

    def mark_model(self, model: ModelRecord) -> None:
        self.dirty_models[model] = None

    def mark_models(self, models: Iterable[ModelRecord]) -> None:
        for model in models:
            self.dirty_models[model] = None

    def mark_portions(self, portions: Iterable[DevicePortion]) -> None:
        for portion in portions:
            self.dirty_portions[portion] = None

    def mark_models_queued_on(self, portions: Iterable[DevicePortion]) -> None:
        """Mark the models that wait for these portions, where a pin may have taken their room."""
        self.mark_models(queued.model for portion in portions for queued in portion.activations)
