"""Connects the informers to the work queues.

Each change, in Kubernetes or in the controller's observed state, first updates the `ClusterView`.
It then enqueues every key whose decision it may affect. There are four queues:

- pairs, by requester UID: a requester, and the provider that is bound to it;
- providers, by engine id: the provider of an engine that no requester holds;
- custom resources, by kind: their statuses, and the size of borrowed worker groups;
- scaling Pods, under one key, if they are enabled.
"""

import asyncio
from collections.abc import Callable, Mapping

from fma_ray.config import Config
from fma_ray.protocol.bridge import ObservedState
from k8s_bridge import names, roles
from k8s_bridge.controller_client import ControllerClient
from k8s_bridge.dra_tracker import DraTracker
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.events import EventRecorder
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.objects import Object, at
from k8s_bridge.kube.workqueue import WorkQueue
from k8s_bridge.pod_reconciler import PodReconciler
from k8s_bridge.problem_reporter import ProblemReporter
from k8s_bridge.resource_reconciler import ResourceReconciler
from k8s_bridge.rules import disruptions, problems
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import CreatePod, Step
from k8s_bridge.scaling_reconciler import ScalingPodReconciler
from k8s_bridge.step_runner import StepRunner

# Every queue but that of pairs coalesces its changes, because no requester waits for its writes.
_COALESCE_S = 0.5

# The reason of the Kubernetes Event for each kind of controller event. Other kinds get no Event.
_EVENT_REASONS = {
    "start": "Starting",
    "wake": "Waking",
    "swap": "Swapping",
    "sleep": "Sleeping",
    "evict": "Evicted",
    "stop": "Stopping",
    "fail": "Failed",
}


