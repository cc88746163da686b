"""The writes of KubeRay's RayService controller: RayClusters, Services and the status."""

import secrets
import time

from fma_ray.cluster.names import APPLICATION
from k8s_bridge import names
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.objects import Object, at, list_at
from testkit.doubles.kuberay_operator.client import (
    ENDPOINT_SLICE,
    SERVICE,
    Client,
    as_go_writes,
    condition,
    has_condition,
    owned_by,
    with_finalizer,
)
from testkit.doubles.kuberay_operator.ray_cluster import SERVE, head_service_spec, pods_of

_FINALIZER = "ray.io/rayservice-finalizer"
_ORIGIN = "ray.io/originated-from-cr-name"
_HASH = "ray.io/hash-without-replicas-and-workers-to-delete"
_GROUP_COUNT = "ray.io/num-worker-groups"


class RayServiceController:
    """Reconciles RayServices.

    A cluster's Serve application counts as running once its head is ready. While `serve_starts` is
    false, that is so only for the clusters whose application is running already.
    """

    def __init__(self, client: Client) -> None:
        self.serve_starts = True
        self.serve_configs: dict[str, str] = {}  # What each RayCluster was last sent, by its name.
        self._client = client
        self._delete_at_s: dict[str, float] = {}  # By RayCluster.

    async def reconcile(self, service: Object) -> None:
        any_left = await self._delete_old_clusters(service)
        if objects.is_terminating(service):
            if not any_left and _FINALIZER in objects.finalizers(service):
                await self._set_finalizer(service, False)  # rayservice_controller.go:136
            return
        if _FINALIZER not in objects.finalizers(service):
            await self._set_finalizer(service, True)  # rayservice_controller.go:146-149
            return
        active, pending = await self._reconcile_clusters(service)
        for cluster in filter(None, (active, pending)):
            await self._label_head(cluster)
        newest = pending or active
        is_current = newest is not None and _can_follow(newest, service)
        if newest and (pending or is_current) and self._deploy(service, newest):
            await self._point_services_at(service, newest)
            active, pending = newest, None
        pending_name = _name_of(pending)
        if not is_current:
            pending_name = f"{objects.name(service)}-{secrets.token_hex(3)[:5]}"
        status = self._status(service, _name_of(active), pending_name)
        # rayservice_controller.go:326
        await self._client.update_status(kinds.RAY_SERVICE, service, status)

    async def _set_finalizer(self, service: Object, present: bool) -> None:
        await self._client.update(kinds.RAY_SERVICE, with_finalizer(service, _FINALIZER, present))

    async def _delete_old_clusters(self, service: Object) -> bool:
        """Delete the clusters that are out of use after the delay. Return whether there are any."""
        in_use = _cluster_names(service)
        delay_s = service["spec"].get("rayClusterDeletionDelaySeconds", 60)
        ending = objects.is_terminating(service)
        clusters = self._client.select(kinds.RAY_CLUSTER, {_ORIGIN: objects.name(service)})
        old = [cluster for cluster in clusters if ending or objects.name(cluster) not in in_use]
        for cluster in old:
            now_s = time.monotonic()
            due_s = self._delete_at_s.setdefault(objects.name(cluster), now_s + delay_s)
            if ending or now_s >= due_s:
                # rayservice_controller.go:127, cleanUpRayClusterInstance
                await self._client.delete(kinds.RAY_CLUSTER, cluster)
        return bool(old)

    async def _reconcile_clusters(self, service: Object) -> tuple[Object | None, Object | None]:
        """Return the active and the pending cluster, after creating or extending one if need be."""
        active_name, pending_name = _cluster_names(service)
        active = self._client.get(kinds.RAY_CLUSTER, active_name)
        pending = self._client.get(kinds.RAY_CLUSTER, pending_name)
        if pending_name and not pending:
            # rayservice_controller.go:199, createRayClusterInstance
            cluster = _new_cluster(service, pending_name)
            return active, await self._client.create(kinds.RAY_CLUSTER, cluster)
        newest = pending or active
        if newest and _can_follow(newest, service):
            goal = _new_cluster(service, objects.name(newest))
            if objects.annotations(goal)[_HASH] != objects.annotations(newest)[_HASH]:
                # Groups were appended. This replaces the whole spec, and so every group's size.
                newest["spec"] = goal["spec"]
                newest["metadata"] |= goal["metadata"]
                # rayservice_controller.go:199, reconcileRayCluster
                newest |= await self._client.update(kinds.RAY_CLUSTER, newest)
        return active, pending

    def _deploy(self, service: Object, cluster: Object) -> bool:
        """Send the Serve config, and return whether the application is running."""
        name = objects.name(cluster)
        can_run = self.serve_starts or name in self.serve_configs
        head_is_ready = has_condition(cluster, "HeadPodReady")  # rayservice_controller.go:1998
        if not (can_run and head_is_ready):
            return False
        self.serve_configs[name] = service["spec"]["serveConfigV2"]
        return True

    async def _label_head(self, cluster: Object) -> None:
        for head in pods_of(self._client, cluster, "head"):
            healthy = objects.is_ready(head) and objects.name(cluster) in self.serve_configs
            if objects.labels(head)[SERVE] != str(healthy).lower():
                head["metadata"]["labels"][SERVE] = str(healthy).lower()
                await self._client.update(kinds.POD, head)  # rayservice_controller.go:222,2105

    async def _point_services_at(self, service: Object, cluster: Object) -> None:
        head = {
            "metadata": owned_by(service, f"{objects.name(service)}-head-svc"),
            "spec": head_service_spec(cluster),
        }
        for wanted in (head, _serve_service(service, cluster)):
            old = self._client.get(SERVICE, objects.name(wanted))
            if not old:
                await self._client.create(SERVICE, wanted)  # rayservice_controller.go:1970-1975
            # A Service of the same cluster is left alone (rayservice_controller.go:1952-1955).
            elif at(old, "spec", "selector", names.RAY_CLUSTER) != objects.name(cluster):
                # Only the spec is copied, never the annotations.
                old["spec"] = wanted["spec"] | {"clusterIP": old["spec"]["clusterIP"]}
                await self._client.update(SERVICE, old)  # rayservice_controller.go:1960-1963

    def _status(self, service: Object, active: str, pending: str) -> Object:
        selector = {"kubernetes.io/service-name": _serve_service_name(service)}
        endpoints = sum(
            bool(at(endpoint, "conditions", "ready"))
            for each in self._client.select(ENDPOINT_SLICE, selector)
            for endpoint in list_at(each, "endpoints")
        )
        generation = {"observedGeneration": service["metadata"]["generation"]}
        conditions = [
            condition("Ready", endpoints > 0, "ServeEndpoints"),  # rayservice_controller.go:795
            condition("UpgradeInProgress", bool(active and pending), "Clusters"),
        ]
        return generation | {
            "numServeEndpoints": endpoints,
            "activeServiceStatus": self._cluster_status(active),
            "pendingServiceStatus": self._cluster_status(pending),
            "conditions": [each | generation for each in conditions],
        }

    def _cluster_status(self, name: str) -> Object:
        status: Object = {"rayClusterName": name} if name else {}
        if name in self.serve_configs:
            status["applicationStatuses"] = {APPLICATION: {"status": "RUNNING"}}
        return status


