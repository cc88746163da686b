"""Whole-GPU placeholders, which show a cluster autoscaler the fractional Pods that wait."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction

from fma_ray.capacity.packing import gpus_needed
from fma_ray.config.schema import ScalingPods
from k8s_bridge import names, objects
from k8s_bridge.objects import Object, at, each
from k8s_bridge.sharing import allotment, fractions, quantities

COOL_DOWN_S = 60
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
_MOST_DEVICES = 64


@dataclass
class Pass:
    delete: list[Object] = field(default_factory=list)
    create: list[Object] = field(default_factory=list)
    mark: list[Object] = field(default_factory=list)  # As unschedulable.
    cooling_s: int = 0


def one_pass(
    sources: Sequence[Object],
    pods: Iterable[Object],
    settings: ScalingPods,
    image: str,
    *,
    card_bytes: int | None,
    deleted_at_s: float | None,
    now_s: float,
    refused: Collection[str] = (),
) -> Pass:
    """`sources` are Pods of any namespace, and `pods` those of ours. Only our own are touched.

    The sources whose UIDs are in `refused` could get no placeholder, so others stand for them.
    """
    by_uid = {objects.uid(source): source for source in sources}
    ours = [
        p for p in pods if names.SCALING_FOR in objects.labels(p) and not objects.deleted_at_s(p)
    ]
    result = Pass(
        delete=[
            pod
            for pod in ours
            if not is_needed(pod, by_uid.get(objects.labels(pod)[names.SCALING_FOR]))
        ],
        cooling_s=max(0, COOL_DOWN_S - (int(now_s) - int(deleted_at_s))) if deleted_at_s else 0,
    )
    kept = [pod for pod in ours if pod not in result.delete]
    result.mark = [pod for pod in kept if not (objects.node_of(pod) or _scheduled(pod))]
    # After a deletion the autoscaler may be taking a node away, or the source about to use one.
    if result.delete or result.cooling_s:
        return result
    counted = [
        (source, want) for source in sources if (want := want_of(source, settings, card_bytes))
    ]
    needed = gpus_needed(want for _, want in counted)
    sizes = [
        int(at(pod["spec"]["containers"][0], "resources", "requests", names.GPU) or 0)
        for pod in kept
    ]
    shown = {objects.labels(pod)[names.SCALING_FOR] for pod in kept} | set(refused)
    for source, (_, devices) in counted:
        if objects.uid(source) not in shown and (
            needed > sum(sizes) or devices > max(sizes, default=0)
        ):
            result.create.append(placeholder(source, devices, image))
            sizes.append(devices)
    return result


def want_of(
    pod: Object, settings: ScalingPods, card_bytes: int | None
) -> tuple[Fraction, int] | None:
    """Its part of a GPU and on how many, if it counts."""
    if objects.node_of(pod) or objects.is_going(pod) or not _is_unschedulable(pod):
        return None
    with suppress(ValueError):  # KAI will not schedule it either.
        request = (
            fractions.parse(pod) if at(pod, "spec", "schedulerName") == settings.scheduler else None
        )
        if request is None or request.devices > _MOST_DEVICES:
            return None
        part = allotment.portion(request.fraction or Fraction(1)) or Fraction(1, 100)
        if request.request_bytes:
            guess = Fraction(str(settings.memory_ratio))
            part = (
                min(Fraction(1), Fraction(request.request_bytes, card_bytes))
                if card_bytes
                else guess
            )
        return part, request.devices
    return None


def is_needed(pod: Object, source: Object | None) -> bool:
    if objects.is_going(pod) or source is None or objects.is_going(source):
        return False
    return _is_unschedulable(source) or not _scheduled(source)


def placeholder(source: Object, devices: int, image: str) -> Object:
    name, namespace, uid = (source["metadata"][key] for key in ("name", "namespace", "uid"))
    requests = {names.GPU: str(devices)}
    for resource, scale, unit in (("cpu", 1000, "m"), ("memory", 1, "")):
        asked = (
            at(c, "resources", "requests", resource) or 0 for c in source["spec"]["containers"]
        )
        if total := int(quantities.total(asked) * scale):
            requests[resource] = f"{total}{unit}"
    container = {
        "name": "scaling-pod",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["true"],
        "resources": {"requests": requests, "limits": {names.GPU: str(devices)}},
        "securityContext": names.UNPRIVILEGED,
    }
    copied = {
        key: source["spec"][key]
        for key in ("affinity", "tolerations", "nodeSelector")
        if key in source["spec"]
    }
    spec = {
        "containers": [container],
        "restartPolicy": "OnFailure",
        "serviceAccountName": "scaling-pod",
    }
    labels = {
        "app": "scaling-pod",
        "shared-gpu-pod-name": objects.label_value(name),
        "shared-gpu-pod-namespace": namespace,
        names.SCALING_FOR: uid,
    }
    # With its source's UID, since a-b/c and a/b-c would otherwise have one name.
    metadata = {
        "name": f"{objects.slug(f'{namespace}-{name}', 52)}-{objects.digest(uid, 10)}",
        "labels": labels,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec | copied}


def _scheduled(pod: Object) -> Object | None:
    return next((c for c in each(pod, "status", "conditions") if c["type"] == "PodScheduled"), None)


def _is_unschedulable(pod: Object) -> bool:
    return UNSCHEDULABLE.items() <= (_scheduled(pod) or {}).items()
