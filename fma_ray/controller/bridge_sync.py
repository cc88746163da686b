"""This module is the controller's side of the Kubernetes bridge.

The bridge's desired state becomes events for the scheduler, and the scheduler's state becomes the
observed state. Each message holds the whole state, so either side can restart at any moment.

An external engine runs in a provider Pod, where only the bridge can reach it. The bridge acts on
the state that the scheduler gives that engine, and reports the engine's real state as the outcome.
"""

from collections.abc import Mapping
from dataclasses import replace

from fma_ray.controller.borrowing import LeaseTimer
from fma_ray.controller.context import Context
from fma_ray.controller.observability.event_log import EventLog
from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import (
    BridgeApi,
    DesiredState,
    Duality,
    LeaseDeadlines,
    ObservedEngine,
    ObservedGpu,
    ObservedReservation,
    ObservedState,
    ReservationRequested,
)
from fma_ray.protocol.engine import EngineSlept, EngineState, StartKind
from fma_ray.protocol.routing import Route
from fma_ray.scheduling import EngineView, ReservationView, events
from fma_ray.status import NodeStatus
from fma_ray.tasks import Version

_LEASE_NOTE = (
    "The Kubernetes bridge has not renewed its Lease in time, so no engine runs on a borrowed GPU. "
    "They start again when it does."
)


