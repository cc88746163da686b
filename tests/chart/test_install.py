"""Installs the chart on a real control plane. No operator runs: see test_upgrades.py."""

import json
import os
import re
import subprocess
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import yaml

from k8s_bridge import names
from k8s_bridge.kube import kinds, objects
from testkit.control_plane import BIN, CHART, IMAGE, MANIFESTS, kuberay_crds
from testkit.helm import EXAMPLES, Release, groups_of
from testkit.processes import FMA, ROOT, environment, wait_for
from tests.docs.pages import code_blocks

pytestmark = pytest.mark.slow

EVERYTHING = """
models: {a: org/a}
image: {tag: 1, pullSecrets: [one, two]}
kubernetes: {enabled: true, scaling_pods: {}}
workers:
  dra: {gpus: 2, claimTemplate: two, env: [{name: A, value: b}], image: registry.example/mine}
  half: {gpus: 0.5, cpu: 0.5, labels: {kai.scheduler/queue: a}, annotations: {a: b}}
  lent:
    borrowed: true
    volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
    volumeMounts: [{name: models, mountPath: /models}]
head: {podSpec: {nodeSelector: {a: b}, priorityClassName: system-cluster-critical}}
service: {type: LoadBalancer, annotations: {a: b}}
serviceAccount: {name: a-fma-controllers}
keys: {existingSecret: keys}
cache: {existingClaim: cache}
state: {existingClaim: state}
request_log: {max_age: 7d, json_lines: false}
redis: {address: "redis:6379", existingSecret: redis}
networkPolicy: {clients: [{namespaceSelector: {matchLabels: {team: a}}}]}
"""
# For each --set option, this has a pattern that its error must match.
WRONG_VALUES = {
    "image.repository=": "image.repository: is required",
    "image.repository=r.example/a:1": "/image/repository",
    "modles.a=b": "'modles' not allowed",
    "models.a=null": "models: is required",
    "models.a.gpus=1": "/models/a.*'gpus' not allowed",
    "models.a.gpu=half": "/models/a/gpu",
    "models.a.gpu=2": "models.a.gpu: no worker has that many",
    "models.a.max_wait=soon": "/models/a/max_wait",
    "models.a.args=--max-model-len 8 --served_model_name=b": "models.a.args: .*--served-model-name",
    "models.a.args={--hf-token,secret}": "models.a.args: would show",
    "models.a.env.HF_TOKEN=secret": "models.a.env.HF_TOKEN: would show",
    "models.a.env.CUDA_VISIBLE_DEVICES=0": "models.a.env.CUDA_VISIBLE_DEVICES: is set by",
    "models.a.aliases=b,models.b=org/b": "models.a.aliases: b is already a name",
    "models.a.replicas.min=2,models.a.replicas.max=1": "models.a.replicas.max: should be",
    "launchers.per_node=2": "launchers.per_node: should be 1",
    "kubernetes.engine=torch": "kubernetes.enabled: should be true",
    "kubernetes.namespace=other": "/kubernetes.*'namespace' not allowed",
    "workers.a.memory=64": "/workers/a/memory",
    "workers.a.podSpec.containers={}": "/workers/a/podSpec/containers",
    "workers.a.borrowed=true": "workers.a.borrowed: needs kubernetes.enabled",
    "workers.a.borrowed=true,kubernetes.enabled=true,autoscaling.enabled=true": "a.borrowed: cann",
    "workers.a.maxReplicas=2": "workers.a.maxReplicas: needs autoscaling.enabled",
    "workers.a.gpus=0,workers.b.gpus=1": "workers.a.gpus: .*launchers.cpu_devices",
    "workers.gateway.gpus=1": "workers.gateway: that name is taken",
    "gateway.replicas=0": "/gateway/replicas",
    "redis.address=redis://:secret@host:1": "/redis/address",
    "state.size=1Gi,state.existingClaim=a": "state.size: cannot be used with",
    "state.storageClass=fast": "state.size: is required",
    "state.size=1Gi,state.accessMode=ReadWriteOncePod": "/state/accessMode",
    "upgrade.strategy=None": "/upgrade/strategy",
    "upgrade.drainSeconds=soon": "/upgrade/drainSeconds",
    "drain.graceSeconds=0": "/drain/graceSeconds",
    "disruptionBudget.maxUnavailable=0": "/disruptionBudget/maxUnavailable",
}


def install(plane, namespace, *options, values=""):
    words = ["upgrade", "--install", "fma", CHART, "-n", namespace, "--create-namespace", IMAGE]
    return plane.helm(*words, *options, "--values=-", stdin=values)


