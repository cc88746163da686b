"""DRA: it follows the ResourceClaims and ResourceSlices, and keeps the nodes' books from them."""

from collections import Counter
from collections.abc import Callable, Mapping

from fma_ray.status import NodeStatus
from k8s_bridge import kinds, objects
from k8s_bridge.api import Api
from k8s_bridge.cache import Cache
from k8s_bridge.objects import Object
from k8s_bridge.rules import holdings
from k8s_bridge.rules.facts import Facts
from k8s_bridge.sharing import dra


class Devices:
    """A cluster without the DRA API has no claims and no slices, and that is no fault."""

    def __init__(
        self, api: Api, facts: Facts, pods: Mapping[str, Object], changed: Callable[[], None]
    ) -> None:
        self._facts, self._pods, self._changed = facts, pods, changed
        self.caches = {
            kinds.RESOURCE_CLAIM: Cache(
                api, kinds.RESOURCE_CLAIM, self._claim_changed, optional=True
            ),
            kinds.RESOURCE_SLICE: Cache(
                api, kinds.RESOURCE_SLICE, self._slice_changed, optional=True
            ),
        }
        facts.resource_claims = self.caches[kinds.RESOURCE_CLAIM].items

    def see_pod(self, old: Object | None, new: Object | None) -> bool:
        """Return whether the books may have changed."""
        ledger = self._facts.ledger
        if old:
            ledger.remove(objects.uid(old))
        # One that is being deleted holds its devices until it has ended.
        if (
            new
            and objects.node_of(new)
            and objects.at(new, "status", "phase") not in ("Succeeded", "Failed")
        ):
            ledger.add(objects.uid(new), objects.node_of(new), holdings.of(self._facts, new))
        return bool(self._facts.dra_gpus)

    def books(self) -> list[NodeStatus]:
        known, ledger = self._facts.dra_gpus, self._facts.ledger
        counts = Counter(gpu.node for gpu in known.values() if gpu.node)
        return [
            NodeStatus(
                name=node,
                gpus=count,
                used=ledger.used(node),
                holders={
                    known[key].uuid if key in known else key: pods
                    for key, pods in ledger.holders(node).items()
                },
            )
            for node, count in sorted(counts.items())
        ]

    def _claim_changed(self, old: Object | None, new: Object | None) -> None:
        for pod in self._pods.values():
            if "resourceClaims" in pod["spec"] or "extendedResourceClaimStatus" in pod.get(
                "status", ()
            ):
                self.see_pod(pod, pod)
        self._changed()

    def _slice_changed(self, old: Object | None, new: Object | None) -> None:
        self._facts.dra_gpus = dra.catalogue(self.caches[kinds.RESOURCE_SLICE].items.values())
        self._changed()
