"""Decides how to give a running RayCluster the group sizes that its RayService has.

Each number keeps one writer. The RayService sets a group's bounds. Within them, the number of
workers is up to Ray's autoscaler if there is one, and up to the bridge for a borrowed group.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at, list_at

_BORROWED_LABEL = "fma-ray/borrowed"


@dataclass(frozen=True, kw_only=True)
class Resize:
    """The fields to set in one of a RayCluster's worker groups."""

    index: int
    group: str
    fields: Object

    @property
    def operations(self) -> list[Object]:
        """The change as a JSON Patch, which fails if another group has taken this one's place."""
        path = f"/spec/workerGroupSpecs/{self.index}"
        return [
            {"op": "test", "path": f"{path}/groupName", "value": self.group},
            *({"op": "add", "path": f"{path}/{key}", "value": v} for key, v in self.fields.items()),
        ]


def cluster_to_resize(service: Object) -> str | None:
    """Return the name of the RayCluster that will stay, or None until KubeRay has decided that.

    A cluster that is being replaced keeps its size, because it still has to serve the traffic.
    """
    status = service.get("status", {})
    if status.get("observedGeneration") != service["metadata"]["generation"]:
        return None
    pending: str | None = at(status, "pendingServiceStatus", "rayClusterName")
    return pending or at(status, "activeServiceStatus", "rayClusterName") or None


def resizes(service: Object, cluster: Object, pods: Iterable[Object]) -> list[Resize]:
    """Return a change for each group whose bounds differ from those in the RayService."""
    wanted_groups = list_at(service, "spec", "rayClusterConfig", "workerGroupSpecs")
    wanted = {group["groupName"]: group for group in wanted_groups}
    own = [p for p in pods if objects.labels(p).get(names.RAY_CLUSTER) == objects.name(cluster)]
    changes = []
    for index, group in enumerate(list_at(cluster, "spec", "workerGroupSpecs")):
        name = group["groupName"]
        fields = _bounds(group, wanted.get(name, group))
        if fields.items() <= group.items():
            continue
        if not (cluster["spec"].get("enableInTreeAutoscaling") or _is_borrowed(group)):
            workers = [pod for pod in own if objects.labels(pod).get(names.RAY_GROUP) == name]
            fields["replicas"] = wanted[name]["replicas"]
            fields["scaleStrategy"] = {"workersToDelete": _surplus(workers, fields["replicas"])}
        changes.append(Resize(index=index, group=name, fields=fields))
    return changes


def _bounds(group: Object, wanted: Object) -> Object:
    most = wanted["maxReplicas"]
    # A borrowed group's minimum is the bridge's, but KubeRay refuses one above the maximum.
    least = min(group["minReplicas"], most) if _is_borrowed(group) else wanted["minReplicas"]
    return {"minReplicas": least, "maxReplicas": most}


def _surplus(workers: list[Object], replicas: int) -> list[str]:
    """Return the workers to delete: first those that are not ready, and then the newest.

    Workers that are already terminating are named too. KubeRay would otherwise count them, and
    delete as many more of its own choice.
    """
    running = [pod for pod in workers if not objects.is_ending(pod)]
    running.sort(key=lambda pod: (not objects.is_ready(pod), pod["metadata"]["creationTimestamp"]))
    kept = set(map(objects.name, running[:replicas]))
    return sorted(set(map(objects.name, workers)) - kept)


def _is_borrowed(group: Object) -> bool:
    return _BORROWED_LABEL in objects.labels(group["template"])
