"""`fma resize`: gives a running RayCluster the group sizes that its RayService has.

KubeRay reads those sizes only when it creates a cluster, and a new cluster would start every engine
again. The chart runs this in a hook after an upgrade or a rollback.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fma_ray.errors import FmaError
from k8s_bridge import names
from k8s_bridge.hook_client import connected
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import JSON_PATCH, ApiClient
from k8s_bridge.kube.objects import Object, list_at
from k8s_bridge.rules import group_sizes

OPERATOR_TIMEOUT_S = 120.0
_POLL_S = 0.5


async def resize(
    name: str, namespace: str, kubeconfig: Path | None, report_progress: Callable[[str], None]
) -> None:
    """Patch the RayService's RayCluster. KubeRay then creates and deletes the Pods."""
    task = f"resize the RayService {name} in the namespace {namespace}"
    async with connected(namespace, kubeconfig, task) as api:
        await _resize(api, name, report_progress)


async def _resize(api: ApiClient, name: str, report_progress: Callable[[str], None]) -> None:
    service, cluster = await _wait_for_cluster(api, name)
    cluster_name = objects.name(cluster)
    pods, _ = await api.list(kinds.POD, {"labelSelector": f"{names.RAY_CLUSTER}={cluster_name}"})
    changes = group_sizes.resizes(service, cluster, pods)
    if changes:
        patch = [operation for change in changes for operation in change.operations]
        await api.call("PATCH", kinds.RAY_CLUSTER, cluster_name, patch, content_type=JSON_PATCH)
    for change in changes:
        report_progress(_describe(change))
    report_progress(f"The RayCluster {cluster_name} has the sizes of its RayService.")


async def _wait_for_cluster(api: ApiClient, name: str) -> tuple[Object, Object]:
    """Return the RayService and the RayCluster that will stay, once KubeRay has chosen that."""
    with suppress(TimeoutError):
        async with asyncio.timeout(OPERATOR_TIMEOUT_S):
            while True:
                service = await api.call("GET", kinds.RAY_SERVICE, name)
                cluster_name = group_sizes.cluster_to_resize(service)
                clusters, _ = await api.list(kinds.RAY_CLUSTER)
                for cluster in clusters:
                    if objects.name(cluster) == cluster_name:
                        return service, cluster
                await asyncio.sleep(_POLL_S)
    raise FmaError(
        "unavailable",
        f"KubeRay's operator has not acted on the RayService {name} within"
        f" {OPERATOR_TIMEOUT_S:.0f} s, so no group was resized. Check that the operator and the"
        " head Pod are running, and try again.",
    )


def _describe(change: group_sizes.Resize) -> str:
    least, most = change.fields["minReplicas"], change.fields["maxReplicas"]
    size = most if least == most else f"between {least} and {most}"
    text = f"Set the size of the group {change.group} to {size}."
    if surplus := list_at(change.fields, "scaleStrategy", "workersToDelete"):
        text += f" These workers are drained and deleted: {', '.join(surplus)}."
    return text
