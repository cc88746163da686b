"""`fma wait`: waits until a RayService runs what its spec says.

The RayService's condition Ready is true whenever any gateway answers: with no worker, during an
upgrade, and after a refused change. The chart runs this as a hook, so that Helm can tell these
apart, and roll back.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from fma_ray.cluster.names import APPLICATION
from fma_ray.errors import FmaError
from k8s_bridge.hook_client import connected
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.objects import Object, at, list_at

# KubeRay reads Serve's status before it submits a new config, and again 2 s later. So the first
# status of a new generation is still that of the config before, and an outcome has to last.
SETTLE_S = 10.0
_POLL_S = 1.0


class Outcome(Enum):
    WAITING = auto()
    SERVING = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Progress:
    """How far a RayService has come, and a sentence that says so."""

    outcome: Outcome
    message: str


def progress_of(service: Object, active_cluster: Object | None) -> Progress:
    """Judge a RayService, given the RayCluster that has its traffic, if any does."""
    status = service.get("status", {})
    if status.get("observedGeneration") != service["metadata"]["generation"]:
        # KubeRay observes only a valid spec, but keeps an earlier refusal until a gateway answers.
        for condition in status.get("conditions", []):
            if condition.get("reason") == "ValidationFailed":
                return Progress(Outcome.FAILED, f"KubeRay refused it: {condition['message']}")
        return Progress(Outcome.WAITING, "KubeRay's operator has not read the change.")
    pending = at(status, "pendingServiceStatus", "rayClusterName")
    newest = "pendingServiceStatus" if pending else "activeServiceStatus"
    application = at(status, newest, "applicationStatuses", APPLICATION) or {}
    if application.get("status") == "DEPLOY_FAILED":
        return Progress(Outcome.FAILED, f"The change was refused: {_why_failed(application)}")
    if pending or not active_cluster:
        return Progress(Outcome.WAITING, "The new Ray cluster does not have the traffic yet.")
    if application.get("status") != "RUNNING":
        return Progress(Outcome.WAITING, "The models are being rolled out.")
    groups = list_at(active_cluster, "spec", "workerGroupSpecs")
    wanted = sum(group.get("minReplicas", 0) for group in groups)
    ready = at(active_cluster, "status", "readyWorkerReplicas") or 0
    outcome = Outcome.SERVING if ready >= wanted else Outcome.WAITING
    return Progress(outcome, f"{min(ready, wanted)} of {wanted} workers are Ready.")


async def wait(
    name: str,
    namespace: str,
    kubeconfig: Path | None,
    timeout_s: float,
    report_progress: Callable[[str], None],
) -> None:
    """Return once the RayService is serving. Raise if it has failed, or after `timeout_s`."""
    async with connected(namespace, kubeconfig, f"read the RayService {name}") as api:
        progress = await _watch(api, name, timeout_s, report_progress)
    if progress.outcome is Outcome.WAITING:
        message = f"The RayService {name} is not serving after {timeout_s:g} s. {progress.message}"
        raise FmaError("unavailable", message)
    if progress.outcome is Outcome.FAILED:
        raise FmaError("unavailable", f"The RayService {name} has failed. {progress.message}")


async def _watch(
    api: ApiClient, name: str, timeout_s: float, report_progress: Callable[[str], None]
) -> Progress:
    """Return the first outcome that lasts, or the first wait after the timeout."""
    started_s = since_s = time.monotonic()
    last: Progress | None = None
    while True:
        progress = await _read_progress(api, name)
        now_s = time.monotonic()
        if progress != last:
            report_progress(progress.message)
        if not last or progress.outcome is not last.outcome:
            since_s = now_s
        last = progress
        if progress.outcome is Outcome.WAITING:
            if now_s - started_s >= timeout_s:
                return progress
        elif now_s - since_s >= SETTLE_S:
            return progress
        await asyncio.sleep(_POLL_S)


async def _read_progress(api: ApiClient, name: str) -> Progress:
    try:
        service = await api.call("GET", kinds.RAY_SERVICE, name)
        return progress_of(service, await _active_cluster(api, service))
    except ApiError as error:
        if error.is_rejection or error.status in (401, 404):
            raise
        return Progress(Outcome.WAITING, f"The last read failed: {error}.")


async def _active_cluster(api: ApiClient, service: Object) -> Object | None:
    """Read that RayCluster, since the RayService's copy of its status lags behind the workers."""
    name = at(service, "status", "activeServiceStatus", "rayClusterName")
    try:
        return await api.call("GET", kinds.RAY_CLUSTER, name) if name else None
    except ApiError as error:
        if error.status == 404:  # The status names a deleted cluster until the next one serves.
            return None
        raise


def _why_failed(application: Object) -> str:
    """Return the messages of the application's deployments, which say more than its own."""
    deployments = application.get("serveDeploymentStatuses", {}).values()
    messages = [deployment["message"] for deployment in deployments if deployment.get("message")]
    return "\n".join(messages) or str(application.get("message", "Serve gave no reason."))
