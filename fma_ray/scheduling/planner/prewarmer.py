"""Places preloads and standby replicas, one attempt at each tick, on devices that are quiet."""

import math
from itertools import islice

from fma_ray.scheduling.policy import placement, preemption, prewarm
from fma_ray.scheduling.state import ClusterState, ModelRecord, Trigger
from fma_ray.scheduling.state.timers import GlobalTimer

RETRY_S = 2.0
# A round gives up after this many preloads and this many standbys in a row have found no place,
# so that its cost does not grow with the number of models.
_ATTEMPTS = 4
# If round after round places nothing though a device is quiet, the budgets are full, and only a
# change in popularity can help. So the wait between such rounds doubles, up to this.
_MAX_RETRY_S = 600.0


class Prewarmer:
    """Works through `ClusterState.prewarm_queue` in rounds, whenever a device may have room."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._queue = state.prewarm_queue
        self._misses = 0  # The attempts in a row that have found no place.
        self._last_report_s = -math.inf
        self._retry_s = RETRY_S
        self._retry_at_s = -math.inf

    def schedule(self, delay_s: float = 0.0) -> None:
        """Have a round begin within `delay_s`, if any model is queued."""
        self._retry_s = RETRY_S
        self._retry_at_s = -math.inf
        self._set_timer(delay_s)

    def _set_timer(self, delay_s: float) -> None:
        state = self._state
        if state.initial_sync_done and self._queue:
            at_s = min(state.timers.due_s(GlobalTimer.PREWARM), state.now_s + delay_s)
            state.timers.schedule(GlobalTimer.PREWARM, at_s)

    def on_engine_report(self, *, was_prewarming: bool, has_made_room: bool) -> None:
        """Schedule a round, since a device may now be quiet. After a prewarm, it is immediate."""
        self._last_report_s = self._state.now_s
        if was_prewarming:
            self.schedule()
        elif has_made_room:
            self.schedule(RETRY_S)
        else:
            self._set_timer(max(RETRY_S, self._retry_at_s - self._state.now_s))

    def on_timer(self) -> None:
        if self._attempt():
            self._set_timer(0.0)
        elif placement.has_quiet_devices(self._state, self._state.now_s):
            has_room = self._state.topology.index.any_below_sleeper_limit
            self._retry_s = min(_MAX_RETRY_S, 2 * self._retry_s) if has_room else _MAX_RETRY_S
            self._retry_at_s = self._state.now_s + self._retry_s
        elif self._state.now_s < self._last_report_s + preemption.QUIET_S:
            self.schedule(RETRY_S)  # The device of that report may yet fall quiet.

    def rescore(self, model: ModelRecord) -> bool:
        """Update the model's place in the queue for standbys. Return whether it deserves one."""
        state = self._state
        has_room = state.topology.index.any_below_sleeper_limit
        priority = prewarm.standby_priority(model, state.limits, state.now_s, has_room=has_room)
        self._queue.set_standby_priority(model, priority)
        return priority is not None

    def _attempt(self) -> bool:
        """Try to place one model. Return whether the round goes on."""
        # Standbys follow after a few preloads, so a preload that fits nowhere blocks nothing.
        # Without room, only a standby can take a sleeper's place, and the first is the likeliest.
        has_room = self._state.topology.index.any_below_sleeper_limit
        preload_attempts = min(len(self._queue.preloads), _ATTEMPTS) if has_room else 0
        if self._misses < preload_attempts:
            settled = self._attempt_preload()
        else:
            standby_misses = self._misses - preload_attempts
            model = next(islice(self._queue.standbys, standby_misses, None), None)
            if model is None or standby_misses >= (_ATTEMPTS if has_room else 1):
                self._misses = 0
                return False
            settled = self._attempt_standby(model)
        self._misses = 0 if settled else self._misses + 1
        return True

    def _attempt_preload(self) -> bool:
        """Return whether the first model in the queue has been placed, or needs no preload."""
        model = self._queue.take_preload()
        has_engine = model.kept_in or any(not engine.terminating for engine in model.engines)
        if has_engine or self._try_place(model, Trigger.PRELOAD):
            return True
        self._queue.request_preload(model)  # It goes last: another may fit where it does not.
        return False

    def _attempt_standby(self, model: ModelRecord) -> bool:
        """Return whether the model's standby has been placed, or is no longer deserved."""
        if not self.rescore(model):
            return True
        is_prewarming = any(engine.prewarm for engine in model.engines)
        return not is_prewarming and self._try_place(model, Trigger.STANDBY)

    def _try_place(self, model: ModelRecord, trigger: Trigger) -> bool:
        if model.activation:
            return False
        activation = placement.best_place(self._state, model, trigger, self._state.now_s)
        if activation:
            self._state.activations.enqueue(activation)
        return activation is not None
