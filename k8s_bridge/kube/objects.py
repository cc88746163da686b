"""Accessors for Kubernetes objects, which the bridge keeps as the JSON that the server sends."""

import hashlib
import json
import re
from datetime import datetime
from typing import Any

Object = dict[str, Any]

_MAX_LABEL_CHARACTERS = 63


def at(value: Any, *path: str) -> Any:
    """Return the value at a path of keys, or None if any of them is missing."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def list_at(value: Any, *path: str) -> list[Any]:
    """Return the list at a path of keys. Anything else counts as empty, for unvalidated fields."""
    found = at(value, *path)
    return found if isinstance(found, list) else []


def name(obj: Object) -> str:
    return str(obj["metadata"]["name"])


def uid(obj: Object) -> str:
    return str(obj["metadata"]["uid"])


def labels(obj: Object) -> dict[str, str]:
    return at(obj, "metadata", "labels") or {}


def annotations(obj: Object) -> dict[str, str]:
    return at(obj, "metadata", "annotations") or {}


def finalizers(obj: Object) -> list[str]:
    return at(obj, "metadata", "finalizers") or []


def deletion_time_s(obj: Object) -> float | None:
    """Return the end of the grace period in Unix time, or None if nobody has deleted the object."""
    timestamp = at(obj, "metadata", "deletionTimestamp")
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else None


def is_terminating(obj: Object) -> bool:
    """Return whether the object has been deleted, and waits for its grace period or finalizers."""
    return bool(at(obj, "metadata", "deletionTimestamp"))


def has_finished(pod: Object) -> bool:
    """Return whether the Pod's containers have exited for good."""
    return at(pod, "status", "phase") in ("Failed", "Succeeded")


def is_ending(pod: Object) -> bool:
    """Return whether the Pod is terminating or has finished."""
    return is_terminating(pod) or has_finished(pod)


def node_of(pod: Object) -> str:
    """Return the name of the Pod's node, or "" until it is scheduled."""
    return at(pod, "spec", "nodeName") or ""


def ip(pod: Object) -> str:
    """Return the Pod's address, or "" until it has one."""
    return at(pod, "status", "podIP") or ""


def is_ready(pod: Object) -> bool:
    """Return whether the Pod has an address and its Ready condition is true."""
    return bool(ip(pod)) and any(
        condition["type"] == "Ready" and condition["status"] == "True"
        for condition in list_at(pod, "status", "conditions")
    )


def restart_count(pod: Object) -> int:
    """Return how often the Pod's containers have restarted, in total."""
    return sum(status["restartCount"] for status in list_at(pod, "status", "containerStatuses"))


def all_containers(spec: Object) -> list[Object]:
    """Return a Pod spec's init containers, followed by its ordinary ones."""
    return list_at(spec, "initContainers") + list_at(spec, "containers")


def reference(obj: Object) -> Object:
    """Return a reference to an object, as owners and Events have. The default kind is Pod."""
    identity = {key: obj["metadata"][key] for key in ("name", "uid") if key in obj["metadata"]}
    return {"apiVersion": obj.get("apiVersion", "v1"), "kind": obj.get("kind", "Pod"), **identity}


def digest(value: object, length: int = 16) -> str:
    """Return a hash of a JSON value. Names and annotations store these, so it must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def label_value(object_name: str) -> str:
    """Fit an object's name into a label's value. A name that is too long ends in a digest."""
    if len(object_name) <= _MAX_LABEL_CHARACTERS:
        return object_name
    return f"{object_name[:54]}-{digest(object_name, 8)}"


def slug(text: str, max_length: int) -> str:
    """Turn any text into something that a Pod's name may contain."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:max_length].strip("-") or "model"