def get(plane, namespace, *what):
    return json.loads(plane.kubectl("get", "-n", namespace, *what, "-o", "json"))


def create(plane, namespace, *manifests, dry_run="none"):
    words = ["create", "-n", namespace, "--validate=strict", f"--dry-run={dry_run}", "-f", "-"]
    return plane.kubectl(*words, stdin=yaml.safe_dump_all(manifests))


def pod(name, spec=None, **metadata):
    spec = spec or {"containers": [{"name": "a", "image": "a"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **metadata}, "spec": spec}


def add_node(plane, name, labels, cpu="64"):
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **labels}}
    status = {"allocatable": {"cpu": cpu, "memory": "1Ti", "pods": "9"}}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
    create(plane, "default", node)


def create_and_follow(plane, namespace, manifest):
    """Create a Pod, and return a function that reads it."""
    create(plane, namespace, manifest)
    return partial(plane.call, "GET", kinds.POD.path(namespace, manifest["metadata"]["name"]))


def node_of(plane, namespace, manifest):
    """Create a Pod, and return the node that the scheduler gives it, if need be at a later try."""
    read = create_and_follow(plane, namespace, manifest)
    return wait_for(lambda: objects.node_of(read()), 120)


def is_unschedulable(plane, namespace, manifest):
    """Create a Pod, and return whether the scheduler finds no node for it."""
    read = create_and_follow(plane, namespace, manifest)
    wait_for(lambda: read()["status"].get("conditions"))
    return not objects.node_of(read())


def error_from(action, *arguments, **options):
    """Return what kubectl or Helm printed when `action` failed, or "" if it worked."""
    try:
        action(*arguments, **options)
    except RuntimeError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("example", [*EXAMPLES, None], ids=lambda p: p.stem if p else "everything")
def test_it_installs_and_its_pods_are_valid_and_restricted(plane, example):
    namespace = example.stem if example else "everything"
    notes = install(plane, namespace, values=example.read_text() if example else EVERYTHING)
    assert re.search(r"\n  curl http://127.0.0.1:8000/v1/.*(\\\n.*)*\s*$", notes)
    label = "pod-security.kubernetes.io/enforce=restricted"
    plane.kubectl("label", "namespace", namespace, label)
    plane.wait_until_pods_are_admitted(namespace)
    create_root = partial(create, plane, namespace, pod("root"), dry_run="server")
    wait_for(lambda: "violates PodSecurity" in error_from(create_root))
    cluster = get(plane, namespace, "rayservice", "fma")["spec"]["rayClusterConfig"]
    templates = {name: group["template"] for name, group in groups_of(cluster).items()}
    for job in yaml.safe_load_all(plane.helm("get", "hooks", "fma", "-n", namespace)):
        if job and job["kind"] == "Job":
            template = templates[job["metadata"]["name"]] = job["spec"]["template"]
            del template["spec"]["serviceAccountName"]  # That account does not exist yet.
    pods = [pod(name, t["spec"], **t.get("metadata", {})) for name, t in templates.items()]
    create(plane, namespace, *pods, dry_run="server")
    if "kai" in namespace:
        manifests = (MANIFESTS / "requester-kai.yaml").read_text()
        create(plane, namespace, *yaml.safe_load_all(manifests), dry_run="server")


@pytest.mark.skipif(not kuberay_crds(), reason="FMA_TEST_KUBERAY_CRDS names no directory")
def test_kuberays_crd_refuses_a_field_that_it_does_not_know(plane):
    values = "{models: {a: org/a}, head: {podSpec: {nodeSelecter: {a: b}}}}"
    assert "nodeSelecter" in error_from(install, plane, "misspelt", values=values)


def test_wrong_values_fail_the_install_and_name_the_key(plane):
    def error_for(setting):
        values = "models: {a: {model: org/a}}"
        return error_from(install, plane, "wrong", f"--set={setting}", values=values)

    with ThreadPoolExecutor(2) as pool:
        errors = dict(zip(WRONG_VALUES, pool.map(error_for, WRONG_VALUES), strict=True))
    unexpected = {
        setting: error
        for setting, error in errors.items()
        if not re.search(WRONG_VALUES[setting], error)
    }
    assert unexpected == {}
    assert "not found" in error_from(get, plane, "default", "namespace", "wrong")


