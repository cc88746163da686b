"""The scheduler's entry point, which passes each event to its handler and then to the planner."""

from collections.abc import Collection
from typing import assert_never

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import DrainIncomplete, EngineSlept, EngineStats, WakeDeferred
from fma_ray.protocol.launcher import SwapRefused
from fma_ray.protocol.profile import ShareTooSmall
from fma_ray.scheduling import actions, events
from fma_ray.scheduling.handlers import (
    launchers,
    model_config,
    outcomes,
    requests,
    reservations,
)
from fma_ray.scheduling.planner.loop import PlanningLoop
from fma_ray.scheduling.planner.prewarmer import Prewarmer
from fma_ray.scheduling.queries import SchedulerQueries
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state import ClusterState
from fma_ray.scheduling.state.change_set import ChangeSet


class Scheduler:
    """Turns events into actions. The same events at the same times give the same actions.

    The ids of the engines that it starts are `id_prefix` and a number.
    """

    def __init__(self, limits: SleeperLimits, id_prefix: str = "e") -> None:
        self._changes = ChangeSet()
        self._state = ClusterState(self._changes, limits, id_prefix)
        self._prewarmer = Prewarmer(self._state)
        self._planner = PlanningLoop(self._state, self._changes, self._prewarmer)
        self.queries = SchedulerQueries(self._state)

    @property
    def next_tick_s(self) -> float:
        """When to send a `Tick`. Any event may change it, and it may be due at once or never."""
        return self._state.timers.next_due_s

    @property
    def changed_engines(self) -> Collection[str]:
        """The engines that the last event added or removed, or gave another state or model."""
        return self._changes.changed_engines

    @property
    def changed_waits(self) -> Collection[str]:
        """The models for which `queries.wait_of` may have changed with the last event."""
        return self._changes.changed_waits

    def handle(self, event: events.Event, now_s: float) -> list[actions.Action]:
        """Record the event, plan for what it has changed, and return the actions to carry out."""
        self._changes.begin_event(now_s)
        self._record(event)
        self._planner.run()
        return self._changes.actions

    def _record(self, event: events.Event) -> None:
        state = self._state
        match event:
            case (
                EngineStats()
                | events.EngineReady()
                | EngineSlept()
                | DrainIncomplete()
                | WakeDeferred()
                | SwapRefused()
                | events.ImageMoved()
                | events.ImageStoreFailed()
                | events.EngineExited()
                | ShareTooSmall()
            ):
                self._record_engine_event(event)
            case events.ModelRequested():
                requests.on_model_requested(state, event)
            case events.Tick():
                self._planner.fire_timer()
            case events.RequestCancelled():
                state.waiters.cancel(event.waiter)
            case events.AdminCommand():
                requests.on_admin_command(state, event)
            case events.StopRequested():
                requests.on_stop_requested(state, event)
            case events.FetchFinished():
                outcomes.on_fetch_finished(state, event)
            case ReservationRequested():
                reservations.on_reservation_requested(state, event)
            case events.ReservationsListed():
                reservations.on_reservations_listed(state, event)
            case events.LaunchersCordoned():
                state.reservations.set_cordoned(event.launchers)
            case events.ExternalEngineDiscovered():
                launchers.on_external_engine_discovered(state, event)
            case events.WeightsMeasured():
                model_config.on_weights_measured(state, event)
            case events.WorkersMissing():
                state.set_workers_missing(event.any_missing)
            # These five change the models or the devices, so a preload may be due or have room.
            case events.ModelsConfigured():
                model_config.on_models_configured(state, event)
                self._prewarmer.schedule()
            case events.LauncherJoined():
                launchers.on_launcher_joined(state, event)
                self._prewarmer.schedule()
            case events.LauncherLost():
                launchers.on_launcher_lost(state, event)
                self._prewarmer.schedule()
            case events.NodesDraining():
                launchers.on_nodes_draining(state, event)
                self._prewarmer.schedule()
            case events.InitialSyncDone():
                launchers.on_initial_sync_done(state)
                self._prewarmer.schedule()
            case _:
                assert_never(event)

    def _record_engine_event(self, event: events.EngineEvent) -> None:
        engine = self._state.engines.get(event.engine)
        if engine is None:  # Its exit has overtaken the outcome of its last operation.
            return
        was_prewarming = engine.prewarm is not None
        outcomes.on_engine_event(self._state, engine, event)
        is_stats = isinstance(event, EngineStats)
        if not is_stats:
            self._prewarmer.rescore(engine.model)
        if not (is_stats and engine.in_flight):  # A busy engine's stats make no room for anyone.
            # An engine that exits while others wait for its device has only made room for them.
            has_made_room = isinstance(event, events.EngineExited) and not any(
                portion.activations for portion in engine.portions
            )
            self._prewarmer.on_engine_report(
                was_prewarming=was_prewarming, has_made_room=has_made_room
            )
