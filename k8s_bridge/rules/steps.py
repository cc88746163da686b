"""What a rule returns: a `Decision`, and the steps in it.

A rule lists the steps that are still needed, not a sequence. Steps with different targets run
concurrently, and the rule is asked again whenever one ends. To order two steps, a rule returns the
second only once it can see the effect of the first.

All the writes that bind one requester have the same target. The scheduler may choose another engine
while such a write is on its way, and a second write would then give the requester two providers.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto

from fma_ray.protocol.bridge import ReservationRequested
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object


@dataclass(frozen=True)
class CreatePod:
    """Create a Pod in the bridge's namespace."""

    pod: Object
    binds: str = ""  # The UID of the requester that it binds, if any.

    @property
    def target(self) -> Hashable:
        return self.binds or objects.name(self.pod)


@dataclass(frozen=True, kw_only=True)
class PatchObject:
    """Patch an object, or with `status`, its status subresource."""

    kind: Kind
    name: str
    body: Object | list[Object]  # A list is a JSON Patch.
    status: bool = False
    binds: str = ""  # As in `CreatePod`.

    @property
    def target(self) -> Hashable:
        return self.binds or self.name


@dataclass(frozen=True, kw_only=True)
class DeletePod:
    """Delete a Pod, provided that it still has this UID and resource version."""

    name: str
    uid: str
    version: str
    force: bool = False  # Skip the grace period, for a Pod whose node and kubelet are gone.

    @property
    def target(self) -> Hashable:
        return self.name


@dataclass(frozen=True, kw_only=True)
class PutSecret:
    """Create or replace a Secret, and then apply the patch that records that it was written."""

    secret: Object = field(repr=False)
    then: PatchObject

    @property
    def target(self) -> Hashable:
        return self.then.target


class CallTopic(Enum):
    """What a call is about. For each Pod, only the latest result on each topic is remembered."""

    GPUS = auto()
    GPU_MEMORY = auto()
    READINESS = auto()
    FORWARDING = auto()
    SLEEP_STATE = auto()
    SERVER_PATCH = auto()


@dataclass(frozen=True, kw_only=True)
class PodCall:
    """A step that changes no Kubernetes object, so that its result has to be remembered.

    A rule finds the result by building an equal call and passing it to `ClusterView.result_of`.
    """

    pod_uid: str
    topic: CallTopic

    @property
    def target(self) -> Hashable:
        return self.pod_uid, self.topic


@dataclass(frozen=True, kw_only=True)
class HttpCall(PodCall):
    """Send one HTTP request to a Pod."""

    method: str
    url: str
    token: str = field(default="", repr=False)
    body: str = field(default="", repr=False)
    # A restarted container has forgotten what it was told. This makes it a new call, to be redone.
    restart_count: int


@dataclass(frozen=True, kw_only=True)
class SetSleepState(PodCall):
    """Put a direct provider's server to sleep, or wake it."""

    topic: CallTopic = CallTopic.SLEEP_STATE
    engine_id: str
    base_url: str
    asleep: bool
    restart_count: int  # It has the same purpose as in `HttpCall`.


@dataclass(frozen=True, kw_only=True)
class DryRunPatch(PodCall):
    """Have the API server apply a requester's server patch to a Pod template.

    The result's value is the patched template, or a `PatchRejection`.
    """

    topic: CallTopic = CallTopic.SERVER_PATCH
    owner: Object  # A reference to the requester.
    template: Object
    patch: Object


@dataclass(frozen=True)
class PatchRejection:
    """Why the API server found a server patch invalid."""

    reason: str


Step = CreatePod | PatchObject | DeletePod | PutSecret | HttpCall | SetSleepState | DryRunPatch


@dataclass(frozen=True, kw_only=True)
class CallResult:
    """The outcome of the latest attempt at a `PodCall`."""

    call: PodCall
    value: object
    error: str | None
    first_tried_at_s: float  # When the first attempt began, of those since the last success.
    failing_for_s: float  # From `first_tried_at_s` to the end of this attempt. It is 0 on success.


@dataclass(frozen=True)
class Decision:
    """What a rule wants for one key of a work queue."""

    steps: Sequence[Step] = ()
    _: KW_ONLY
    reservation: ReservationRequested | None = None  # None withdraws the requester's reservation.
    engine_to_stop: str | None = None
    requeue_after_s: float | None = None


def delete_pod(pod: Object, *, force: bool = False) -> list[DeletePod]:
    """Return the step that deletes a Pod, or nothing if that has been done."""
    metadata = pod["metadata"]
    shortens_grace_period = force and metadata.get("deletionGracePeriodSeconds")
    if objects.is_terminating(pod) and not shortens_grace_period:
        return []
    version = metadata["resourceVersion"]
    return [DeletePod(name=objects.name(pod), uid=objects.uid(pod), version=version, force=force)]


def patch_metadata(
    pod: Object,
    *,
    labels: Mapping[str, str | None] | None = None,
    annotations: Mapping[str, str | None] | None = None,
    finalizers: Mapping[str, bool] | None = None,
    only_if_unchanged: bool = False,
) -> list[PatchObject]:
    """Return one patch that gives a Pod this metadata, or nothing if it has it already.

    A label or an annotation that is None is removed, and so is a finalizer that is False. With
    `only_if_unchanged`, the patch fails if the Pod has changed since it was cached.
    """
    changes: Object = {}
    for section, wanted in (("labels", labels), ("annotations", annotations)):
        current = objects.at(pod, "metadata", section) or {}
        differing = {
            key: value for key, value in (wanted or {}).items() if current.get(key) != value
        }
        if differing:
            changes[section] = differing
    for finalizer, is_wanted in (finalizers or {}).items():
        is_present = finalizer in objects.finalizers(pod)
        if is_present and not is_wanted:
            changes["$deleteFromPrimitiveList/finalizers"] = [finalizer]
        # The API server refuses a new finalizer on a terminating object.
        elif is_wanted and not is_present and not objects.is_terminating(pod):
            changes["finalizers"] = [finalizer]
    if not changes:
        return []
    # A UID is immutable, so the patch fails on a newer Pod with the same name.
    changes["uid"] = objects.uid(pod)
    if only_if_unchanged:
        changes["resourceVersion"] = pod["metadata"]["resourceVersion"]
    return [PatchObject(kind=kinds.POD, name=objects.name(pod), body={"metadata": changes})]


def remove_finalizer(pod: Object, finalizer: str) -> list[PatchObject]:
    """Return the patch that removes a finalizer, or nothing if the Pod does not have it."""
    return patch_metadata(pod, finalizers={finalizer: False})
