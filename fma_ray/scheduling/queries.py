"""Read-only questions about the scheduler's state: the only way to see it from outside."""

import math
from collections.abc import Iterator
from copy import copy

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.waits import Wait
from fma_ray.scheduling.actions import Budget
from fma_ray.scheduling.planner import explain
from fma_ray.scheduling.policy import placement, unmet_demand
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import (
    ClusterState,
    DevicePortion,
    DeviceRecord,
    EngineRecord,
    ModelRecord,
    NodeRecord,
    PendingActivation,
    Reservation,
    Trigger,
)
from fma_ray.scheduling.state.timers import GlobalTimer
from fma_ray.scheduling.views import (
    BudgetView,
    EngineView,
    FailureView,
    ModelView,
    NodeView,
    NodeWork,
    ReservationView,
    UnmetDemand,
    UnusedDevice,
)


class SchedulerQueries:
    """Answers questions about one scheduler's present state, and changes nothing."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    # Look-ups. Their cost does not grow with the cluster, so they may run for every event.

    @property
    def initial_sync_done(self) -> bool:
        """Whether all launchers have reported, so that an unknown engine is really gone."""
        return self._state.initial_sync_done

    @property
    def reservations_listed(self) -> bool:
        """Whether a `ReservationsListed` event has come yet."""
        return self._state.reservations_listed

    def has_engine(self, engine_id: str) -> bool:
        return self._state.engines.get(engine_id) is not None

    def launcher_of(self, engine_id: str) -> str:
        """Return the launcher of an engine, which must be known."""
        return self._state.engines[engine_id].launcher

    def model_of(self, engine_id: str) -> str | None:
        engine = self._state.engines.get(engine_id)
        return engine.model.name if engine else None

    def engine(self, engine_id: str) -> EngineView | None:
        engine = self._state.engines.get(engine_id)
        return _engine_view(engine) if engine else None

    def model(self, name: str) -> ModelView | None:
        model = self._state.models.get(name)
        return _model_view(model) if model else None

    def wait_of(self, name: str) -> Wait | None:
        """Return what the model's requests wait for, or None if none does."""
        model = self._state.models.get(name)
        return explain.wait_of(model, self._state.now_s) if model else None

    def needs_new_engine(self, name: str) -> bool:
        """Return whether the model's waiting requests will get a start, and not a wake or swap."""
        model = self._state.models.get(name)
        if model is None:
            return True
        if active := [engine for engine in model.engines if engine.active]:
            return active[0].state is EngineState.STARTING
        return not any(activation.engine for activation in model.all_activations)

    def has_weights(self, name: str) -> bool:
        """Return whether any launcher has fetched, or runs, the present revision of this model."""
        model = self._state.models[name]
        return bool(model.fetched_on or model.kept_in) or any(
            not engine.retired for engine in model.engines
        )

    def node(self, node_id: str) -> NodeView | None:
        node = self._state.topology.nodes.get(node_id)
        return _node_view(node) if node else None

    def node_work(self, node_id: str, now_s: float) -> NodeWork:
        node = self._state.topology.nodes.get(node_id)
        return _node_work(node, now_s) if node else NodeWork()

    # Listings. Each looks at all records of its kind.

    def engines(self) -> list[EngineView]:
        return [_engine_view(engine) for engine in self._state.engines]

    def external_engines(self) -> list[EngineView]:
        return [_engine_view(engine) for engine in self._state.engines if engine.external]

    def models(self) -> list[ModelView]:
        return [_model_view(model) for model in self._state.models]

    def models_in_use(self) -> list[ModelView]:
        """Return only the models that have an engine, a kept image, an activation or a failure."""
        return [
            _model_view(model)
            for model in self._state.models
            if model.engines or model.kept_in or model.activation or model.failure
        ]

    def reservations(self) -> list[ReservationView]:
        return [_reservation_view(reservation) for reservation in self._state.reservations]

    def budgets(self) -> list[BudgetView]:
        """Return the use and the limit of every device's budgets, and then of every node's."""
        topology, limits = self._state.topology, self._state.limits
        views = [view for d in topology.devices.values() for view in _device_budgets(d, limits)]
        return views + [view for node in topology.nodes.values() for view in _node_budgets(node)]

    def unused_devices(self) -> list[UnusedDevice]:
        return list(self._state.topology.unused_devices)

    def nodes_in_use(self) -> set[str]:
        """Return the nodes that have anything but sleepers: a resident engine, or a queue."""
        portions = self._state.topology.portions
        return {p.node.id for p in portions if p.resident_engines or p.activations}

    def is_preloading(self, now_s: float) -> bool:
        """Return whether a preload or a pinned engine is still on its way."""
        if self._state.timers.due_s(GlobalTimer.PREWARM) <= now_s:
            return True
        unsized = (model.policy for model in self._state.models if model.awaits_size(now_s))
        if any(policy.preload or policy.min_replicas for policy in unsized):
            return True
        return any(map(_is_preloading, self._state.topology.portions))

    def unmet_demand(self, now_s: float) -> dict[str, UnmetDemand]:
        """Return, by model, the engines that more GPUs are needed for."""
        state = self._state
        demands = {model.name: unmet_demand.of_model(state, model, now_s) for model in state.models}
        return {name: demand for name, demand in demands.items() if demand}

    def placement_notes(self) -> list[str]:
        """Return a sentence for each model that can never fit, or lacks room for replicas.min."""
        return explain.placement_notes(self._state)

    def why_no_place(self, name: str, now_s: float) -> str | None:
        """Say why a request could get no engine of this model, or return None if it could."""
        model = self._state.models[name]
        if placement.best_place(self._state, model, Trigger.REQUEST, now_s):
            return None
        return explain.no_place_error(self._state, model, now_s).message