class Reconciler:
    """Keeps the `ClusterView` current at all times, and acts on it between `resume` and `pause`.

    `cluster` is the name of this Ray cluster's RayCluster, if it has one. Create it inside a
    running event loop.
    """

    def __init__(
        self,
        config: Config,
        api: ApiClient,
        controller: ControllerClient,
        *,
        cluster: str | None,
        may_write: Callable[[], bool],
    ) -> None:
        assert config.kubernetes is not None
        self.active = False
        self._initial_sync_done = False
        self._controller = controller
        self._checked_server_configs: set[str] = set()
        self._config_names = frozenset(config.names())  # Until the controller says what they are.

        pods = Informer(api, kinds.POD, self._on_pod)
        nodes = Informer(api, kinds.NODE, self._on_node)
        gpu_map = Informer(
            api, kinds.CONFIG_MAP, self._on_gpu_map, field_selector=f"metadata.name={names.GPU_MAP}"
        )
        view = ClusterView(settings=config.kubernetes, budgets=config.budgets, nodes=nodes.items)
        self._view = view
        self._resources = ResourceReconciler(
            api, view, pods.items, cluster=cluster, on_change=self._on_resource
        )
        self._dra = DraTracker(api, view, pods.items, on_change=self._on_dra)
        controller.node_statuses = self._dra.node_statuses
        self._informers = {kinds.POD: pods, kinds.NODE: nodes, kinds.CONFIG_MAP: gpu_map}
        self._informers |= self._resources.informers | self._dra.informers

        self._runner = StepRunner(api, self._informers, may_write)
        self._events = EventRecorder(self._runner.write, api.namespace, view.providers.get)
        self._problems = ProblemReporter(self._events, self._informers)
        self._pods = PodReconciler(view, controller, self._runner, self._problems)
        following = self._problems.following
        self._pair_queue = WorkQueue(
            following(self._pods.decide_pair, requester_of=view.requesters.get),
            self._pods.perform_for_pair,
        )
        self._provider_queue = WorkQueue(
            following(self._pods.decide_provider), self._pods.perform, coalesce_s=_COALESCE_S
        )
        self._resource_queue = WorkQueue(
            following(self._resources.decide), self._pods.perform, coalesce_s=_COALESCE_S
        )
        self._scaling_queue = self._set_up_scaling_pods(api, pods.items)

    @property
    def informers_synced(self) -> bool:
        return all(informer.synced.is_set() for informer in self._informers.values())

    @property
    def problem(self) -> str | None:
        """Why an informer or the Event recorder is failing, if any is."""
        failing = (informer.problem for informer in self._informers.values())
        return next(filter(None, failing), self._events.problem)

    @property
    def notes(self) -> list[str]:
        """What is wrong with single objects, for `fma status`."""
        return self._problems.notes

    @property
    def active_cluster(self) -> str | None:
        """The RayCluster that has our RayService's traffic, or None if that is not known."""
        return self._resources.active_cluster

    @property
    def cluster_is_deleted(self) -> bool:
        """Whether our RayCluster has been deleted. This shows before any of its Pods drains."""
        return self._resources.cluster_is_deleted

    async def run(self) -> None:
        """Run the informers and the Event recorder until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._events.run())
            for informer in self._informers.values():
                group.create_task(informer.run())

    def finish_initial_sync(self) -> None:
        """Start declaring models to the controller.

        Call it once the informers have synced. Any earlier, the controller would take the first few
        models to arrive for all of them.
        """
        self._initial_sync_done = True
        self._on_resource(models_changed=True)

    def on_lease(self, lease: Object | None) -> None:
        """Take in the Lease as it was last read."""
        self._view.lease = lease

    def on_lease_refused(self, error: ApiError) -> None:
        """Record an Event for a refused write to the Lease."""
        lease = {"apiVersion": kinds.LEASE.api_version, "kind": "Lease", "name": names.LEASE}
        self._events.warn(lease, "WriteRefused", f"The bridge cannot renew its Lease: {error}")

    def resume(self) -> None:
        """Start acting, on becoming the leader."""
        self.active = True
        self._pods.rebuild_desired_state()
        self._report_name_conflicts()
        for engine_id in self._view.providers:
            self._report_rejection(engine_id)
        self._enqueue_all()

    async def pause(self) -> None:
        """Stop acting, and cancel the steps that are running."""
        self.active = False
        await self._pair_queue.cancel()
        await self._provider_queue.cancel()
        await self._resource_queue.cancel()
        if self._scaling_queue:
            await self._scaling_queue.cancel()
        self._problems.clear()

    async def close(self) -> None:
        await self.pause()
        await self._runner.close()

    def on_observed(self, observed: ObservedState) -> None:
        """Take in the controller's latest state."""
        previous = self._view.observed
        self._view.observed = observed
        self._view.orphaned_engines &= observed.engines.keys()
        released = self._pods.confirm_withdrawals(observed.generation)
        if observed.config_names != self._config_names:  # An apply has changed them.
            self._config_names = observed.config_names
            self._on_resource(models_changed=True)
        if not self.active:
            return
        for event in observed.events:
            if reason := _EVENT_REASONS.get(event.kind):
                self._events.record(event.engine, reason, event.reason, warning=reason == "Failed")
        if observed.gpus != previous.gpus:
            self._enqueue_all()
            if self._controller.cordoned_nodes:  # A new launcher may be on one of them.
                self._controller.send()
        for uid in released + _changed_keys(previous.reservations, observed.reservations):
            self._pair_queue.enqueue(uid)
        for engine_id in _changed_keys(previous.engines, observed.engines):
            self._enqueue_engine(engine_id)

    def _set_up_scaling_pods(
        self, api: ApiClient, pods: Mapping[str, Object]
    ) -> WorkQueue[None, Step] | None:
        if not self._view.settings.scaling_pods:
            return None
        scaling = ScalingPodReconciler(
            api, self._view, pods, attempt=self._pods.attempt, on_change=self._enqueue_scaling
        )
        self._informers[kinds.POD_IN_ANY_NAMESPACE] = scaling.sources

        def source_still_waits(step: Step) -> bool:
            labels = objects.labels(step.pod) if isinstance(step, CreatePod) else {}
            return labels.get(names.SCALING_FOR) in scaling.sources.items

        decide = self._problems.following(scaling.decide, is_postponed=source_still_waits)
        return WorkQueue(decide, scaling.perform, coalesce_s=_COALESCE_S)

    def _on_pod(self, old: Object | None, new: Object | None) -> None:
        view = self._view
        view.update_pod(old, new)
        self._dra.update_pod(old, new)
        if view.dra_gpus:  # The desired state includes the ledger, which may have changed.
            self._controller.send()
        if not self.active:
            return
        for pod in filter(None, (old, new)):
            self._enqueue_pod(pod)
        engine_id = roles.engine_id(new or old or {})
        if not engine_id:
            return
        self._report_rejection(engine_id)
        was_bound = old and roles.requester_uid(old)
        if new and roles.requester_uid(new) and not was_bound:
            message = f"bound to the requester {roles.requester_name(new)}"
            self._events.record(engine_id, "Bound", message)
        is_orphaned = engine_id not in view.providers and engine_id in view.observed.engines
        if old and is_orphaned and not disruptions.engine_outlives(view, old):
            # The provider may have been removed too quickly for any rule to see it terminating.
            view.orphaned_engines.add(engine_id)

    def _on_node(self, old: Object | None, new: Object | None) -> None:
        if new:  # The rest of a Node's status is large, and no rule reads it.
            new["status"] = {"allocatable": at(new, "status", "allocatable")}
        name = objects.name(new or old or {})
        if disruptions.is_cordoned(old) != disruptions.is_cordoned(new):
            self._controller.cordoned_nodes ^= {name}
            self._controller.send()
            self._enqueue_unbound_requesters()  # One that asks for no GPU may be on any node.
        if self.active and _fields_that_rules_read(old) != _fields_that_rules_read(new):
            self._enqueue_all(node=name)

    def _on_gpu_map(self, _old: Object | None, new: Object | None) -> None:
        self._view.gpu_map = at(new, "data") or {}
        self._enqueue_unbound_requesters()

    def _on_resource(self, models_changed: bool) -> None:
        if self._initial_sync_done and models_changed:
            self._resources.parse_configs(taken_names=self._config_names)
            self._report_name_conflicts()
            self._controller.models = {
                name: config.model for name, config in self._view.configs.items() if config.model
            }
            self._controller.send()
            # A bound provider has to hear of its model's new adapters and presets.
            for uid in self._view.requesters if self.active else ():
                self._pair_queue.enqueue(uid)
        self._enqueue_resources()

    def _on_dra(self) -> None:
        self._controller.send()
        self._enqueue_unbound_requesters()

    def _report_rejection(self, engine_id: str) -> None:
        self._problems.set(
            ("provider", engine_id), problems.rejected_provider(self._view, engine_id)
        )

    def _report_name_conflicts(self) -> None:
        if not self.active:
            return
        server_configs = self._informers[kinds.SERVER_CONFIG].items
        for name in self._checked_server_configs - server_configs.keys():
            self._problems.set(("name", name), None)
        self._checked_server_configs = set(server_configs)
        for name, server_config in server_configs.items():
            conflict = problems.name_conflict(self._view, server_config, self._config_names)
            self._problems.set(("name", name), conflict)

    def _enqueue_pod(self, pod: Object) -> None:
        if engine_id := roles.engine_id(pod):
            self._enqueue_engine(engine_id)
            self._pods.report_external_engine(engine_id)
            if requester_uid := roles.requester_uid(pod):
                self._pair_queue.enqueue(requester_uid)
        elif roles.is_requester(pod):
            self._pair_queue.enqueue(objects.uid(pod))
        elif names.SCALING_FOR in objects.labels(pod):
            self._enqueue_scaling()
        elif names.RAY_CLUSTER in objects.labels(pod):
            self._resource_queue.enqueue(kinds.RAY_CLUSTER)

    def _enqueue_engine(self, engine_id: str) -> None:
        """Enqueue an engine's provider, and the requester that is bound to it or reserves it."""
        self._provider_queue.enqueue(engine_id)
        provider = self._view.providers.get(engine_id)
        if provider and roles.requester_uid(provider):
            self._pair_queue.enqueue(roles.requester_uid(provider))
        engine = self._view.observed.engines.get(engine_id)
        if engine and engine.reservation:
            self._pair_queue.enqueue(engine.reservation)

    def _enqueue_unbound_requesters(self) -> None:
        if self.active:
            for uid in self._view.requesters.keys() - self._view.bound_providers.keys():
                self._pair_queue.enqueue(uid)

    def _enqueue_resources(self) -> None:
        if self.active:
            for kind in self._resources.informers:
                self._resource_queue.enqueue(kind)

    def _enqueue_scaling(self) -> None:
        if self.active and self._scaling_queue:
            self._scaling_queue.enqueue(None)

    def _enqueue_all(self, node: str | None = None) -> None:
        """Enqueue every key. With `node`, skip the Pods and engines that are on other nodes."""
        view = self._view
        for uid, requester in view.requesters.items():
            if node in (None, objects.node_of(requester)):
                self._pair_queue.enqueue(uid)
        for engine_id, provider in view.providers.items():
            if node in (None, objects.node_of(provider)):
                self._enqueue_engine(engine_id)
        for engine_id, engine in view.observed.engines.items():
            if node in (None, engine.node):
                self._enqueue_engine(engine_id)
        self._enqueue_resources()
        self._enqueue_scaling()


def _fields_that_rules_read(node: Object | None) -> object:
    if node is None:
        return None
    return node["spec"], node["status"], objects.labels(node), objects.deletion_time_s(node)


def _changed_keys(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]