class BridgeSync(BridgeApi):
    """The controller's BridgeApi. `routes` is the executor's live table, by engine."""

    def __init__(self, context: Context, routes: Mapping[str, Route], event_log: EventLog) -> None:
        # These three are from the last desired state. The last two are only shown to operators.
        self.generation = 0
        self.nodes: list[NodeStatus] = []
        self.dualities: list[Duality] = []
        self._context = context
        self._queries = context.queries
        self._handle = context.handle
        self._routes = routes
        self._event_log = event_log
        self._cordoned: frozenset[str] = frozenset()  # The launchers on cordoned nodes.
        self._bridge_notes: list[str] = []
        self.lease = LeaseTimer(context.tasks, self._on_lease_change)
        self._wanted: list[ReservationRequested] = []  # By the bridge, whatever its Lease allows.
        self._reservations: dict[str, ReservationRequested] = {}
        self._reported_states: dict[str, EngineState] = {}  # Of the external engines.
        self._version = Version.random()

    @property
    def notes(self) -> list[str]:
        """The lines for `fma status`. The bridge may be too dead to say that its Lease is lost."""
        is_missed = self.lease.expired and any(map(_borrows, self._wanted))
        return self._bridge_notes + ([_LEASE_NOTE] if is_missed else [])

    async def set_desired_state(self, desired: DesiredState) -> None:
        """Take on the bridge's models, and its reservations too if it holds the Lease."""
        await self._context.registry.follow_bridge(desired)
        self.generation = desired.generation
        self._bridge_notes = desired.notes
        self.nodes = desired.nodes
        self.dualities = desired.dualities if desired.leading else []
        if desired.leading:
            self._sync_cordons(desired.cordoned_nodes)
            self._sync_engines(desired)
            self._wanted = desired.reservations
            self._sync_reservations(self._allowed_reservations())
        elif desired.leading is False:  # None means that the bridge does not know yet.
            self._give_up_borrowed_gpus()
        self.report_external_outcomes()
        self.state_changed()
        self._context.registry.save_reservations(self._reservations.values())

    async def lease_renewed(self, deadlines: LeaseDeadlines) -> None:
        """Let the engines on borrowed GPUs run until these deadlines."""
        self.lease.renew(deadlines)

    async def observe(self, version: int, last_event: int) -> ObservedState:
        """Wait until the state differs from that of `version`, and return it.

        It comes with the events whose numbers are above `last_event`.
        """
        await self._context.synced.wait()
        await self._version.wait_changed(version)
        return ObservedState(
            version=self._version.current,
            generation=self.generation,
            engines={each.id: self._observed_engine(each) for each in self._queries.engines()},
            reservations={
                each.id: self._observed_reservation(each) for each in self._queries.reservations()
            },
            gpus=self._observed_gpus(),
            closing=self._context.launchers.closing,
            config_names=self._context.registry.current.config_names,
            events=self._event_log.after(last_event),
        )

    def restore(self, reservations: list[ReservationRequested]) -> None:
        """Make the reservations that the last controller saved, until the bridge repeats them."""
        self._wanted = reservations
        for reservation in reservations:
            self._reservations[reservation.reservation] = reservation
            self._handle(reservation)

    def state_changed(self) -> None:
        """Wake the bridge's call to `observe`."""
        self._version.increment()

    def report_external_outcomes(self) -> None:
        """Tell the scheduler of each operation on an external engine that has ended.

        One outcome may begin another operation that is already done, so this repeats.
        """
        while outcomes := self._external_outcomes():
            for outcome in outcomes:
                self._handle(outcome)

    def _external_outcomes(self) -> list[events.Event]:
        outcomes = (
            _external_outcome(engine, self._reported_states.get(engine.id))
            for engine in self._queries.external_engines()
        )
        return [outcome for outcome in outcomes if outcome]

    def _sync_cordons(self, nodes: frozenset[str]) -> None:
        launchers = self._context.launchers.attached.values()
        cordoned = frozenset(each.id for each in launchers if each.node_info.node in nodes)
        if cordoned != self._cordoned:
            self._cordoned = cordoned
            self._handle(events.LaunchersCordoned(cordoned))

    def _sync_engines(self, desired: DesiredState) -> None:
        self._reported_states = {each.engine: each.state for each in desired.external_engines}
        # If the Lease has come back to this cluster, an awake engine that had no reservation yet
        # would be put to sleep. So it is left to its reservation, whose start ends at once.
        reserved = {each.engine for each in desired.reservations}
        for found in desired.external_engines:
            is_serving = found.state is EngineState.AWAKE and found.engine in reserved
            if is_serving and self._queries.reservations_listed:
                continue
            is_new = not self._queries.has_engine(found.engine)
            if is_new and found.state is not EngineState.STOPPING:
                self._handle(events.ExternalEngineDiscovered(found))
        for engine in desired.engines_to_stop:
            self._handle(events.StopRequested(engine, "its provider Pod was deleted"))

    def _sync_reservations(self, reservations: list[ReservationRequested]) -> None:
        """Make the scheduler's reservations equal to `reservations`.

        Only a reservation's engine may change. If anything else has, it is released and made again.
        """
        before = self._reservations
        self._reservations = {each.reservation: each for each in reservations}
        kept = frozenset(
            key
            for key, new in self._reservations.items()
            if key not in before or replace(before[key], engine=new.engine) == new
        )
        if self._queries.reservations_listed and before.keys() - kept:
            self._handle(events.ReservationsListed(kept))
            self.report_external_outcomes()
        for key, reservation in self._reservations.items():
            if reservation != before.get(key):
                self._handle(reservation)
        # The first list comes after its reservations, so that no adopted engine seems unwanted.
        if not self._queries.reservations_listed:
            self._handle(events.ReservationsListed(frozenset(self._reservations)))

    def _allowed_reservations(self) -> list[ReservationRequested]:
        return [each for each in self._wanted if not (self.lease.expired and _borrows(each))]

    def _on_lease_change(self) -> None:
        """Stop the launchers' engines on borrowed GPUs, or start them again for their requesters.

        Owned GPUs are this cluster's whoever has the Lease, and external engines are no cluster's.
        """
        if self._wanted:
            self._sync_reservations(self._allowed_reservations())
        for engine in list(self._queries.engines()):
            if self.lease.expired and engine.borrowed and not engine.external:
                self._handle(events.StopRequested(engine.id, "the bridge's Lease was not renewed"))

    def _give_up_borrowed_gpus(self) -> None:
        """Leave the borrowed GPUs to whichever cluster holds the Lease.

        Launchers' engines on them stop. External engines are only forgotten, and go on running.
        """
        self._reported_states = {}
        self._wanted = []
        borrowed = [engine for engine in self._queries.engines() if engine.borrowed]
        if self._reservations:  # These go first, or they would start their engines again.
            self._sync_reservations([])
        for engine in borrowed:
            if engine.external:
                self._handle(events.EngineExited(engine.id))
            else:
                why = "another Ray cluster has the bridge's Lease"
                self._handle(events.StopRequested(engine.id, why))

    def _observed_engine(self, engine: EngineView) -> ObservedEngine:
        return ObservedEngine(
            model=engine.model,
            state=engine.state,
            devices=engine.devices,
            node=self._kubernetes_node(engine.launcher),
            route=self._routes.get(engine.id),
            reservation=engine.reservation,
            external=engine.external,
            borrowed=engine.borrowed,
            fraction=engine.fraction,
        )

    def _observed_reservation(self, reservation: ReservationView) -> ObservedReservation:
        return ObservedReservation(
            engine=reservation.engine,
            devices=reservation.devices,
            node=self._kubernetes_node(reservation.launcher),
            problem=reservation.problem,
            # The next cluster starts these engines again, so their requesters have to stay.
            exit_reason=None if self._context.launchers.closing else reservation.exit_reason,
        )

    def _observed_gpus(self) -> dict[str, ObservedGpu]:
        return {
            device.id: ObservedGpu(
                node=launcher.node_info.node,
                index=device.index,
                borrowed=launcher.node_info.borrowed,
            )
            for launcher in self._context.launchers.attached.values()
            for device in launcher.devices
        }

    def _kubernetes_node(self, launcher_id: str) -> str:
        launcher = self._context.launchers.attached.get(launcher_id)
        return launcher.node_info.node if launcher else ""


def _borrows(reservation: ReservationRequested) -> bool:
    """Return whether a reservation is for a launcher's engine on its requester's own GPUs."""
    return bool(reservation.devices) and not reservation.external


def _external_outcome(engine: EngineView, reported: EngineState | None) -> events.Event | None:
    """Return the event that ends an external engine's operation, or None if none has ended.

    `engine.state` is what the scheduler is doing with it. `reported` is the state in which the
    bridge last saw it, or None if it has no provider Pod.
    """
    match engine.state, reported:
        case EngineState.STARTING, None:
            return None  # The bridge has yet to create its Pod.
        case EngineState.STOPPING, None:
            return events.EngineExited(engine.id)
        case _, None:
            gone = FmaError("engine_failed", "Its provider Pod is gone.")
            return events.EngineExited(engine.id, gone)
        case EngineState.STARTING, EngineState.AWAKE:
            return events.EngineReady(engine.id, StartKind.COLD)
        case (EngineState.WAKING, EngineState.AWAKE) | (EngineState.REOPENING, _):
            return events.EngineReady(engine.id, StartKind.HOT)
        case EngineState.SLEEPING, EngineState.ASLEEP:
            return EngineSlept(engine.id)
        case _:
            return None
