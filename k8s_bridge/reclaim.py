"""`fma reclaim`: ends KubeRay's ownership of fields in a RayService's spec.

KubeRay adds its finalizer by writing the whole object, which makes it the field manager of the
lists in the spec. Helm 4 applies on the server, so it then stops with a conflict. The chart now
sets that finalizer itself, and runs this once, before it upgrades a release that did not.
"""

from pathlib import Path

from k8s_bridge.hook_client import connected
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import JSON_PATCH
from k8s_bridge.kube.objects import Object, list_at

_OPERATOR = "kuberay-operator"


def reclaim_patch(service: Object) -> list[Object]:
    """Return the JSON Patch that takes the spec out of KubeRay's managed fields.

    KubeRay keeps its share of the finalizer. So a rollback to the earlier chart leaves that in
    place, and KubeRay has no reason to write again.
    """
    operations: list[Object] = []
    for index, entry in enumerate(list_at(service, "metadata", "managedFields")):
        if entry["manager"] == _OPERATOR and "f:spec" in entry["fieldsV1"]:
            path = f"/metadata/managedFields/{index}"
            operations.append({"op": "test", "path": f"{path}/manager", "value": _OPERATOR})
            operations.append({"op": "remove", "path": f"{path}/fieldsV1/f:spec"})
    return operations


async def reclaim(name: str, namespace: str, kubeconfig: Path | None) -> None:
    """Apply that patch to the named RayService. Its spec does not change."""
    async with connected(namespace, kubeconfig, f"reclaim the RayService {name}") as api:
        if patch := reclaim_patch(await api.call("GET", kinds.RAY_SERVICE, name)):
            await api.call("PATCH", kinds.RAY_SERVICE, name, patch, content_type=JSON_PATCH)