def test_the_manuals_commands_change_the_keys_and_an_upgrade_keeps_them(plane, tmp_path):
    def state():
        service, keys = get(plane, "fma-system", "rayservice/fma", "secret/fma-keys")["items"]
        return service["spec"]["rayClusterConfig"], keys["data"]

    install(plane, "fma-system", "--set=models.a=org/a")
    cluster, first = state()
    blocks = code_blocks(ROOT / "docs/deploy.md", "sh")
    script = "\n".join(block for block in blocks if "patch secret fma-keys" in block)
    path = os.pathsep.join([str(FMA.parent), str(BIN), os.defpath])
    env = environment(KUBECONFIG=str(plane.admin), KUBECACHEDIR=str(tmp_path), PATH=path)
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=env, cwd=tmp_path, check=True)
    _, changed = state()
    assert changed["api-key"] != first["api-key"]
    assert changed["admin-key"] == first["admin-key"]
    assert b64decode(changed["keys.yaml"]) == (tmp_path / "keys.yaml").read_bytes()
    install(plane, "fma-system", "--set=models.b=org/b")
    assert state() == (cluster, changed)


def test_the_heads_that_share_a_volume_share_a_node_and_the_volume_outlives_the_release(plane):
    own_term = {"topologyKey": "pool", "labelSelector": {"matchLabels": {"fma-ray/role": "head"}}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [own_term]}}
    values = {"models": {"a": "org/a"}, "state": {"size": "2Gi"}}
    values["head"] = {"podSpec": {"affinity": affinity, "nodeSelector": {"pool": "heads"}}}
    install(plane, "kept", values=yaml.safe_dump(values))
    cluster = get(plane, "kept", "rayservice", "fma")["spec"]["rayClusterConfig"]
    head = cluster["headGroupSpec"]["template"]
    volumes = {volume["name"]: volume for volume in head["spec"]["volumes"]}
    assert volumes["state"].pop("persistentVolumeClaim") == {"claimName": "fma-state"}
    volumes["state"]["emptyDir"] = {}  # Nothing here would provide the volume.
    assert own_term in next(iter(head["spec"]["affinity"]["podAffinity"].values()))
    for name in ("one", "two"):
        add_node(plane, name, {"pool": "heads"}, cpu="4")  # This is enough for two heads.
    plane.wait_until_pods_are_admitted("kept")
    old, new, third = (
        pod(name, head["spec"], labels=head["metadata"]["labels"])
        for name in ("old", "new", "third")
    )
    assert node_of(plane, "kept", old) == node_of(plane, "kept", new) in ("one", "two")
    assert is_unschedulable(plane, "kept", third)

    claim = get(plane, "kept", "pvc", "fma-state")
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    plane.helm("uninstall", "fma", "-n", "kept")
    no_finalizers = ("--type=merge", "-p", '{"metadata": {"finalizers": null}}')
    plane.kubectl("patch", "rayservice/fma", "-n", "kept", *no_finalizers)  # As KubeRay would.
    install(plane, "kept", values=yaml.safe_dump(values))
    assert get(plane, "kept", "pvc", "fma-state")["metadata"]["uid"] == claim["metadata"]["uid"]


def test_a_borrowed_groups_workers_get_a_node_each_beside_the_next_clusters(plane):
    for name, gpus in (("with-gpus", "true"), ("without", "false")):
        add_node(plane, name, {"nvidia.com/gpu.present": gpus})
    release = Release(
        values={"kubernetes": {"enabled": True}, "workers": {"a": {"borrowed": True}}}
    )
    template = release.groups["a"]["template"]

    def worker(name, cluster):
        labels = template["metadata"]["labels"] | {"ray.io/cluster": cluster}
        return pod(name, template["spec"], labels=labels)

    assert node_of(plane, "default", worker("first", "old")) == "with-gpus"
    assert is_unschedulable(plane, "default", worker("second", "old"))
    assert node_of(plane, "default", worker("next", "new")) == "with-gpus"


def test_the_policy_guards_only_its_own_namespace(plane):
    install(plane, "bridged", "--set=kubernetes.enabled=true")
    second = ["install", "second", CHART, "-n", "bridged", IMAGE, "--set=kubernetes.enabled=true"]
    assert "fma-ray-bridge" in error_from(plane.helm, *second)
    provider = pod("provider", labels={names.ENGINE: "a"}, finalizers=[names.PROVIDER_FINALIZER])
    wait_for(
        lambda: "only fma-ray" in error_from(create, plane, "bridged", provider, dry_run="server")
    )
    create(plane, "default", provider, dry_run="server")
