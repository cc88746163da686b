"""The Sizer plans automatic shares again whenever their inputs change, and tells the scheduler.

It never stops an engine. The scheduler decides whether one with an earlier share has to go.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.capacity.pools import LauncherDevices, pools_of
from fma_ray.controller.launchers.handle import LauncherHandle
from fma_ray.controller.launchers.pool import LauncherPool
from fma_ray.controller.registry import ModelRegistry
from fma_ray.controller.sizing import corrections, planning
from fma_ray.controller.sizing.planning import RevisionPlan
from fma_ray.controller.sizing.profiles import UNKNOWN
from fma_ray.controller.sizing.reporter import EngineSize, SizeReporter
from fma_ray.protocol.launcher import LauncherInventory
from fma_ray.protocol.profile import Measurement, ModelProfile, ShareTooSmall
from fma_ray.protocol.revision import RevisionKey
from fma_ray.protocol.shares import DeviceCapacity, DeviceKind, PlannedShare, Share
from fma_ray.scheduling import ModelPolicy, SchedulerQueries, actions, events
from fma_ray.tasks import Tasks

# How long models that could start wait for the other models' profiles, and for late launchers.
# It is longer than a launcher waits for the hub, so one slow model does not spoil the others' plan.
PATIENCE_S = 8.0
# A launcher that is lost stays in the plan this long, because it usually comes back.
LOST_LAUNCHER_S = 60.0


class Sizer:
    """The one sender of the models' policies.

    It calls `on_traits` with the models whose traits may have changed. For a kind that it has just
    learnt, it does so before the scheduler can act, so that a wrong request can still be refused.
    """

    def __init__(
        self,
        *,
        handle: Callable[[events.Event], None],
        queries: SchedulerQueries,
        launchers: LauncherPool,
        registry: ModelRegistry,
        tasks: Tasks,
        synced: asyncio.Event,
        on_traits: Callable[[Iterable[str]], None],
    ) -> None:
        self._handle = handle
        self._queries = queries
        self._launchers = launchers
        self._registry = registry
        self._profiles = registry.profiles
        self._tasks = tasks
        self._synced = synced
        self._on_traits = on_traits
        self._owned: dict[str, LauncherDevices] = {}  # By launcher.
        # A kind of device stays when its last launcher goes, because the autoscaler may bring it.
        self._pools: dict[DeviceCapacity, DevicePool] = {}
        self._plan: RevisionPlan = {}
        self._started_for: dict[str, str] = {}  # By engine, its first model.
        self._sent: Mapping[str, ModelPolicy] | None = None
        self._patience: asyncio.Task[None] | None = None  # It is set while the view is partial.
        self._has_waited = False
        self.reporter = SizeReporter(registry, self._pools.values())

    def update(self, promoted: Mapping[str, str] = {}) -> None:
        """Plan again, and give the scheduler the models' policies if those have changed."""
        self._plan = self._next_plan()
        policies = planning.policies(self._registry.current, self._plan, self._pools.keys())
        if promoted or policies != self._sent:
            changed = [name for name in policies if policies[name] != (self._sent or {}).get(name)]
            self._sent = policies
            self._handle(events.ModelsConfigured(policies, promoted))
            self._on_traits(changed)

    def on_launcher_joining(self, launcher: LauncherHandle, inventory: LauncherInventory) -> None:
        """Plan for its devices, and learn from its engines, before the scheduler hears of it."""
        budgets = self._registry.current.config.budgets
        capacities = launcher.capacities(budgets)
        for _, engine in inventory.engines:
            key = (engine.model, engine.revision)
            measurement = inventory.measurements.get(engine.engine, Measurement())
            self._record_engine(engine.engine, key, launcher, engine.share, measurement)
            if key in self._registry.current.automatic:  # It keeps this while the view is partial.
                planned = self._plan.setdefault(key, {})
                planned.setdefault(capacities[engine.devices[0]], PlannedShare(engine.share))
        self._on_traits(engine.model for _, engine in inventory.engines)
        if not launcher.node_info.borrowed:
            self._owned[launcher.id] = launcher.devices_to_plan(budgets)
            self._on_devices_changed()

    def on_launcher_lost(self, launcher: LauncherHandle) -> None:
        """Plan without its devices, unless it comes back soon."""
        devices = self._owned.get(launcher.id)

        async def forget_later() -> None:
            await asyncio.sleep(LOST_LAUNCHER_S)
            if self._owned.get(launcher.id) is devices:
                del self._owned[launcher.id]
                self._on_devices_changed()

        if devices:
            self._tasks.spawn(forget_later())

    def on_profiles(self, device: DeviceKind, found: Mapping[RevisionKey, ModelProfile]) -> None:
        """Take the profiles that a launcher has made without a download."""
        record = self._profiles.record_estimate
        if changed := [key for key, profile in found.items() if record(key, device, profile)]:
            self._on_traits(name for name, _ in changed)
            self.update()

    def on_fetched(self, launcher: LauncherHandle, key: RevisionKey, profile: ModelProfile) -> None:
        """Take the profile of the files that an engine will load."""
        if self._profiles.record_fetch(key, launcher.device_kind, profile):
            self._on_traits([key[0]])
            self.update()

    def on_started(
        self, launcher: LauncherHandle, start: actions.Start, key: RevisionKey, found: Measurement
    ) -> None:
        """Take an engine's measurement, which may correct the plan."""
        is_corrected = self._record_engine(start.engine, key, launcher, start.share, found)
        self._on_traits([key[0]])
        if is_corrected:
            self.update()

    def on_engine_ended(self, engine: str) -> None:
        """Describe its model by the other engines again, or by the plan."""
        self.reporter.engines.pop(engine, None)
        if model := self._started_for.pop(engine, None):
            self._on_traits([model])

    def on_share_too_small(
        self, launcher: LauncherHandle, start: actions.Start, key: RevisionKey, error: ShareTooSmall
    ) -> bool:
        """Plan a larger share for a model whose start has failed. Return whether there is one."""
        capacity = launcher.capacities(self._registry.current.config.budgets)[start.devices[0]]
        pool, device = self._pools[capacity], launcher.device_kind
        if not self._has_more(key, capacity, start.share):  # A replica may have failed already.
            correction = corrections.after_failure(
                self._profiles.estimates(key).get(device, UNKNOWN),
                self._profiles.corrections(key).get(device),
                pool,
                start.share,
                error.fixed_bytes,
            )
            if self._profiles.record_correction(key, device, correction):
                # Even while the view is partial, the model needs its new share at once.
                self._plan.pop(key, None)
                self._has_waited = self._patience is not None
                self.update()
        return self._has_more(key, capacity, start.share)

    def _next_plan(self) -> RevisionPlan:
        """Return the plan. It stays as it is for a while, if a profile or a launcher is on its way.

        Otherwise a chat model could start on a whole GPU, a moment before its neighbours are known.
        """
        models = self._registry.current
        attached = {launcher.device_kind for launcher in self._launchers.owned}
        answered = (attached <= self._profiles.estimates(key).keys() for key in models.automatic)
        is_partial = bool(attached) and not (self._synced.is_set() and all(answered))
        self._set_patience(is_partial)
        if self._is_waiting:
            return self._plan
        fresh = planning.plan(models, list(self._pools.values()), self._profiles.for_planning)
        if not is_partial:
            return fresh
        # What is still to come may change the plan again, so no engine is replaced for this one.
        running = {key for name, key in models.keys.items() if self._has_engine(name)}
        return fresh | {key: fresh[key] | self._plan.get(key, {}) for key in running & fresh.keys()}

    @property
    def _is_waiting(self) -> bool:
        return self._patience is not None and not self._has_waited

    def _set_patience(self, is_partial: bool) -> None:
        async def plan_anyway() -> None:
            await asyncio.sleep(PATIENCE_S)
            self._has_waited = True
            self.update()

        if is_partial:
            self._patience = self._patience or self._tasks.spawn(plan_anyway())
        elif self._patience:
            self._patience.cancel()
            self._patience, self._has_waited = None, False

    def _has_engine(self, name: str) -> bool:
        model = self._queries.model(name)
        return bool(model and model.engines)

    def _on_devices_changed(self) -> None:
        found = pools_of(self._owned.values())
        is_new_kind = any(pool.capacity not in self._pools for pool in found)
        self._pools.update({pool.capacity: pool for pool in found})
        if is_new_kind or not self._is_waiting:
            self.update()
        if is_new_kind:  # Even a model whose policy is the same may have another context there.
            self._on_traits(self._registry.current.models)

    def _record_engine(
        self,
        engine: str,
        key: RevisionKey,
        launcher: LauncherHandle,
        share: Share,
        found: Measurement,
    ) -> bool:
        """Return whether the engine's measurement corrects the estimate of its model's size."""
        device = launcher.device_kind
        self._started_for[engine] = key[0]
        self.reporter.engines[engine] = EngineSize(
            device=device, share=share, max_model_len=found.max_model_len
        )
        return self._profiles.record_measurement(key, device, share.devices, found)

    def _has_more(self, key: RevisionKey, on: DeviceCapacity, failed: Share) -> bool:
        planned = self._plan.get(key, {}).get(on, PlannedShare(failed)).share
        size, too_small = ((each.devices, on.share_bytes(each)) for each in (planned, failed))
        return size > too_small
