"""What a rule wants done. Steps run side by side, and the rule is asked again as each ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray.protocol.bridge import ReservationRequested
from k8s_bridge import kinds, objects
from k8s_bridge.kinds import Kind
from k8s_bridge.objects import Object


@dataclass(frozen=True)
class Create:
    pod: Object


@dataclass(frozen=True)
class Patch:
    kind: Kind
    name: str
    body: Object | list[Object]  # A list is a JSON Patch.
    status: bool = False


@dataclass(frozen=True)
class Delete:
    name: str
    uid: str
    version: str
    at_once: bool = False  # Its node is gone, so no kubelet will finish the job.


@dataclass(frozen=True)
class PutSecret:
    secret: Object = field(repr=False)
    then: Patch


@dataclass(frozen=True)
class Call:
    """A request to a Pod. Its answer is remembered under the Pod's UID and the topic."""

    pod: str
    topic: str
    restarts: int  # A container that has restarted has forgotten what it was told.
    method: str
    url: str
    token: str = field(default="", repr=False)


@dataclass(frozen=True)
class Power(Call):
    """Have a direct provider's server asleep, or awake. `url` is its root."""

    engine: str = ""
    asleep: bool = False


@dataclass(frozen=True)
class Render:
    """Have the API server apply `patch` to `template`. Remembered as a Call is."""

    pod: str
    topic: str
    requester: str
    template: Object
    patch: Object


Question = Call | Render
Step = Create | Patch | Delete | PutSecret | Question


@dataclass(frozen=True)
class Answer:
    question: Question
    value: object = None
    error: str | None = None
    failing_s: float = 0.0  # From when the first of a run of failures was asked.
    asked_at_s: float = 0.0


@dataclass
class Decision:
    steps: list[Step] = field(default_factory=list)
    reservation: ReservationRequested | None = None
    engines_to_stop: str | None = None  # An engine to stop.
    again_in_s: float | None = None


def lane(step: Step) -> object:
    """Steps in one lane run one after another: the writes to an object, or the calls on a topic."""
    match step:
        case Call() | Render():
            return step.pod, step.topic
        case Create():
            return objects.name(step.pod)
        case PutSecret():
            return step.then.name
    return step.name


def delete(pod: Object, *, at_once: bool = False) -> list[Step]:
    meta = pod["metadata"]
    if "deletionTimestamp" in meta and not (at_once and meta.get("deletionGracePeriodSeconds")):
        return []
    return [Delete(meta["name"], meta["uid"], meta["resourceVersion"], at_once)]


def amend(
    pod: Object,
    *,
    labels: Mapping[str, str | None] | None = None,
    annotations: Mapping[str, str | None] | None = None,
    finalizers: Mapping[str, bool] | None = None,
    exactly_as_seen: bool = False,
) -> list[Patch]:
    """One write of what differs, or none. None removes a key."""
    changes: Object = {}
    for section, wanted in (("labels", labels), ("annotations", annotations)):
        present = objects.at(pod, "metadata", section) or {}
        if differing := {k: v for k, v in (wanted or {}).items() if present.get(k) != v}:
            changes[section] = differing
    for finalizer, keep in (finalizers or {}).items():
        has = finalizer in objects.finalizers(pod)
        if has and not keep:
            changes["$deleteFromPrimitiveList/finalizers"] = [finalizer]
        elif keep and not has and objects.deleted_at_s(pod) is None:
            changes["finalizers"] = [finalizer]
    if not changes:
        return []
    changes["uid"] = objects.uid(pod)  # It cannot change, so a namesake refuses the patch.
    if exactly_as_seen:
        changes["resourceVersion"] = pod["metadata"]["resourceVersion"]
    return [Patch(kinds.POD, objects.name(pod), {"metadata": changes})]
