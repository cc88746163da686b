"""Evaluates label selectors, node affinity and tolerations, as Kubernetes' scheduler does."""

import re
from collections.abc import Mapping
from typing import Any

from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at, list_at


def matches(selector: Object, labels: Mapping[str, str]) -> bool:
    """Return whether `labels` satisfy a selector. Raise ValueError for an unknown operator."""
    if any(labels.get(key) != value for key, value in (selector.get("matchLabels") or {}).items()):
        return False
    return all(_satisfies(labels, each) for each in list_at(selector, "matchExpressions"))


def constrains_nodes(pod_spec: Object) -> bool:
    """Return whether a Pod has a node selector or a required node affinity."""
    return bool(pod_spec.get("nodeSelector") or _required_affinity(pod_spec))


def allows_node(pod_spec: Object, node: Object) -> bool:
    """Return whether a node's labels satisfy a Pod's node selector and required node affinity."""
    labels = objects.labels(node)
    if not matches({"matchLabels": pod_spec.get("nodeSelector")}, labels):
        return False
    terms = list_at(_required_affinity(pod_spec), "nodeSelectorTerms")
    return not terms or any(matches(term, labels) for term in terms)


def tolerates_taints(pod_spec: Object, node: Object) -> bool:
    """Return whether a Pod tolerates every taint that would keep it off the node."""
    tolerations = list_at(pod_spec, "tolerations")
    return all(
        any(_tolerates(toleration, taint) for toleration in tolerations)
        for taint in list_at(node, "spec", "taints")
        if taint["effect"] != "PreferNoSchedule"
    )


def _required_affinity(pod_spec: Object) -> Any:
    affinity = at(pod_spec, "affinity", "nodeAffinity")
    return at(affinity, "requiredDuringSchedulingIgnoredDuringExecution")


def _satisfies(labels: Mapping[str, str], expression: Object) -> bool:
    value = labels.get(expression["key"])
    values = list_at(expression, "values")
    operator = expression["operator"]
    match operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt":
            numbers = [int(text) for text in (value or "", *values) if re.fullmatch(r"-?\d+", text)]
            if len(numbers) != 2:
                return False
            actual, bound = numbers
            return actual > bound if operator == "Gt" else actual < bound
    raise ValueError(f"{operator!r} is not an operator")


def _tolerates(toleration: Object, taint: Object) -> bool:
    # A toleration with an empty key or effect matches any.
    if any(toleration.get(field, "") not in ("", taint[field]) for field in ("key", "effect")):
        return False
    if toleration.get("operator") == "Exists":
        return True
    return bool(toleration.get("value", "") == taint.get("value", ""))