def _name_of(cluster: Object | None) -> str:
    return objects.name(cluster) if cluster else ""


def _cluster_names(service: Object) -> tuple[str | None, str | None]:
    """Return the names of the active and the pending cluster."""
    status = service.get("status")
    return (
        at(status, "activeServiceStatus", "rayClusterName"),
        at(status, "pendingServiceStatus", "rayClusterName"),
    )


def _can_follow(cluster: Object, service: Object) -> bool:
    """Return whether the cluster has the RayService's config, but for groups added at the end."""
    annotations = objects.annotations(cluster)
    config = service["spec"]["rayClusterConfig"]
    return annotations[_HASH] == _hash(config, int(annotations[_GROUP_COUNT]))


def _hash(config: Object, group_count: int) -> str:
    """Hash a config's first groups, as utils/util.go's GenerateHashWithoutReplicas... does."""
    spec = as_go_writes(config)
    spec["workerGroupSpecs"] = list_at(spec, "workerGroupSpecs")[:group_count]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        for key in ("replicas", "minReplicas", "maxReplicas", "scaleStrategy"):
            group.pop(key, None)
        for key in ("tolerations", "schedulingGates"):
            group["template"]["spec"].pop(key, None)
    return objects.digest(spec)


def _new_cluster(service: Object, name: str) -> Object:
    config = service["spec"]["rayClusterConfig"]
    count = len(list_at(config, "workerGroupSpecs"))
    labels = {_ORIGIN: objects.name(service), "ray.io/originated-from-crd": "RayService"}
    annotations = {_HASH: _hash(config, count), _GROUP_COUNT: str(count)}
    metadata = owned_by(
        service,
        name,
        labels=objects.labels(service) | labels,
        annotations=objects.annotations(service) | annotations,
    )
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata, "spec": config}


def _serve_service_name(service: Object) -> str:
    return f"{objects.name(service)}-serve-svc"


def _serve_service(service: Object, cluster: Object) -> Object:
    given = service["spec"].get("serveService", {})
    metadata = {"name": _serve_service_name(service)} | given.get("metadata", {})
    spec = {
        "selector": {names.RAY_CLUSTER: objects.name(cluster), SERVE: "true"},
        "ports": [port for port in head_service_spec(cluster)["ports"] if port["name"] == "serve"],
    }
    return {"metadata": owned_by(service, **metadata), "spec": given.get("spec", {}) | spec}