def _engine_view(engine: EngineRecord) -> EngineView:
    return EngineView(
        id=engine.id,
        model=engine.model.name,
        launcher=engine.launcher,
        devices=engine.devices,
        fraction=engine.share.fraction or engine.portions[0].fraction_of_device(engine.share_bytes),
        state=engine.state,
        since_s=engine.since_s,
        serving=engine.serving,
        terminating=engine.terminating,
        pinned=engine.pinned,
        reservation=engine.reservation.id if engine.reservation else None,
        borrowed=engine.borrowed,
        external=engine.external,
        start=engine.start,
        start_s=engine.start_s,
        image=engine.memory.image,
        paused=engine.paused,
        paused_since_s=engine.paused_since_s if engine.paused else None,
        kept={model.name: kept.image for model, kept in engine.kept.items()},
    )


def _model_view(model: ModelRecord) -> ModelView:
    oldest = next(iter(model.waiters.values()), None)
    waiting = len(model.waiters) + len(model.device_waiters)
    active = [engine for engine in model.engines if engine.active]
    places: list[PendingActivation | EngineRecord] = [*model.all_activations, *active]
    paused = sum(engine.paused for engine in model.engines)
    return ModelView(
        name=model.name,
        policy=model.policy,
        removed=model.removed,
        engines=tuple(map(_engine_view, model.engines)),
        weight_bytes=model.weight_bytes,
        waiting=waiting,
        waiting_since_s=oldest.since_s if oldest else None,
        why_waiting=explain.why_waiting(model) if waiting or paused else None,
        paused=paused,
        queued=model.activation is not None,
        downloading=model.activation is not None and model.activation.downloading,
        launcher=places[0].launcher if places else None,
        failure=_failure_view(model),
        group=model.group.key if model.group and model.policy.shares_engine else None,
        kept_in=tuple(engine.id for engine in model.kept_in),
    )


