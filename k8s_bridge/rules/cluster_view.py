"""Everything that the rules may read: cached objects, the observed state and call results."""

from dataclasses import dataclass, field

from fma_ray.config.schema import Budgets, Kubernetes
from fma_ray.protocol.bridge import ObservedEngine, ObservedState
from k8s_bridge import roles
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules.configs import ParsedServerConfig
from k8s_bridge.rules.steps import CallResult, CallTopic, PodCall
from k8s_bridge.sharing.dra import DraGpu
from k8s_bridge.sharing.ledger import Ledger


@dataclass(kw_only=True)
class ClusterView:
    """What the bridge currently knows. The reconcilers write it, and the rules only read it."""

    settings: Kubernetes
    budgets: Budgets
    observed: ObservedState = field(default_factory=ObservedState)

    # These three are keyed by the object's name.
    nodes: dict[str, Object] = field(default_factory=dict)
    configs: dict[str, ParsedServerConfig] = field(default_factory=dict)
    resource_claims: dict[str, Object] = field(default_factory=dict)

    lease: Object | None = None  # The bridge's own, as it was last read.
    gpu_map: dict[str, str] = field(default_factory=dict)  # By node: JSON from UUID to index.
    dra_gpus: dict[str, DraGpu] = field(default_factory=dict)  # By driver/pool/device.
    ledger: Ledger = field(default_factory=Ledger)

    requesters: dict[str, Object] = field(default_factory=dict)  # By UID.
    providers: dict[str, Object] = field(default_factory=dict)  # By engine id.
    # By the requester's UID, and then by the provider's name. A requester should have only one.
    bound_providers: dict[str, dict[str, Object]] = field(default_factory=dict)

    # By Pod UID. Every Pod that exists has an entry.
    call_results: dict[str, dict[CallTopic, CallResult]] = field(default_factory=dict)
    # By requester UID: why the API server refused to create its provider.
    create_errors: dict[str, str] = field(default_factory=dict)
    # The reservations that the controller may hold, even if `observed` does not show them yet. One
    # stays here from when it is requested until the controller has seen it withdrawn.
    unreleased_reservations: set[str] = field(default_factory=set)
    # The engines that are still running although their provider Pod has been removed.
    orphaned_engines: set[str] = field(default_factory=set)

    def update_pod(self, old: Object | None, new: Object | None) -> None:
        """Bring the indexes of requesters and providers up to date with a change to a Pod."""
        if old:
            self._remove_from_indexes(old)
            if not new or objects.uid(new) != objects.uid(old):
                self.call_results.pop(objects.uid(old), None)
        if new:
            self._add_to_indexes(new)
            self.call_results.setdefault(objects.uid(new), {})

    def engine_of(self, provider: Object) -> ObservedEngine | None:
        """Return the provider's engine, or None if the controller does not have it."""
        return self.observed.engines.get(roles.engine_id(provider))

    def result_of(self, call: PodCall) -> CallResult | None:
        """Return the result of `call`, if it is the latest call that was made on its topic."""
        result = self.call_results.get(call.pod_uid, {}).get(call.topic)
        return result if result and result.call == call else None

    def succeeded(self, call: PodCall) -> bool:
        """Return whether `call` is the latest on its topic and worked, so it can be skipped."""
        result = self.result_of(call)
        return result is not None and result.error is None

    def node_is_gone(self, name: str) -> bool:
        """Return whether the Node does not exist, or is being deleted."""
        return name not in self.nodes or objects.is_terminating(self.nodes[name])

    def _add_to_indexes(self, pod: Object) -> None:
        if roles.is_provider(pod):
            self.providers[roles.engine_id(pod)] = pod
            if requester_uid := roles.requester_uid(pod):
                self.bound_providers.setdefault(requester_uid, {})[objects.name(pod)] = pod
        elif roles.is_requester(pod):
            self.requesters[objects.uid(pod)] = pod

    def _remove_from_indexes(self, pod: Object) -> None:
        self.requesters.pop(objects.uid(pod), None)
        if self.providers.get(roles.engine_id(pod)) is pod:
            del self.providers[roles.engine_id(pod)]
        bound = self.bound_providers.get(roles.requester_uid(pod), {})
        bound.pop(objects.name(pod), None)
        if not bound:
            self.bound_providers.pop(roles.requester_uid(pod), None)
