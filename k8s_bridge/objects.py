"""Kubernetes objects, as the JSON that the API server gives, and questions about them."""

import hashlib
import json
import re
from datetime import datetime
from fractions import Fraction
from typing import Any

from k8s_bridge import names

Object = dict[str, Any]


def at(value: Any, *path: str) -> Any:
    """What is at `path`, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def each(value: Any, *path: str) -> list[Any]:
    """The list at `path`. Where no schema has checked it, anything else counts as empty."""
    found = at(value, *path)
    return found if isinstance(found, list) else []


def name(thing: Object) -> str:
    return str(thing["metadata"]["name"])


def uid(thing: Object) -> str:
    return str(thing["metadata"]["uid"])


def labels(thing: Object) -> dict[str, str]:
    return at(thing, "metadata", "labels") or {}


def annotations(thing: Object) -> dict[str, str]:
    return at(thing, "metadata", "annotations") or {}


def finalizers(thing: Object) -> list[str]:
    return at(thing, "metadata", "finalizers") or []


def deleted_at_s(thing: Object) -> float | None:
    stamp = at(thing, "metadata", "deletionTimestamp")
    return datetime.fromisoformat(stamp).timestamp() if stamp else None


def is_going(pod: Object) -> bool:
    return deleted_at_s(pod) is not None or at(pod, "status", "phase") in ("Failed", "Succeeded")


def node_of(pod: Object) -> str:
    return at(pod, "spec", "nodeName") or ""


def ip(pod: Object) -> str:
    return at(pod, "status", "podIP") or ""


def is_ready(pod: Object) -> bool:
    conditions = at(pod, "status", "conditions") or []
    return bool(ip(pod)) and any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


def restarts(pod: Object) -> int:
    return sum(status["restartCount"] for status in at(pod, "status", "containerStatuses") or [])


def main_container(spec: Object | None) -> Object | None:
    return next((c for c in each(spec, "containers") if at(c, "name") == names.CONTAINER), None)


def asks_for_gpus(pod: Object) -> bool:
    limits = (at(c, "resources", "limits") or {} for c in pod["spec"]["containers"])
    return any(
        key.startswith("nvidia.com/") and n != "0" for own in limits for key, n in own.items()
    )


def is_requester(pod: Object) -> bool:
    asks = not annotations(pod).keys().isdisjoint((names.CONFIG, names.PATCH))
    return (asks and names.ENGINE not in labels(pod)) or names.REQUESTER in finalizers(pod)


def is_direct(provider: Object) -> bool:
    return names.NOMINAL in annotations(provider)


def bound_to(provider: Object) -> str:
    """Its requester's UID, or nothing."""
    return annotations(provider).get(names.REQUESTER, "").partition(" ")[0]


def gpus_of(provider: Object) -> tuple[str, ...]:
    return tuple(filter(None, annotations(provider).get(names.ACCELERATORS, "").split(",")))


def part_of(provider: Object) -> Fraction | None:
    return Fraction(text) if (text := annotations(provider).get(names.PART)) else None


def digest(value: object, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def label_value(text: str) -> str:
    """An object's name may be longer than a label's value. It then ends in a digest."""
    return text if len(text) <= 63 else f"{text[:54]}-{digest(text, 8)}"


def slug(text: str, length: int) -> str:
    """Any text, as a part of a Pod's name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:length].strip("-") or "model"