def _failure_view(model: ModelRecord) -> FailureView | None:
    failure = model.failure
    if failure is None:
        return None
    return FailureView(error=copy(failure.error), at_s=failure.at_s, engine=failure.engine)


def _reservation_view(reservation: Reservation) -> ReservationView:
    place = reservation.activation or reservation.engine
    if place is None:
        return ReservationView(
            id=reservation.id,
            engine="",
            launcher="",
            devices=(),
            problem=reservation.why_unplaced,
            exit_reason=reservation.exit_reason,
        )
    devices = tuple(portion.device.id for portion in place.portions)
    failure = reservation.model.failure
    problem = ""
    if failure and not reservation.served and not failure.failed_on.isdisjoint(devices):
        problem = str(failure.error)
    return ReservationView(
        id=reservation.id,
        engine=reservation.engine_id,
        launcher=place.launcher,
        devices=devices,
        problem=problem,
        exit_reason=None,
    )


def _node_view(node: NodeRecord) -> NodeView:
    has_budget = math.isfinite(node.host_budget_bytes)
    return NodeView(
        host_bytes=node.host_bytes,
        host_budget_bytes=int(node.host_budget_bytes) if has_budget else None,
        disk_bytes=node.disk_bytes,
        disk_budget_bytes=node.disk_budget_bytes,
    )


def _node_work(node: NodeRecord, now_s: float) -> NodeWork:
    engines = node.engines
    awaited = {engine.model for engine in engines if engine.active}
    awaited |= {queued.model for portion in node.portions for queued in portion.activations}
    pinned = (engine.model.name for engine in engines if engine.pinned and not engine.reservation)
    return NodeWork(
        engines=tuple(engine.id for engine in engines),
        requests=sum(max(engine.load(now_s), engine.paused) for engine in engines),
        waiting=sum(len(model.waiters) for model in awaited),
        pinned_models=tuple(dict.fromkeys(pinned)),
    )


def _device_budgets(device: DeviceRecord, limits: SleeperLimits) -> Iterator[BudgetView]:
    def view(budget: Budget, used: float, limit: float) -> BudgetView:
        launcher = device.portions[0].launcher
        return BudgetView(
            budget=budget, launcher=launcher, device=device.id, used=used, limit=limit
        )

    sleepers = [engine for engine in device.engines if engine.state is EngineState.ASLEEP]
    max_sleepers = limits.sleepers_per_device
    if len(sleepers) == len(device.engines):  # A device on which all sleep may have one more.
        max_sleepers += 1
    yield view(Budget.SLEEPERS_PER_GPU, len(sleepers), max_sleepers)
    shares = sum(
        portion.fraction_of_device(engine.share_bytes)
        for portion in device.portions
        for engine in portion.resident_engines
    )
    held = sum(portion.capacity.portion for portion in device.portions)
    yield view(Budget.SHARES, float(shares), min(1, held))
    if device.reserve_bytes:
        residue_bytes = sum(engine.memory.residue_bytes for engine in sleepers)
        yield view(Budget.SLEEPER_GPU_MEMORY, residue_bytes, device.reserve_bytes)


def _node_budgets(node: NodeRecord) -> Iterator[BudgetView]:
    def view(budget: Budget, used: float, limit: float) -> BudgetView:
        launcher = node.portions[0].launcher
        return BudgetView(budget=budget, launcher=launcher, device=None, used=used, limit=limit)

    if node.portions and math.isfinite(node.host_budget_bytes):
        yield view(Budget.HOST_MEMORY, node.host_bytes, node.host_budget_bytes)
        yield view(Budget.DISK, node.disk_bytes, node.disk_budget_bytes)


def _is_preloading(portion: DevicePortion) -> bool:
    if any(queued.trigger in (Trigger.PRELOAD, Trigger.PIN) for queued in portion.activations):
        return True
    return any(
        engine.prewarm is Trigger.PRELOAD or (engine.pinned and not engine.serving)
        for engine in portion.engines
    )
