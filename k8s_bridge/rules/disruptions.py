"""Lets `kubectl drain` and a cluster autoscaler take a node that has the bridge's Pods on it.

`kubectl drain` refuses a Pod that has no controlling owner. A provider's owner is its Node, because
a bound provider has to outlive every Ray cluster, and is of no use once its node is gone. A scaling
Pod has no node when it is made, so its owner is the Lease.
"""

from k8s_bridge import names, roles
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.objects import Object, at, list_at
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import PatchObject

# The cluster autoscaler and Karpenter put these on a node that they drain, and do not cordon it.
_SCALE_DOWN_TAINTS = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


def is_cordoned(node: Object | None) -> bool:
    """Return whether a Node is cordoned, or an autoscaler is about to remove it."""
    taints = list_at(node, "spec", "taints")
    is_tainted = any(taint["key"] in _SCALE_DOWN_TAINTS for taint in taints)
    return is_tainted or bool(at(node, "spec", "unschedulable"))


def rejection_of(pod: Object) -> str | None:
    """Return why the kubelet refused to run a Pod, such as a full node, or None if it did not."""
    status = pod.get("status") or {}
    message = status.get("message", "")
    never_ran = message.startswith("Pod was rejected") or not status.get("containerStatuses")
    if status.get("phase") != "Failed" or not never_ran:
        return None
    return f"{status.get('reason', 'Failed')}: {message.removeprefix('Pod was rejected: ')}"


def engine_outlives(view: ClusterView, provider: Object) -> bool:
    """Return whether a provider's engine goes on although the provider is being removed.

    A drain evicts all of a node's Pods at once, but a PodDisruptionBudget may hold the Ray worker
    back. So an engine that no requester holds ends with its worker, and not with its provider.
    """
    if roles.is_direct(provider):
        return False
    if rejection_of(provider):
        return True
    is_drained = _was_evicted(provider) or is_cordoned(view.nodes.get(objects.node_of(provider)))
    return is_drained and not roles.requester_uid(provider)


def make_evictable(pod: Object, owner: Object | None) -> None:
    """Give a new Pod its owner, and the annotations that the cluster autoscaler looks for."""
    pod["metadata"]["annotations"] = objects.annotations(pod) | _missing_annotations(pod)
    if owner:
        pod["metadata"]["ownerReferences"] = [_owner_reference(owner)]


def adopt(view: ClusterView, provider: Object) -> list[PatchObject]:
    """Return the patch that does the same to a provider that an earlier release has made."""
    node = view.nodes.get(objects.node_of(provider))
    owners = list_at(provider, "metadata", "ownerReferences")
    if node is None or any(owner.get("controller") for owner in owners):
        return []
    metadata = {
        "uid": objects.uid(provider),
        "annotations": _missing_annotations(provider),
        "ownerReferences": [_owner_reference(node)],
    }
    return [PatchObject(kind=kinds.POD, name=objects.name(provider), body={"metadata": metadata})]


def _missing_annotations(pod: Object) -> dict[str, str]:
    if objects.annotations(pod).get(names.SAFE_TO_EVICT) == "false":  # A server patch may say so.
        return {}
    # The autoscaler keeps a node unless each of its Pods, but a DaemonSet's, fits on another one.
    # A provider is never moved, and a direct one selects its node by name.
    is_tied_to_node = roles.is_provider(pod)
    return {names.SAFE_TO_EVICT: "true"} | (
        {names.DAEMON_SET_POD: "true"} if is_tied_to_node else {}
    )


def _owner_reference(owner: Object) -> Object:
    return objects.reference(owner) | {"controller": True}


def _was_evicted(pod: Object) -> bool:
    return any(
        condition["type"] == "DisruptionTarget" and condition["status"] == "True"
        for condition in list_at(pod, "status", "conditions")
    )
