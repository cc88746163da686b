"""Read-only questions about the scheduler's state: the only way to see it from outside."""

import math
from collections.abc import Callable, Iterator
from copy import copy

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import reasons, shortage
from fma_ray.scheduling.actions import Budget
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.hosts import Topology
from fma_ray.scheduling.shares import why_it_never_fits
from fma_ray.scheduling.state import Demand, Device, Engine, Model, Reservation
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


class SchedulerQueries:
    """Answers questions about one scheduler's present state, and changes nothing."""

    def __init__(
        self, books: Books, topology: Topology, preloading: Callable[[float], bool]
    ) -> None:
        self._books, self._topology, self._preloading = books, topology, preloading

    @property
    def initial_sync_done(self) -> bool:
        return self._books.surveyed

    @property
    def reservations_listed(self) -> bool:
        return self._books.reservations_known

    def is_preloading(self, now_s: float) -> bool:
        return self._preloading(now_s)

    def has_engine(self, engine: str) -> bool:
        return engine in self._books.engines

    def launcher_of(self, engine: str) -> str:
        return self._books.engines[engine].launcher

    def model_of(self, engine: str) -> str | None:
        found = self._books.engines.get(engine)
        return found.model.name if found else None

    def engine(self, engine: str) -> EngineView | None:
        found = self._books.engines.get(engine)
        return _engine(found) if found else None

    def engines(self) -> list[EngineView]:
        return [_engine(engine) for engine in self._books.engines.values()]

    def external_engines(self) -> list[EngineView]:
        return [_engine(engine) for engine in self._books.engines.values() if engine.external]

    def model(self, name: str) -> ModelView | None:
        found = self._books.models.get(name)
        return _model(found) if found else None

    def models(self) -> list[ModelView]:
        return [_model(model) for model in self._books.models.values()]

    def has_weights(self, name: str) -> bool:
        model = self._books.models[name]
        return bool(model.fetched) or any(not engine.retired for engine in model.engines)

    def reservations(self) -> list[ReservationView]:
        return [_reservation(found) for found in self._books.reservations.values()]

    def node(self, node: str) -> NodeView | None:
        if not (found := self._topology.nodes.get(node)):
            return None
        known = math.isfinite(found.host_budget_bytes)
        return NodeView(
            host_bytes=found.host_bytes,
            host_budget_bytes=int(found.host_budget_bytes) if known else None,
            disk_bytes=found.disk_bytes,
            disk_budget_bytes=found.disk_budget_bytes,
        )

    def nodes_in_use(self) -> set[str]:
        nodes = self._topology.nodes.values()
        return {node.id for node in nodes if any(s.holders or s.demands for s in node.slots)}

    def unused_devices(self) -> list[UnusedDevice]:
        return [
            UnusedDevice(launcher=launcher, device=device, held_by=holder)
            for (launcher, device), holder in self._topology.refused.items()
        ]

    def budgets(self) -> list[BudgetView]:
        views = [
            BudgetView(
                budget=budget,
                launcher=device.slots[0].launcher,
                device=device.id,
                used=used,
                limit=limit,
            )
            for device in self._books.devices.values()
            for budget, used, limit in self._of_device(device)
        ]
        for node in self._topology.nodes.values():
            if node.slots and math.isfinite(node.host_budget_bytes):
                views += [
                    BudgetView(
                        budget=budget,
                        launcher=node.slots[0].launcher,
                        device=None,
                        used=used,
                        limit=limit,
                    )
                    for budget, used, limit in (
                        (Budget.HOST_MEMORY, node.host_bytes, node.host_budget_bytes),
                        (Budget.DISK, node.disk_bytes, node.disk_budget_bytes),
                    )
                ]
        return views

    def placement_notes(self) -> list[str]:
        shapes, notes = self._books.placement.shapes, []
        for model in self._books.models.values() if shapes and self._books.surveyed else ():
            if model.removed or model.reservations or any(e.borrowed for e in model.engines):
                continue
            wanted, held = model.policy.min_replicas, sum(e.pinned for e in model.engines)
            if why := why_it_never_fits(model.policy.share, model.weight_bytes, shapes):
                notes.append(f"{model.name} can never fit: {why}.")
            elif held < wanted and not (model.demand or model.failure):
                notes.append(
                    f"{model.name}: replicas.min is {wanted}, and there is room for {held}."
                )
        return notes

    def unmet_demand(self, now_s: float) -> dict[str, UnmetDemand]:
        return {
            name: UnmetDemand(
                fraction=w.part, devices=w.devices, engines=w.engines, only_late=w.only_late
            )
            for name, w in shortage.wants(self._books, now_s).items()
        }

    def _of_device(self, device: Device) -> Iterator[tuple[Budget, float, float]]:
        asleep = [engine for engine in device.engines if engine.state is EngineState.ASLEEP]
        all_asleep = len(asleep) == len(device.engines)
        yield (
            Budget.SLEEPERS_PER_GPU,
            len(asleep),
            self._books.limits.sleepers_per_device + all_asleep,
        )
        shares = sum(slot.part(e.share_bytes) for slot in device.slots for e in slot.holders)
        yield (
            Budget.SHARES,
            float(shares),
            min(1, sum(slot.capacity.portion for slot in device.slots)),
        )
        if reserve_bytes := device.reserve_bytes:
            yield (
                Budget.SLEEPER_GPU_MEMORY,
                sum(e.memory.residue_bytes for e in asleep),
                reserve_bytes,
            )


