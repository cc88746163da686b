"""Decides which nodes should have a launcher.

A LauncherPopulationPolicy is only checked, since launchers come from Ray's workers. A borrowed
worker group is sized like a DaemonSet, with one worker on each node that it can run on.
"""

from collections.abc import Collection, Iterable, Mapping

from fma_ray.protocol.launcher import NodeInfo
from fma_ray.units import parse_quantity
from k8s_bridge import names
from k8s_bridge.kube import kinds, objects, selectors
from k8s_bridge.kube.objects import Object, at, list_at
from k8s_bridge.rules import disruptions
from k8s_bridge.rules.steps import PatchObject, Step

_MAX_NODES_LISTED = 20


def population_policy_errors(
    policy: Object,
    nodes: Iterable[Object],
    *,
    nodes_with_launcher: Collection[str],
    launcher_configs: Collection[str],
) -> list[str]:
    """Return the errors for a policy's status: missing configs, and nodes without a launcher."""
    entries = list_at(policy, "spec", "countForLauncher")
    errors = [
        f"There is no LauncherConfig {entry['launcherConfigName']!r}."
        for entry in entries
        if entry["launcherConfigName"] not in launcher_configs
    ]
    selector = at(policy, "spec", "enhancedNodeSelector")
    try:
        selected = {objects.name(node) for node in nodes if _policy_selects(selector, node)}
    except ValueError as error:
        return [*errors, f"enhancedNodeSelector: {error}."]
    lacking = sorted(selected - set(nodes_with_launcher))
    # One launcher serves a whole node, so any count above 0 asks for exactly one.
    if lacking and any(entry["launcherCount"] for entry in entries):
        listed = ", ".join(lacking[:_MAX_NODES_LISTED])
        if len(lacking) > _MAX_NODES_LISTED:
            listed += f" and {len(lacking) - _MAX_NODES_LISTED} more"
        errors.append(f"These nodes have no launcher: {listed}.")
    return errors


def size_borrowed_groups(
    cluster: Object, nodes: Mapping[str, Object], pods: Iterable[Object]
) -> list[Step]:
    """Return the patch that gives a RayCluster's borrowed groups one worker per eligible node."""
    name = objects.name(cluster)
    cluster_pods = [pod for pod in pods if objects.labels(pod).get(names.RAY_CLUSTER) == name]
    operations: list[Object] = []
    for index, group in enumerate(list_at(cluster, "spec", "workerGroupSpecs")):
        if not _is_borrowed(group):
            continue
        wanted = _wanted_size(group, nodes, cluster_pods)
        if wanted == _current_size(group):
            continue
        path = f"/spec/workerGroupSpecs/{index}"
        # This test makes the patch fail if the groups have been reordered since they were cached.
        operations.append({"op": "test", "path": f"{path}/groupName", "value": group["groupName"]})
        for key, value in wanted.items():
            operations.append({"op": "add", "path": f"{path}/{key}", "value": value})
    return [PatchObject(kind=kinds.RAY_CLUSTER, name=name, body=operations)] if operations else []


def _policy_selects(selector: Object | None, node: Object) -> bool:
    if not selectors.matches(at(selector, "labelSelector") or {}, objects.labels(node)):
        return False
    for resource, bounds in (at(selector, "allocatableResources") or {}).items():
        allocatable = parse_quantity(at(node, "status", "allocatable", resource) or 0)
        if allocatable < parse_quantity(bounds.get("min", 0)):
            return False
        if "max" in bounds and allocatable > parse_quantity(bounds["max"]):
            return False
    return True


def _is_borrowed(group: Object) -> bool:
    entries = group["template"]["spec"]["containers"][0].get("env", [])
    return NodeInfo.from_env({entry["name"]: entry.get("value", "") for entry in entries}).borrowed


def _current_size(group: Object) -> Object:
    return {
        "replicas": group.get("replicas"),
        "minReplicas": group.get("minReplicas"),
        "scaleStrategy": {"workersToDelete": list_at(group, "scaleStrategy", "workersToDelete")},
    }


def _wanted_size(group: Object, nodes: Mapping[str, Object], cluster_pods: list[Object]) -> Object:
    workers = [
        pod
        for pod in cluster_pods
        if objects.labels(pod).get(names.RAY_GROUP) == group["groupName"]
    ]
    # A worker that a drain has evicted gets no replacement. That would stay pending, and could make
    # an autoscaler add a node.
    occupied = {objects.node_of(pod) for pod in workers if not objects.is_terminating(pod)}
    eligible = {
        name
        for name, node in nodes.items()
        if _is_eligible(node, group["template"]["spec"], has_worker=name in occupied)
    }
    count = min(len(eligible), group.get("maxReplicas", len(eligible)))
    # The surplus workers are named. If only the count were lowered, KubeRay would delete arbitrary
    # workers or, under the autoscaler, none.
    pending = [pod for pod in workers if not objects.node_of(pod)]
    scheduled = [pod for pod in workers if objects.node_of(pod)]
    misplaced = [pod for pod in scheduled if objects.node_of(pod) not in eligible]
    surplus = misplaced + pending[: max(0, len(workers) - len(misplaced) - count)]
    return {
        "replicas": count,
        "minReplicas": count,  # This keeps Ray's autoscaler from removing an idle worker.
        "scaleStrategy": {"workersToDelete": sorted(map(objects.name, surplus))},
    }


def _is_eligible(node: Object, pod_spec: Object, *, has_worker: bool) -> bool:
    """Return whether a worker with this spec belongs on the node."""
    if objects.is_terminating(node) or not selectors.allows_node(pod_spec, node):
        return False
    # A worker stays on a cordoned or tainted node, to serve the requesters that are still there.
    if has_worker:
        return True
    # A group that selects its nodes is trusted to select ones with GPUs.
    has_gpus = selectors.constrains_nodes(pod_spec) or bool(
        parse_quantity(at(node, "status", "allocatable", names.GPU) or 0)
    )
    is_cordoned = disruptions.is_cordoned(node)
    return has_gpus and selectors.tolerates_taints(pod_spec, node) and not is_cordoned
