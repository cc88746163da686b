"""The controller's side of the bridge: declarations become events, and the state a snapshot.

An engine in a Pod of its own is a guest. Its phase in the snapshot is the bridge's order, and the
phase that the bridge declares is the outcome. So either side can restart at any moment.
"""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace

from fma_ray.controller.hosts import LauncherPool
from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import (
    DesiredState,
    Duality,
    ObservedEngine,
    ObservedGpu,
    ObservedReservation,
    ObservedState,
    ReservationRequested,
)
from fma_ray.protocol.engine import DiscoveredEngine, EngineState, StartKind
from fma_ray.protocol.routing import Route
from fma_ray.scheduling import events
from fma_ray.scheduling.books import Books
from fma_ray.scheduling.lifecycle import COMING
from fma_ray.scheduling.state import Engine, Reservation
from fma_ray.status import EventRecord, NodeStatus
from fma_ray.tasks import until


class Desk:
    def __init__(
        self, books: Books, launchers: LauncherPool, handle: Callable[[events.Event], None]
    ) -> None:
        self._books, self._launchers, self._handle = books, launchers, handle
        self.reservations: dict[str, ReservationRequested] = {}
        self.notes: list[str] = []
        self.nodes: list[NodeStatus] = []
        self.dualities: list[Duality] = []
        self._guests: dict[str, DiscoveredEngine] = {}
        self._generation = 0
        self._version = secrets.randbits(62)
        self._changed = asyncio.Event()

    def take(self, declaration: DesiredState) -> None:
        self._generation, self.notes = declaration.generation, declaration.notes
        self.nodes = declaration.nodes
        self.dualities = declaration.dualities if declaration.leading else []
        if declaration.leading:
            self._guests = {found.engine: found for found in declaration.external_engines}
            for found in declaration.external_engines:
                if (
                    found.engine not in self._books.engines
                    and found.state is not EngineState.STOPPING
                ):
                    self._handle(events.ExternalEngineDiscovered(found))
            for engine in declaration.engines_to_stop:
                self._handle(events.StopRequested(engine, "its provider Pod was deleted"))
            self._list(declaration.reservations)
        elif declaration.leading is False:
            self._withdraw()
        self.settle_guests()
        self.changed()

    def restore(self, reservations: list[ReservationRequested]) -> None:
        for reservation in reservations:
            self.reservations[reservation.reservation] = reservation
            self._handle(reservation)

    def settle_guests(self) -> None:
        while outcomes := [
            outcome
            for engine in self._books.engines.values()
            if engine.external and (outcome := self._outcome(engine))
        ]:
            for outcome in outcomes:
                self._handle(outcome)

    def changed(self) -> None:
        self._version += 1
        self._changed.set()

    async def await_change(self, version: int) -> None:
        await until(self._changed, lambda: version != self._version)

    def snapshot(self, routes: Mapping[str, Route], recent: list[EventRecord]) -> ObservedState:
        engines = {
            key: ObservedEngine(
                model=engine.model.name,
                state=engine.state,
                devices=engine.devices,
                node=self._node(engine.launcher),
                route=routes.get(key),
                reservation=engine.reservation.id if engine.reservation else None,
                external=engine.external,
                borrowed=engine.borrowed,
                fraction=engine.share.fraction or engine.slots[0].part(engine.share_bytes),
            )
            for key, engine in self._books.engines.items()
        }
        gpus = {
            device.id: ObservedGpu(member.node_info.node, device.index, member.node_info.borrowed)
            for member in self._launchers.members.values()
            for device in member.devices
        }
        reservations = {
            key: self._view(reservation) for key, reservation in self._books.reservations.items()
        }
        return ObservedState(
            version=self._version,
            generation=self._generation,
            engines=engines,
            reservations=reservations,
            gpus=gpus,
            events=recent,
        )

    def _list(self, reservations: list[ReservationRequested]) -> None:
        """A claim cannot change what it is for, so one that has is released and made again."""
        before, self.reservations = (
            self.reservations,
            {reservation.reservation: reservation for reservation in reservations},
        )
        kept = {
            key
            for key, new in self.reservations.items()
            if replace(before.get(key, new), engine=new.engine) == new
        }
        # At first the claims come before the list, so that no adopted engine seems unwanted.
        if self._books.reservations_known and before.keys() - kept:
            self._handle(events.ReservationsListed(frozenset(kept)))
            self.settle_guests()
        for key, reservation in self.reservations.items():
            if reservation != before.get(key):
                self._handle(reservation)
        if not self._books.reservations_known:
            self._handle(events.ReservationsListed(frozenset(self.reservations)))

    def _withdraw(self) -> None:
        """Borrowed GPUs go with the Lease. Guests run on, for whoever holds it next."""
        self._guests = {}
        borrowed = [e for e in self._books.engines.values() if e.borrowed]
        if self.reservations:  # First, or a claim would start its engine again.
            self._list([])
        for engine in borrowed:
            why = "another Ray cluster has the bridge's Lease"
            self._handle(
                events.EngineExited(engine.id)
                if engine.external
                else events.StopRequested(engine.id, why)
            )

    def _outcome(self, engine: Engine) -> events.Event | None:
        seen = self._guests[engine.id].state if engine.id in self._guests else None
        if seen is None and engine.state is not EngineState.STARTING:
            gone = FmaError("engine_failed", "Its provider Pod is gone.")
            return events.EngineExited(
                engine.id, None if engine.state is EngineState.STOPPING else gone
            )
        if engine.state in COMING and (
            seen is EngineState.AWAKE or engine.state is EngineState.REOPENING
        ):
            return events.EngineReady(
                engine.id, StartKind.COLD if engine.state is EngineState.STARTING else StartKind.HOT
            )
        if engine.state is EngineState.SLEEPING and seen is EngineState.ASLEEP:
            return events.EngineSlept(engine.id)
        return None

    def _view(self, reservation: Reservation) -> ObservedReservation:
        if not (place := reservation.demand or reservation.engine):
            return ObservedReservation(
                "", (), "", reservation.why_unplaced, reservation.exit_reason
            )
        devices = tuple(slot.device.id for slot in place.slots)
        failure = None if reservation.served else reservation.model.failure
        here = failure is not None and not failure.failed_on.isdisjoint(devices)
        problem = str(failure.error) if failure and here else ""
        return ObservedReservation(
            reservation.engine_id, devices, self._node(place.launcher), problem
        )

    def _node(self, launcher: str) -> str:
        member = self._launchers.members.get(launcher)
        return member.node_info.node if member else ""
