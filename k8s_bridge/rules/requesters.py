"""Builds the calls to a requester's stub, and the patch that reports a requester's status."""

import json
import re
from collections.abc import Mapping, Sequence

from fma_ray import ports
from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object
from k8s_bridge.rules import steps
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import CallTopic, HttpCall, PatchObject

_DEFAULT_ADMIN_PORT = "8081"
_MAX_ERROR_CHARACTERS = 1000


def admin_port(requester: Object) -> int:
    """Return the stub's port. If the annotation is invalid, this and each call raise ValueError."""
    port = objects.annotations(requester).get(names.ADMIN_PORT, _DEFAULT_ADMIN_PORT)
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"{names.ADMIN_PORT} should be a port number (found {port[:40]!r})")
    return int(port)


def list_gpus_call(requester: Object) -> HttpCall:
    """Return the call that asks the stub for the UUIDs of its Pod's GPUs."""
    return _stub_call(requester, CallTopic.GPUS, "GET", names.STUB_GPUS)


def gpu_memory_call(requester: Object) -> HttpCall:
    """Return the call that asks the stub how many MiB are in use on each of its GPUs."""
    return _stub_call(requester, CallTopic.GPU_MEMORY, "GET", names.STUB_GPU_MEMORY)


def set_readiness_call(requester: Object, *, ready: bool) -> HttpCall:
    """Return the call that makes the stub pass its readiness probe, or fail it."""
    path = names.STUB_BECOME_READY if ready else names.STUB_BECOME_UNREADY
    return _stub_call(requester, CallTopic.READINESS, "POST", path)


def patch_status(
    view: ClusterView,
    requester: Object,
    errors: Sequence[str],
    *,
    finalizer: bool,
    labels: Mapping[str, str] | None = None,
    gpus: Sequence[str] = (),
) -> list[PatchObject]:
    """Return the patch that shows `errors` on a requester, and adds or removes our finalizer."""
    create_error = view.create_errors.get(objects.uid(requester))
    lines = [_one_line(error) for error in (*errors, create_error) if error]
    annotations = {names.STATUS: json.dumps({"Errors": lines or None}, separators=(",", ":"))}
    if gpus:
        annotations[names.ACCELERATORS] = ",".join(gpus)
    finalizers = {names.REQUESTER_FINALIZER: finalizer}
    return steps.patch_metadata(
        requester, labels=labels, annotations=annotations, finalizers=finalizers
    )


def _stub_call(requester: Object, topic: CallTopic, method: str, path: str) -> HttpCall:
    return HttpCall(
        pod_uid=objects.uid(requester),
        topic=topic,
        method=method,
        url=ports.http_url(objects.ip(requester), admin_port(requester)) + path,
        restart_count=objects.restart_count(requester),
    )


def _one_line(error: str) -> str:
    """Shorten an error by cutting out its middle, since an engine's log says most at its end."""
    line = " ".join(error.split())
    if len(line) <= _MAX_ERROR_CHARACTERS:
        return line
    half = _MAX_ERROR_CHARACTERS // 2
    return f"{line[:half]} ... {line[-half:]}"
