"""Plans scaling Pods, which make a cluster autoscaler add nodes for pending fractional Pods.

An autoscaler does not understand a fraction in an annotation, so it adds no node for such a Pod.
A scaling Pod stands in for one, its *source*, and requests whole GPUs. The fractions are packed to
find how many whole GPUs they need, so not every source gets a scaling Pod.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from fma_ray.capacity.packing import gpus_needed
from fma_ray.config.schema import ScalingPods
from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at, list_at
from k8s_bridge.sharing import fractions, portions, quantities

# No scaling Pod is created for this long after one was deleted. In that time, the autoscaler may be
# removing a node, or the source may be about to use one.
COOLDOWN_S = 60
# If a scaling Pod gets a node and its sources do not, they may lack something else, such as quota.
# They are then ignored for these times in turn. The later ones let an autoscaler remove that node.
_BACK_OFFS_S = (60, 240, 960, 3600)
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
_MAX_DEVICES = 64  # A source that asks for more GPUs than this is ignored.
_SMALLEST_FRACTION = Fraction(1, 100)  # A fraction that rounds to 0 counts as this.
_PLACEMENT_FIELDS = ("affinity", "tolerations", "nodeSelector")


@dataclass(kw_only=True)
class ScalingPlan:
    """The changes that the scaling Pods need."""

    delete: list[Object] = field(default_factory=list)
    create: list[Object] = field(default_factory=list)
    mark_unschedulable: list[Object] = field(default_factory=list)
    cooldown_left_s: int = 0


class BackOff(NamedTuple):
    """A source is ignored until `until_s`, because it has left `attempts` nodes unused."""

    attempts: int
    until_s: float


class _GpuNeed(NamedTuple):
    """A source needs `fraction` of each of `devices` GPUs."""

    fraction: Fraction
    devices: int


def plan(
    sources: Sequence[Object],
    pods: Iterable[Object],
    settings: ScalingPods,
    *,
    image: str,
    gpu_bytes: int | None,
    last_deletion_s: float | None,
    now_s: float,
    rejected_sources: Collection[str] = (),
    ignored_sources: Collection[str] = (),
) -> ScalingPlan:
    """Return the changes that bring the scaling Pods among `pods` in line with `sources`.

    Sources may be in any namespace, and are never changed. `gpu_bytes` is the size of the largest
    GPU, if known. The API server has refused the scaling Pods of the UIDs in `rejected_sources`, so
    other sources get one in their place. Nothing is created for the needs of `ignored_sources`.
    """
    sources_by_uid = {objects.uid(source): source for source in sources}
    result = ScalingPlan()
    if last_deletion_s:
        result.cooldown_left_s = max(0, COOLDOWN_S - (int(now_s) - int(last_deletion_s)))
    kept = []
    for pod in _scaling_pods_among(pods):
        if not _is_still_needed(pod, sources_by_uid.get(_source_uid(pod))):
            result.delete.append(pod)
            continue
        kept.append(pod)
        if not _scheduled_condition(pod):
            result.mark_unschedulable.append(pod)
    if not (result.delete or result.cooldown_left_s):
        needs = [(source, _need_of(source, settings, gpu_bytes)) for source in sources]
        counted = [
            (source, need)
            for source, need in needs
            if need and objects.uid(source) not in ignored_sources
        ]
        result.create = _missing_pods(counted, kept, rejected_sources, image)
    return result


def update_back_offs(
    back_offs: Mapping[str, BackOff],
    sources: Sequence[Object],
    pods: Iterable[Object],
    now_s: float,
) -> dict[str, BackOff]:
    """Return each source's back-off, by its UID. Call it before the plan deletes anything.

    A scaling Pod that has got a node stood for its own source, and for those that have none.
    """
    uids = set(map(objects.uid, sources))
    updated = {uid: back_off for uid, back_off in back_offs.items() if uid in uids}
    scaling_pods = _scaling_pods_among(pods)
    if not any(map(objects.node_of, scaling_pods)):
        return updated
    awaiting_a_node = {_source_uid(pod) for pod in scaling_pods if not objects.node_of(pod)}
    for uid in uids - awaiting_a_node:
        attempts, until_s = updated.get(uid, (0, 0.0))
        if until_s <= now_s:
            delay_s = _BACK_OFFS_S[min(attempts, len(_BACK_OFFS_S) - 1)]
            updated[uid] = BackOff(attempts=attempts + 1, until_s=now_s + delay_s)
    return updated


def new_pod(source: Object, gpu_count: int, image: str) -> Object:
    """Return a scaling Pod that could run wherever `source` could, and exits at once if it does."""
    name = objects.name(source)
    namespace = source["metadata"]["namespace"]
    container = {
        "name": "scaling-pod",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["true"],
        "resources": {
            "requests": {names.GPU: str(gpu_count)} | _cpu_and_memory_requests(source),
            "limits": {names.GPU: str(gpu_count)},
        },
        "securityContext": names.UNPRIVILEGED,
    }
    spec = {
        "containers": [container],
        "restartPolicy": "OnFailure",
        "serviceAccountName": "scaling-pod",
    }
    spec |= {key: source["spec"][key] for key in _PLACEMENT_FIELDS if key in source["spec"]}
    # The name ends in a digest of the UID, since the sources a-b/c and a/b-c have the same slug.
    slug = objects.slug(f"{namespace}-{name}", 52)
    metadata = {
        "name": f"{slug}-{objects.digest(objects.uid(source), 10)}",
        "labels": {
            "app": "scaling-pod",
            "shared-gpu-pod-name": objects.label_value(name),
            "shared-gpu-pod-namespace": namespace,
            names.SCALING_FOR: objects.uid(source),
        },
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _missing_pods(
    needs: list[tuple[Object, _GpuNeed]],
    existing: list[Object],
    rejected_sources: Collection[str],
    image: str,
) -> list[Object]:
    """Return new scaling Pods, until they cover all the packed needs and the widest single one."""
    total_gpus = gpus_needed(need for _, need in needs)
    gpu_counts = [
        int(at(pod["spec"]["containers"][0], "resources", "requests", names.GPU) or 0)
        for pod in existing
    ]
    skipped = {*map(_source_uid, existing), *rejected_sources}
    created = []
    for source, need in needs:
        is_covered = total_gpus <= sum(gpu_counts) and need.devices <= max(gpu_counts, default=0)
        if not is_covered and objects.uid(source) not in skipped:
            created.append(new_pod(source, need.devices, image))
            gpu_counts.append(need.devices)
    return created


def _need_of(source: Object, settings: ScalingPods, gpu_bytes: int | None) -> _GpuNeed | None:
    """Return what a source needs, or None unless a new node would get it scheduled by KAI."""
    if objects.node_of(source) or objects.is_ending(source) or not _is_unschedulable(source):
        return None
    if at(source, "spec", "schedulerName") != settings.scheduler:
        return None
    try:
        request = fractions.parse(source)
    except ValueError:
        return None
    if request is None or request.devices > _MAX_DEVICES:
        return None
    if not request.request_bytes:
        fraction = portions.round_like_kai(request.fraction or Fraction(1)) or _SMALLEST_FRACTION
    elif gpu_bytes:
        fraction = min(Fraction(1), Fraction(request.request_bytes, gpu_bytes))
    else:  # No node shows the size of a GPU, so the config's estimate is used.
        fraction = Fraction(str(settings.memory_ratio))
    return _GpuNeed(fraction=fraction, devices=request.devices)


def _scaling_pods_among(pods: Iterable[Object]) -> list[Object]:
    ours = (pod for pod in pods if names.SCALING_FOR in objects.labels(pod))
    return [pod for pod in ours if not objects.is_terminating(pod)]


def _is_still_needed(scaling_pod: Object, source: Object | None) -> bool:
    # Once it has a node, it only keeps the GPUs from its source, for ever if it cannot start there.
    if objects.node_of(scaling_pod):
        return False
    if objects.is_ending(scaling_pod) or source is None or objects.is_ending(source):
        return False
    return _is_unschedulable(source) or not _scheduled_condition(source)


def _cpu_and_memory_requests(source: Object) -> dict[str, str]:
    def total(resource: str) -> Fraction:
        return quantities.total(
            at(container, "resources", "requests", resource) or 0
            for container in source["spec"]["containers"]
        )

    requests = {}
    if millicores := int(total("cpu") * 1000):
        requests["cpu"] = f"{millicores}m"
    if memory_bytes := int(total("memory")):
        requests["memory"] = str(memory_bytes)
    return requests


def _source_uid(scaling_pod: Object) -> str:
    return objects.labels(scaling_pod)[names.SCALING_FOR]


def _scheduled_condition(pod: Object) -> Object | None:
    conditions = list_at(pod, "status", "conditions")
    return next((each for each in conditions if each["type"] == "PodScheduled"), None)


def _is_unschedulable(pod: Object) -> bool:
    return UNSCHEDULABLE.items() <= (_scheduled_condition(pod) or {}).items()
