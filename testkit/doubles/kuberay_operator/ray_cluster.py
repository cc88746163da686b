"""The writes of KubeRay's RayCluster controller: Pods, their Service and Secret, and the status."""

import copy
import secrets

from k8s_bridge import names
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.objects import Object, at, list_at
from testkit.doubles.kuberay_operator.client import (
    JOB,
    ROLE,
    ROLE_BINDING,
    SERVICE,
    Client,
    condition,
    has_condition,
    owned_by,
    with_finalizer,
)

NODE_TYPE = "ray.io/node-type"
SERVE = "ray.io/serve"
_REDIS_FINALIZER = "ray.io/gcs-ft-redis-cleanup-finalizer"
_AUTOSCALER_RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
    {"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["patch"]},
    {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
]


async def reconcile(client: Client, cluster: Object) -> None:
    has_finalizer = _REDIS_FINALIZER in objects.finalizers(cluster)
    if objects.is_terminating(cluster):
        if has_finalizer:
            await _clean_up_redis(client, cluster)
    elif "gcsFaultToleranceOptions" in cluster["spec"] and not has_finalizer:
        # raycluster_controller.go@bc86bb7:204
        await client.update(kinds.RAY_CLUSTER, with_finalizer(cluster, _REDIS_FINALIZER, True))
    else:
        await _create_companions(client, cluster)
        # raycluster_controller.go@bc86bb7:317, reconcilePods
        if not pods_of(client, cluster, "head"):
            await client.create(kinds.POD, _head_pod(cluster))
        for group in list_at(cluster, "spec", "workerGroupSpecs"):
            await _reconcile_group(client, cluster, group)
        # raycluster_controller.go@bc86bb7:335, updateRayClusterStatus
        await client.update_status(kinds.RAY_CLUSTER, cluster, _status(client, cluster))


def pods_of(client: Client, cluster: Object, node_type: str) -> list[Object]:
    labels = {names.RAY_CLUSTER: objects.name(cluster), NODE_TYPE: node_type}
    return client.select(kinds.POD, labels)


def head_service_spec(cluster: Object) -> Object:
    container = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
    return {
        "selector": {names.RAY_CLUSTER: objects.name(cluster), NODE_TYPE: "head"},
        "ports": [{"name": p["name"], "port": p["containerPort"]} for p in container["ports"]],
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
    }


async def _create_companions(client: Client, cluster: Object) -> None:
    name = objects.name(cluster)
    metadata = {"metadata": owned_by(cluster, name)}
    if cluster["spec"].get("enableInTreeAutoscaling"):
        # raycluster_controller.go@bc86bb7:309, reconcileAutoscalerRole
        await client.create_if_missing(ROLE, metadata | {"rules": _AUTOSCALER_RULES})
        account = at(cluster, "spec", "headGroupSpec", "template", "spec", "serviceAccountName")
        binding = {
            "roleRef": {"kind": "Role", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": account}],
        }
        # raycluster_controller.go@bc86bb7:310, reconcileAutoscalerRoleBinding
        await client.create_if_missing(ROLE_BINDING, metadata | binding)
    if "authOptions" in cluster["spec"]:
        token = {"stringData": {"auth_token": secrets.token_hex()}}
        # raycluster_controller.go@bc86bb7:312, reconcileAuthSecret
        await client.create_if_missing(kinds.SECRET, metadata | token)
    service = {
        "metadata": owned_by(cluster, f"{name}-head-svc"),
        "spec": head_service_spec(cluster),
    }
    # raycluster_controller.go@bc86bb7:313, reconcileHeadService
    await client.create_if_missing(SERVICE, service)


async def _reconcile_group(client: Client, cluster: Object, group: Object) -> None:
    """Create and delete workers. A terminating one counts, unless `workersToDelete` names it."""
    counted = []
    for pod in pods_of(client, cluster, "worker"):
        if objects.name(pod) in list_at(group, "scaleStrategy", "workersToDelete"):
            await client.delete(kinds.POD, pod)
        elif objects.labels(pod)[names.RAY_GROUP] == group["groupName"]:
            counted.append(pod)
    missing = _desired_replicas(group) - len(counted)
    for _ in range(missing):
        await client.create(kinds.POD, _worker_pod(cluster, group))
    if missing < 0 and not cluster["spec"].get("enableInTreeAutoscaling"):
        for pod in counted[:-missing]:
            await client.delete(kinds.POD, pod)


def _desired_replicas(group: Object) -> int:
    return int(min(max(group["replicas"], group["minReplicas"]), group["maxReplicas"]))


async def _clean_up_redis(client: Client, cluster: Object) -> None:
    """Delete the Pods, run the Job that empties Redis, and then let the cluster go.

    The real operator also gives up after five minutes (raycluster_controller.go:300,1890).
    """
    heads = pods_of(client, cluster, "head")
    for pod in heads + pods_of(client, cluster, "worker"):
        await client.delete(kinds.POD, pod)  # raycluster_controller.go@bc86bb7:219,224
    if heads:
        return
    wanted = _redis_cleanup_job(cluster)
    job = client.get(JOB, objects.name(wanted))
    if not job:
        await client.create(JOB, wanted)  # raycluster_controller.go@bc86bb7:286
    elif has_condition(job, "Complete") or has_condition(job, "Failed"):
        # raycluster_controller.go@bc86bb7:260
        await client.update(kinds.RAY_CLUSTER, with_finalizer(cluster, _REDIS_FINALIZER, False))


def _redis_cleanup_job(cluster: Object) -> Object:
    """Return the Job, whose Pod is a copy of the head's (raycluster_controller.go:1811)."""
    pod = _head_pod(cluster)
    labels = pod["metadata"]["labels"] | {NODE_TYPE: "redis-cleanup"}
    container = pod["spec"]["containers"][0]
    size = {"cpu": "200m", "memory": "256Mi"}
    container |= {"resources": {"requests": size, "limits": size}}
    container |= {"livenessProbe": None, "readinessProbe": None}
    template = {
        "metadata": {"labels": labels, "annotations": objects.annotations(pod)},
        "spec": pod["spec"] | {"containers": [container], "restartPolicy": "Never"},
    }
    return {
        "metadata": owned_by(cluster, f"{objects.name(cluster)}-redis-cleanup", labels=labels),
        "spec": {"backoffLimit": 0, "activeDeadlineSeconds": 300, "template": template},
    }


def _head_pod(cluster: Object) -> Object:
    pod = _pod(cluster, cluster["spec"]["headGroupSpec"], "head")
    if cluster["spec"].get("enableInTreeAutoscaling"):
        options = cluster["spec"].get("autoscalerOptions", {})
        sidecar = {"name": "autoscaler", "image": pod["spec"]["containers"][0]["image"]}
        sidecar |= {key: options.get(key) for key in ("securityContext", "env", "resources")}
        pod["spec"]["containers"].append(sidecar)
    return pod


def _worker_pod(cluster: Object, group: Object) -> Object:
    pod = _pod(cluster, group, "worker")
    ray = pod["spec"]["containers"][0]
    inherited = {key: ray.get(key) for key in ("image", "securityContext", "env", "volumeMounts")}
    pod["spec"].setdefault("initContainers", []).append({"name": "wait-gcs-ready", **inherited})
    return pod


def _pod(cluster: Object, group: Object, node_type: str) -> Object:
    template = copy.deepcopy(group["template"])
    labels = objects.labels(template) | group.get("labels", {})
    labels |= {
        names.RAY_CLUSTER: objects.name(cluster),
        names.RAY_GROUP: group.get("groupName", "headgroup"),
        NODE_TYPE: node_type,
        "ray.io/is-ray-node": "yes",
        "app.kubernetes.io/name": "kuberay",
        "app.kubernetes.io/created-by": "kuberay-operator",
        SERVE: "true" if node_type == "worker" else "false",  # common/pod.go:840
    }
    if at(cluster, "spec", "autoscalerOptions", "version") == "v2":
        template["spec"]["restartPolicy"] = "Never"  # common/pod.go:280
    prefix = "-".join(filter(None, (objects.name(cluster), group.get("groupName"), node_type)))
    metadata = owned_by(
        cluster, generateName=f"{prefix}-", labels=labels, annotations=objects.annotations(template)
    )
    return {"metadata": metadata, "spec": template["spec"]}


def _status(client: Client, cluster: Object) -> Object:
    """Return the status (raycluster_controller.go:2005,2017-2019,2044-2060)."""
    heads, workers = pods_of(client, cluster, "head"), pods_of(client, cluster, "worker")
    desired = sum(map(_desired_replicas, list_at(cluster, "spec", "workerGroupSpecs")))
    all_ready = all(map(objects.is_ready, heads + workers))  # utils/util.go:598-601
    provisioned = all_ready or has_condition(cluster, "RayClusterProvisioned")
    status = cluster.get("status", {}) | {
        "desiredWorkerReplicas": desired,
        "readyWorkerReplicas": sum(map(objects.is_ready, workers)),
        "conditions": [
            condition("HeadPodReady", any(map(objects.is_ready, heads)), "HeadPod"),
            condition("RayClusterProvisioned", provisioned, "Pods"),
        ],
    }
    if all_ready and len(workers) == desired:
        status["state"] = "ready"
    return status
