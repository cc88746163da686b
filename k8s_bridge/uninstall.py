"""`fma uninstall`: removes what the bridge has left in a namespace.

Only the bridge removes its finalizers. Once it has stopped, they would keep Pods terminating
forever. The chart runs this in a post-delete hook.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path

from fma_ray.errors import FmaError
from k8s_bridge import names, roles
from k8s_bridge.hook_client import connected
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import JSON, STRATEGIC_MERGE_PATCH, ApiClient, ApiError
from k8s_bridge.kube.lease import RENEW_EVERY_S
from k8s_bridge.kube.objects import Object, at
from k8s_bridge.rules import steps

_LEASE_READS = 12  # Within two renewals.
_FINALIZERS = (names.REQUESTER_FINALIZER, names.PROVIDER_FINALIZER)


async def uninstall(
    namespace: str, kubeconfig: Path | None, report_progress: Callable[[str], None]
) -> None:
    """Delete the providers, the requesters that were bound to them, and the Lease."""
    async with connected(namespace, kubeconfig, f"clean up the namespace {namespace}") as api:
        await _check_bridge_has_stopped(api)
        pods, _ = await api.list(kinds.POD)
        for pod in pods:
            if roles.is_provider(pod) or _our_finalizers(pod):
                await _delete_pod(api, pod)
                report_progress(f"Deleted the Pod {objects.name(pod)}.")
        await _call_unless_gone(api, "DELETE", kinds.LEASE, names.LEASE)


async def _check_bridge_has_stopped(api: ApiClient) -> None:
    """Raise if the Lease is still being renewed. A bridge that was killed leaves its name in it."""
    lease = await _call_unless_gone(api, "GET", kinds.LEASE, names.LEASE)
    if not at(lease, "spec", "holderIdentity"):
        return
    for _ in range(_LEASE_READS):
        await asyncio.sleep(2 * RENEW_EVERY_S / _LEASE_READS)
        if await _call_unless_gone(api, "GET", kinds.LEASE, names.LEASE) != lease:
            message = "A bridge still holds the Lease, and would undo this. Stop fma-ray first."
            raise FmaError("unavailable", message)


def _our_finalizers(pod: Object) -> list[str]:
    return [finalizer for finalizer in _FINALIZERS if finalizer in objects.finalizers(pod)]


async def _delete_pod(api: ApiClient, pod: Object) -> None:
    name = objects.name(pod)
    options = {"preconditions": {"uid": objects.uid(pod)}}
    await _call_unless_gone(api, "DELETE", kinds.POD, name, options)
    for finalizer in _our_finalizers(pod):
        [patch] = steps.remove_finalizer(pod, finalizer)
        await _call_unless_gone(
            api, "PATCH", kinds.POD, name, patch.body, content_type=STRATEGIC_MERGE_PATCH
        )


async def _call_unless_gone(
    api: ApiClient,
    method: str,
    kind: kinds.Kind,
    name: str,
    body: object = None,
    *,
    content_type: str = JSON,
) -> Object | None:
    """Make a call. Return None if the object is gone, or another has taken its name."""
    try:
        return await api.call(method, kind, name, body, content_type=content_type)
    except ApiError as error:
        if not error.is_stale:
            raise
        return None
