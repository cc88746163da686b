"""Tracks the GPUs that Kubernetes hands out by Dynamic Resource Allocation (DRA).

ResourceSlices say which GPUs each node has, and ResourceClaims say which of them a Pod was given.
From those, this module keeps the ledger of the GPUs in use, which `fma status` shows.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from fma_ray.status import NodeStatus
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import ApiClient
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import gpu_accounting
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.sharing import dra


class DraTracker:
    """Keeps the view's ResourceClaims, DRA GPUs and ledger current.

    A cluster without the DRA API simply has no claims and no slices, which is not an error.
    """

    def __init__(
        self,
        api: ApiClient,
        view: ClusterView,
        pods: Mapping[str, Object],
        *,
        on_change: Callable[[], None],
    ) -> None:
        self._view = view
        self._pods = pods
        self._on_change = on_change
        claims = Informer(api, kinds.RESOURCE_CLAIM, self._on_claim, optional=True)
        self._slices = Informer(api, kinds.RESOURCE_SLICE, self._on_slice, optional=True)
        self.informers = {kinds.RESOURCE_CLAIM: claims, kinds.RESOURCE_SLICE: self._slices}
        view.resource_claims = claims.items

    def update_pod(self, old: Object | None, new: Object | None) -> None:
        """Bring a Pod's entry in the ledger up to date."""
        if old:
            self._view.ledger.remove(objects.uid(old))
        # A terminating Pod still counts, because it holds its devices until it has finished.
        if new and objects.node_of(new) and not objects.has_finished(new):
            entry = gpu_accounting.ledger_entry(self._view, new)
            self._view.ledger.add(objects.uid(new), objects.node_of(new), entry)

    def node_statuses(self) -> list[NodeStatus]:
        """Return, for each node with DRA GPUs, how many are in use and by which Pods."""
        gpu_counts = Counter(gpu.node for gpu in self._view.dra_gpus.values() if gpu.node)
        return [self._node_status(node, count) for node, count in sorted(gpu_counts.items())]

    def _node_status(self, node: str, gpu_count: int) -> NodeStatus:
        gpus = self._view.dra_gpus
        ledger = self._view.ledger
        holders = {
            gpus[key].uuid if key in gpus else key: pods
            for key, pods in ledger.holders(node).items()
        }
        return NodeStatus(name=node, gpus=gpu_count, used=ledger.used(node), holders=holders)

    def _on_claim(self, _old: Object | None, _new: Object | None) -> None:
        for pod in self._pods.values():
            if dra.has_claims(pod):
                self.update_pod(pod, pod)
        self._on_change()

    def _on_slice(self, _old: Object | None, _new: Object | None) -> None:
        self._view.dra_gpus = dra.gpus_in_slices(self._slices.items.values())
        self._on_change()
