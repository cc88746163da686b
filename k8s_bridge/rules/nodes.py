"""Which nodes should have a launcher: for a population policy, and for a borrowed group."""

import operator
import re
from collections.abc import Collection, Iterable, Mapping

from fma_ray.protocol.launcher import NodeInfo
from fma_ray.units import parse_quantity
from k8s_bridge import kinds, names, objects
from k8s_bridge.objects import Object, at
from k8s_bridge.rules.steps import Patch, Step

_LISTED = 20


def policy_errors(
    policy: Object,
    nodes: Iterable[Object],
    with_launcher: Collection[str],
    configs: Collection[str],
) -> list[str]:
    """One launcher serves a whole node, so any count above 0 asks for one."""
    counts, selector = (
        at(policy, "spec", "countForLauncher") or [],
        at(policy, "spec", "enhancedNodeSelector"),
    )
    wanted = [entry["launcherConfigName"] for entry in counts]
    errors = [f"There is no LauncherConfig {name!r}." for name in wanted if name not in configs]
    try:
        selected = {objects.name(node) for node in nodes if _selects(selector, node)}
    except ValueError as error:
        return [*errors, f"enhancedNodeSelector: {error}."]
    lacking = sorted(selected - set(with_launcher))
    if lacking and any(entry["launcherCount"] for entry in counts):
        more = f" and {len(lacking) - _LISTED} more" * (len(lacking) > _LISTED)
        errors.append(f"These nodes have no launcher: {', '.join(lacking[:_LISTED])}{more}.")
    return errors


def size_groups(cluster: Object, nodes: Mapping[str, Object], pods: Iterable[Object]) -> list[Step]:
    """Keep each borrowed worker group at one Pod for every node that can have one."""
    workers = [p for p in pods if objects.labels(p).get("ray.io/cluster") == objects.name(cluster)]
    changes: list[Object] = []
    for index, group in enumerate(at(cluster, "spec", "workerGroupSpecs") or []):
        spec = group["template"]["spec"]
        env = {
            entry["name"]: entry.get("value", "") for entry in spec["containers"][0].get("env", [])
        }
        if not NodeInfo.from_env(env).borrowed:
            continue
        own = [p for p in workers if objects.labels(p).get("ray.io/group") == group["groupName"]]
        staffed = {objects.node_of(pod) for pod in own}
        eligible = {
            key for key, node in nodes.items() if _takes(node, spec, staffed=key in staffed)
        }
        count = min(len(eligible), group.get("maxReplicas", len(eligible)))
        # Lowering the count alone would delete any Pod, or under the autoscaler none.
        misplaced = [p for p in own if objects.node_of(p) and objects.node_of(p) not in eligible]
        pending = [pod for pod in own if not objects.node_of(pod)]
        surplus = misplaced + pending[: max(0, len(own) - len(misplaced) - count)]
        engines_to_stop = {"workersToDelete": sorted(map(objects.name, surplus))}
        # With the minimum too, so that the autoscaler takes no idle one away.
        wanted = {"replicas": count, "minReplicas": count, "scaleStrategy": engines_to_stop}
        listed = {"workersToDelete": at(group, "scaleStrategy", "workersToDelete") or []}
        if wanted != {key: group.get(key) for key in wanted} | {"scaleStrategy": listed}:
            path = f"/spec/workerGroupSpecs/{index}"
            changes.append({"op": "test", "path": f"{path}/groupName", "value": group["groupName"]})
            changes += [{"op": "add", "path": f"{path}/{k}", "value": v} for k, v in wanted.items()]
    return [Patch(kinds.RAY_CLUSTER, objects.name(cluster), changes)] if changes else []


def _selects(selector: Object | None, node: Object) -> bool:
    if not _matches(at(selector, "labelSelector") or {}, objects.labels(node)):
        return False
    for resource, bounds in (at(selector, "allocatableResources") or {}).items():
        has = parse_quantity(at(node, "status", "allocatable", resource) or 0)
        if has < parse_quantity(bounds.get("min", 0)) or (
            "max" in bounds and has > parse_quantity(bounds["max"])
        ):
            return False
    return True


def _matches(selector: Object, labels: Mapping[str, str]) -> bool:
    plain = all(
        labels.get(key) == value for key, value in (selector.get("matchLabels") or {}).items()
    )
    return plain and all(_holds(rule, labels) for rule in selector.get("matchExpressions") or [])


def _holds(rule: Object, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(rule["key"]), rule.get("values") or []
    match rule["operator"]:
        case "In" | "NotIn" as test:
            return bool((value in values) == (test == "In"))
        case "Exists" | "DoesNotExist" as test:
            return bool((value is not None) == (test == "Exists"))
        case "Gt" | "Lt" as test:
            numbers = [int(text) for text in (value or "", *values) if re.fullmatch(r"-?\d+", text)]
            return len(numbers) == 2 and bool(
                (operator.gt if test == "Gt" else operator.lt)(*numbers)
            )
    raise ValueError(f"{rule['operator']!r} is not an operator")


def _takes(node: Object, spec: Object, *, staffed: bool) -> bool:
    """A worker stays on a node that has been cordoned, for the requesters that are still there."""
    labels, selector = objects.labels(node), spec.get("nodeSelector") or {}
    required = at(
        spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"
    )
    terms = at(required, "nodeSelectorTerms") or [{}]
    if objects.deleted_at_s(node) or not _matches({"matchLabels": selector}, labels):
        return False
    if not any(_matches(term, labels) for term in terms):
        return False
    if staffed:
        return True
    taints = [t for t in at(node, "spec", "taints") or [] if t["effect"] != "PreferNoSchedule"]
    tolerated = all(
        any(_tolerates(each, t) for each in spec.get("tolerations") or []) for t in taints
    )
    has_gpus = bool(
        selector or required or parse_quantity(at(node, "status", "allocatable", names.GPU) or 0)
    )
    return has_gpus and tolerated and not at(node, "spec", "unschedulable")


def _tolerates(toleration: Object, taint: Object) -> bool:
    alike = all(toleration.get(key, "") in ("", taint[key]) for key in ("key", "effect"))
    any_value = toleration.get("operator") == "Exists"
    return alike and (any_value or toleration.get("value", "") == taint.get("value", ""))
