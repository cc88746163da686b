"""The models, and the changes to their policies, weights, failures and routes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fma_ray.protocol.swap import EngineGroup
from fma_ray.scheduling import actions
from fma_ray.scheduling.settings import ModelPolicy
from fma_ray.scheduling.state import backoff
from fma_ray.scheduling.state.backoff import ModelFailure
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.history import ClusterHistory, ModelHistory
from fma_ray.scheduling.state.keyed_records import KeyedRecords
from fma_ray.scheduling.state.model_record import LoadTrend, ModelRecord

# A model that is not sized within this time starts with its config's share: a whole device.
SIZING_S = 30.0


class ModelRecordTable(KeyedRecords[ModelRecord]):
    """The models, by name."""

    def __init__(self, changes: ChangeSet) -> None:
        super().__init__()
        self._changes = changes
        self._cluster_history = ClusterHistory()
        self.any_needs_several_devices = False

    # The config

    def get_or_create(self, name: str) -> ModelRecord:
        """Return the model. One that was not known counts as removed until it gets a policy."""
        if name not in self._records:
            history = ModelHistory(self._cluster_history)
            model = ModelRecord(name=name, policy=ModelPolicy(), history=history, removed=True)
            self._records[name] = model
        return self._records[name]

    def set_policy(self, model: ModelRecord, policy: ModelPolicy) -> None:
        if policy.is_sized:
            model.size_due_s = -math.inf
        elif model.policy.is_sized or policy.revision != model.policy.revision:
            model.size_due_s = self._changes.now_s + SIZING_S
        model.policy = policy
        model.removed = False
        self._changes.mark_model(model)
        for activation in model.all_activations:  # Their order depends on priority and max_wait.
            self._changes.mark(activation)
        for engine in model.engines:  # The end of a drain depends on drain_timeout.
            self._changes.mark(engine)

    def record_shares(self, policies: Mapping[str, ModelPolicy]) -> None:
        """Note whether any model of this config needs several devices, for later placements."""
        self.any_needs_several_devices = any(
            policy.share.devices > 1 or any(p.share.devices > 1 for p in policy.planned.values())
            for policy in policies.values()
        )

    def request_restart(self, model: ModelRecord) -> None:
        """Have the model started again, even with no request for it, if it displaces nothing."""
        model.wants_restart = True
        self._changes.mark_model(model)

    def set_removed(self, model: ModelRecord) -> None:
        model.removed = True
        model.policy = replace(model.policy, min_replicas=0)
        self._changes.mark_model(model)

    def forget_if_unused(self, model: ModelRecord) -> None:
        """Drop a removed model's record, once nothing refers to it."""
        if model.removed and not (model.engines or model.fetching_on or model.reservations):
            del self._records[model.name]

    def review_in_order(self, models: Iterable[ModelRecord]) -> None:
        """Have the planner review these models in this order, after any others that are dirty."""
        for model in models:
            self._changes.dirty_models.pop(model, None)
            self._changes.mark_model(model)

    # Weights

    def cancel_fetches(self, model: ModelRecord) -> None:
        for launcher, wanted in model.fetching_on.items():
            if wanted:
                model.fetching_on[launcher] = False
                self._changes.emit(actions.CancelFetch(launcher=launcher, model=model.name))
        self._changes.mark_model(model)

    def end_fetch(self, model: ModelRecord, launcher: str) -> None:
        """Record that a download is over, whatever its outcome."""
        del model.fetching_on[launcher]
        self._changes.mark_model(model)
        for activation in model.all_activations:
            self._changes.mark(activation)

    def record_weights(
        self, model: ModelRecord, weight_bytes: int, launchers: Iterable[str] = ()
    ) -> None:
        """Record the size of the model's weights, and that these launchers have them."""
        model.weight_bytes = weight_bytes
        model.fetched_on.update(dict.fromkeys(launchers))
        self._changes.mark_model(model)

    def record_group(self, model: ModelRecord, group: EngineGroup | None) -> None:
        model.group = group
        self._changes.mark_model(model)

    def forget_weights(self, model: ModelRecord) -> None:
        model.group = None
        model.weight_bytes = 0
        model.fetched_on.clear()
        self._changes.mark_model(model)

    def require_fetch(self, model: ModelRecord, launchers: Iterable[str]) -> None:
        """Have these launchers look at the model's files again before they next start it."""
        for launcher in list(launchers):
            model.fetched_on.pop(launcher, None)
        self._changes.mark_model(model)

    # Failures

    def record_failure(self, model: ModelRecord, failure: ModelFailure | None) -> None:
        """Replace the model's last failure, or clear it with None."""
        model.failure = failure
        self._changes.mark_model(model)

    def record_failed_start(
        self, model: ModelRecord, failure: ModelFailure, devices: set[str]
    ) -> None:
        """Begin a back-off, during which the model's requests wake a sleeper or get the error."""
        self.record_failure(model, backoff.after_failed_start(failure, devices, model.failure))

    def record_crash(self, model: ModelRecord, failure: ModelFailure, started_at_s: float) -> None:
        """Record the crash of an engine that had started well. A crash loop begins a back-off."""
        is_early = backoff.is_early_crash(failure, started_at_s)
        model.early_crashes = model.early_crashes + 1 if is_early else 0
        self.record_failure(model, backoff.after_crash(failure, model.early_crashes))

    def record_load_outcome(self, model: ModelRecord, *, ended_engine: bool) -> None:
        """Record whether the latest load of the model's files has ended a shared engine."""
        model.ended_engine = ended_engine
        self._changes.mark_model(model)

    def end_backoff(self, model: ModelRecord) -> None:
        if model.failure:
            self.record_failure(model, replace(model.failure, retry_at_s=0.0))

    # The planner's conclusions. They mark nothing, because they come from planning the model.

    def record_trend(self, model: ModelRecord, trend: LoadTrend) -> None:
        if trend is not model.trend:
            model.trend = trend
            model.trend_since_s = self._changes.now_s

    def cancel_restart(self, model: ModelRecord) -> None:
        model.wants_restart = False

    def record_no_place(self, model: ModelRecord) -> None:
        """Note that no device could take the model, which counts as demand for the autoscaler."""
        model.no_place_at_s = self._changes.now_s

    def publish_routes(self, model: ModelRecord) -> None:
        """Tell the gateways which of the model's engines serve, if that has changed."""
        routes = tuple(e.id for e in model.engines if e.serving and not e.external)
        if routes != model.routes:
            model.routes = routes
            self._changes.emit(actions.PublishRoutes(model=model.name, engines=routes))
