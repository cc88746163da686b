"""Taking the bridge's marks off a namespace, so that no finalizer is left to hold a Pod."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from fma_ray.errors import FmaError
from k8s_bridge import kinds, names, objects
from k8s_bridge.api import STRATEGIC, Api, ApiError
from k8s_bridge.lease import RENEW_EVERY_S
from k8s_bridge.objects import Object, at
from k8s_bridge.rules import steps


async def uninstall(namespace: str, kubeconfig: Path | None, say: Callable[[str], None]) -> None:
    """Delete the providers, and the requesters that were bound to them."""
    try:
        api = await Api.connect(namespace, kubeconfig)
        try:
            await _check_no_bridge(api)
            for pod in (await api.list(kinds.POD))[0]:
                if await _clear(api, pod):
                    say(f"Deleted the Pod {objects.name(pod)}.")
            await _unless_gone(api, "DELETE", kinds.LEASE, names.LEASE)
        finally:
            await api.close()
    except ApiError as error:
        raise FmaError("unavailable", f"Kubernetes: {error}") from None


async def _check_no_bridge(api: Api) -> None:
    lease = await _unless_gone(api, "GET", kinds.LEASE, names.LEASE)
    if at(lease, "spec", "holderIdentity"):
        await asyncio.sleep(2 * RENEW_EVERY_S)
        if await _unless_gone(api, "GET", kinds.LEASE, names.LEASE) != lease:
            message = "A bridge still holds the Lease, and would undo this. Stop fma-ray first."
            raise FmaError("unavailable", message)


async def _clear(api: Api, pod: Object) -> bool:
    ours = [key for key in (names.REQUESTER, names.PROVIDER) if key in objects.finalizers(pod)]
    if not (ours or names.ENGINE in objects.labels(pod)):
        return False
    name = objects.name(pod)
    await _unless_gone(api, "DELETE", kinds.POD, name, {"preconditions": {"uid": objects.uid(pod)}})
    for finalizer in ours:
        [patch] = steps.amend(pod, finalizers={finalizer: False})
        await _unless_gone(api, "PATCH", kinds.POD, name, patch.body, STRATEGIC)
    return True


async def _unless_gone(
    api: Api,
    method: str,
    kind: kinds.Kind,
    name: str,
    body: object = None,
    form: str = "application/json",
) -> Object | None:
    try:
        return await api.call(method, kind, name, body, content_type=form)
    except ApiError as error:
        if error.status not in (404, 409):
            raise
        return None