def _engine(engine: Engine) -> EngineView:
    return EngineView(
        id=engine.id,
        model=engine.model.name,
        launcher=engine.launcher,
        devices=engine.devices,
        fraction=engine.share.fraction or engine.slots[0].part(engine.share_bytes),
        state=engine.state,
        since_s=engine.since_s,
        serving=engine.serving,
        terminating=not engine.lasting,
        pinned=engine.pinned,
        reservation=engine.reservation.id if engine.reservation else None,
        borrowed=engine.borrowed,
        external=engine.external,
        start=engine.start,
        start_s=engine.start_s,
        image=engine.memory.image,
    )


def _model(model: Model) -> ModelView:
    oldest = next(iter(model.waiters.values()), None)
    waiting = len(model.waiters) + len(model.device_waiters)
    places: list[Demand | Engine] = [*model.demands, *(e for e in model.engines if e.active)]
    failure = None
    if model.failure:
        was = model.failure.casualty
        engine = (
            FailedEngine(id=was.engine, launcher=was.launcher, devices=was.devices) if was else None
        )
        failure = FailureView(
            error=copy(model.failure.error), at_s=model.failure.at_s, engine=engine
        )
    return ModelView(
        name=model.name,
        policy=model.policy,
        removed=model.removed,
        engines=tuple(map(_engine, model.engines)),
        weight_bytes=model.weight_bytes,
        waiting=waiting,
        waiting_since_s=oldest.since_s if oldest else None,
        why_waiting=reasons.why_waiting(model) if waiting else None,
        queued=model.demand is not None,
        downloading=model.demand is not None and model.demand.downloading,
        launcher=places[0].launcher if places else None,
        failure=failure,
    )


def _reservation(reservation: Reservation) -> ReservationView:
    if not (place := reservation.demand or reservation.engine):
        return ReservationView(
            id=reservation.id,
            engine="",
            launcher="",
            devices=(),
            problem=reservation.why_unplaced,
            exit_reason=reservation.exit_reason,
        )
    devices = tuple(slot.device.id for slot in place.slots)
    failure = None if reservation.served else reservation.model.failure
    here = failure is not None and not failure.failed_on.isdisjoint(devices)
    return ReservationView(
        id=reservation.id,
        engine=reservation.engine_id,
        launcher=place.launcher,
        devices=devices,
        problem=str(failure.error) if failure and here else "",
        exit_reason=None,
    )
