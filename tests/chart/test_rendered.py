"""What the chart renders lets a release be upgraded, drained and confined.

test_values.py checks how values reach fma-ray, and the other files run the chart.
"""

import os
import shutil
import signal
import subprocess

import pytest
import yaml

from fma_ray.config.loader import from_text
from k8s_bridge import names
from k8s_bridge.kube.selectors import matches
from testkit.control_plane import CHART, IMAGE, run
from testkit.helm import Release
from testkit.processes import ROOT, wait_for

pytestmark = pytest.mark.slow

PLAIN = {"models": {"a": "org/a"}}
FULL = PLAIN | {
    "image": {"pullSecrets": ["registry"]},
    "kubernetes": {"enabled": True},
    "workers": {
        "three": {"replicas": 3, "podSpec": {"terminationGracePeriodSeconds": 900}},
        "lent": {"borrowed": True},
        "half": {"gpus": 0.5, "replicas": 2, "labels": {"kai.scheduler/queue": "team"}},
        "own": {"image": "registry.example/own", "podSpec": {"securityContext": {"fsGroup": 7}}},
    },
    "gateway": {"replicas": 3},
    "serviceAccount": {"name": "a-fma-controllers"},
    "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
    "state": {"size": "2Gi"},
    "redis": {"address": "redis:6379"},
    "upgrade": {"waitSeconds": 60, "attempt": 4},
}
CLUSTER_AUTOSCALER = "cluster-autoscaler.kubernetes.io/"


@pytest.fixture(scope="module")
def plain():
    return Release(values=PLAIN)


@pytest.fixture(scope="module")
def full():
    return Release(values=FULL)


def ids_by_pod(release):
    """Return the user and group ids that each Pod names, at any level."""
    pods = {group: release.pod(group) for group in release.groups}
    pods |= {name: job["spec"]["template"]["spec"] for name, job in release.all("Job").items()}
    return {
        name: {
            key: value
            for holder in (pod, *pod["containers"])
            for key, value in holder.get("securityContext", {}).items()
            if key in ("runAsUser", "runAsGroup", "fsGroup")
        }
        for name, pod in pods.items()
    }


def admits(release, target, source, port, namespace="fma-system"):
    """Return whether the release's NetworkPolicies let one Pod reach another, by their labels."""

    def is_peer(peer):
        if "namespaceSelector" in peer:
            in_scope = matches(peer["namespaceSelector"], {"name": namespace})
        else:
            in_scope = namespace == "fma-system"
        return in_scope and matches(peer.get("podSelector", {}), source)

    policies = [policy["spec"] for policy in release.all("NetworkPolicy").values()]
    applying = [policy for policy in policies if matches(policy["podSelector"], target)]
    return not applying or any(
        ("from" not in rule or any(map(is_peer, rule["from"])))
        and ("ports" not in rule or {"port": port} in rule["ports"])
        for policy in applying
        for rule in policy["ingress"]
    )


def test_every_pod_but_the_head_is_ready_when_its_gateway_answers(full):
    for group in full.groups.keys() - {"headgroup"}:
        [container] = full.pod(group)["containers"]
        assert "readinessGates" not in full.pod(group)
        assert container["readinessProbe"]["httpGet"] == {"path": "/-/healthz", "port": 8000}
        assert {"name": "serve", "containerPort": 8000} in container["ports"]
        assert full.groups[group]["labels"] == {"fma-ray/gateway-port": "8000"}
    assert full.order["expected_workers"] == {"three": 3, "half": 2, "own": 1}


def test_every_pod_drains_and_the_head_outlasts_the_others(plain, full):
    def drain(release, group):
        pod = release.pod(group)
        command = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
        return pod["terminationGracePeriodSeconds"], " ".join(command)

    assert drain(plain, "gpu") == drain(full, "gateway") == (600, "fma prestop --grace-period 600")
    assert drain(plain, "headgroup") == (615, "fma prestop --grace-period 615 --cluster")
    assert drain(full, "three") == (900, "fma prestop --grace-period 900")
    assert drain(full, "headgroup") == (915, "fma prestop --grace-period 915")
    assert plain.spec["rayClusterDeletionDelaySeconds"] == 5
    for group in full.groups:  # Ray's own drain would follow ours.
        assert full.env(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == "0"


def test_a_budget_lets_one_pod_of_each_group_go(plain, full):
    def kept(release):
        budgets = [budget["spec"] for budget in release.all("PodDisruptionBudget").values()]
        assert {budget["unhealthyPodEvictionPolicy"] for budget in budgets} == {"AlwaysAllow"}
        return {
            group: [
                budget["minAvailable"]
                for budget in budgets
                if matches(budget["selector"], release.labels(group))
            ]
            for group in release.groups
        }

    assert kept(plain) == {"headgroup": [], "gpu": [0]}
    unguarded = {"headgroup": [], "lent": []}
    assert kept(full) == unguarded | {"three": [2], "half": [1], "own": [0], "gateway": [1]}


def test_the_cluster_autoscaler_may_evict_any_pod_but_a_head_without_redis(plain, full):
    def having(release, name):
        key = CLUSTER_AUTOSCALER + name
        return {group for group in release.groups if release.annotations(group).get(key) == "true"}

    assert having(plain, "safe-to-evict") == {"gpu"}
    assert having(full, "safe-to-evict") == set(full.groups)
    assert having(full, "daemonset-pod") == having(full, "enable-ds-eviction") == {"lent"}


def test_a_pod_names_ids_only_for_a_volume_or_an_image_that_needs_them(plain, full):
    assert not any(ids_by_pod(plain).values())
    assert {name: ids for name, ids in ids_by_pod(full).items() if ids} == {
        "headgroup": {"fsGroup": 1000},
        "own": {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 7},
    }


def test_on_openshift_a_pod_names_only_the_ids_that_the_values_give():
    release = Release("--api-versions=security.openshift.io/v1", values=FULL)
    named = {name: ids for name, ids in ids_by_pod(release).items() if ids}
    assert named == {"own": {"fsGroup": 7}}
    assert all(release.env(group)["USER"] for group in release.groups)


def test_kai_schedules_each_fractional_worker_alone(full):
    under_kai = [group for group in full.groups if "schedulerName" in full.pod(group)]
    assert under_kai == ["half"]
    assert full.annotations("half")["kai.scheduler/skip-podgrouper"] == "true"
    pod_group = full.one("PodGroup", full.annotations("half")["pod-group-name"])
    assert pod_group["spec"] == {"minMember": 1, "queue": "team", "priorityClassName": "train"}


def test_kuberay_has_no_reason_to_write_the_rayservice_or_to_change_the_services_type(full):
    assert full.one("RayService")["metadata"]["finalizers"] == ["ray.io/rayservice-finalizer"]
    service, template = full.one("Service"), full.spec["serveService"]
    assert service["metadata"]["name"] == template["metadata"]["name"] == "fma-ray-serve-svc"
    assert service["metadata"]["annotations"] == {"internal": "true"}
    assert template["metadata"]["annotations"] == {"internal": "true"}
    assert service["spec"] == template["spec"]
    assert service["spec"]["type"] == "LoadBalancer"
    assert "selector" not in service["spec"]  # KubeRay sets it, and Helm must not undo that.


def test_only_a_load_balancer_with_annotations_needs_a_cluster_wide_policy(plain, full):
    assert "fma-ray-serve-svc.fma-system" in full.all("ValidatingAdmissionPolicyBinding")
    declined = Release(values=PLAIN | {"service": FULL["service"] | {"admissionPolicy": False}})
    assert not plain.all("ValidatingAdmissionPolicy") | declined.all("ValidatingAdmissionPolicy")


def test_the_rayservice_has_no_empty_map_or_list_for_an_upgrade_to_turn_into_null(plain):
    def empty_paths(value, path):
        if not isinstance(value, dict | list):
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        found = [each for key, item in items for each in empty_paths(item, f"{path}.{key}")]
        return found if value else [path]

    assert [path for path in empty_paths(plain.spec, "") if not path.endswith("emptyDir")] == []


def test_the_head_can_start_after_an_uninstall_so_that_kuberay_cleans_redis(plain, full):
    def kept(release):
        return {
            (obj["kind"], obj["metadata"]["name"])
            for obj in release.objects
            if obj["metadata"].get("annotations", {}).get("helm.sh/resource-policy") == "keep"
        }

    head = full.pod("headgroup")
    needed = {("ServiceAccount", head["serviceAccountName"])}
    for volume in head["volumes"]:
        match volume:
            case {"configMap": {"name": name}}:
                needed.add(("ConfigMap", name))
            case {"persistentVolumeClaim": {"claimName": name}}:
                needed.add(("PersistentVolumeClaim", name))
            case {"secret": {"secretName": name, "optional": False}}:
                needed.add(("Secret", name))
    assert needed == kept(full)
    assert kept(plain) == set()
    patience = full.one("RayService")["metadata"]["annotations"]["ray.io/gcs-ft-deletion-timeout"]
    assert patience == str(head["terminationGracePeriodSeconds"] + 300)


def test_only_the_namespace_reaches_providers_unless_the_values_list_other_peers(full):
    provider, head = {names.ENGINE: "1"}, full.labels("headgroup")
    assert admits(full, provider, {"app": "endpoint-picker"}, "http")
    assert not admits(full, provider, head, "http", namespace="other")
    peers = [{"namespaceSelector": {"matchLabels": {"name": "mesh"}}}]
    listed = Release(values=FULL | {"networkPolicy": {"providerClients": peers}})
    assert admits(listed, provider, {}, 8005, namespace="mesh")
    assert admits(listed, provider, head, 8005)
    assert not admits(listed, provider, {"app": "endpoint-picker"}, "http")


def test_clients_reach_a_workers_gateway_and_only_providers_its_engines(full):
    worker = full.labels("three")
    assert admits(full, worker, {}, "serve", namespace="other")
    assert admits(full, worker, {names.ENGINE: "1"}, 41234)
    assert not admits(full, worker, {}, 41234)


def test_the_bridge_gets_its_account_the_pull_secrets_and_a_long_lease_with_redis(full):
    account = full.pod("headgroup")["serviceAccountName"]
    assert account == "a-fma-controllers"
    for binding in (full.one("RoleBinding", "fma-ray-bridge"), full.one("ClusterRoleBinding")):
        assert [subject["name"] for subject in binding["subjects"]] == [account]
    policy = full.one("ValidatingAdmissionPolicy", "fma-ray-bridge-fma-system")
    [exemption] = policy["spec"]["matchConditions"]
    assert exemption["expression"].endswith(f"':{account}'")
    settings = from_text(full.order["config"]).kubernetes
    assert (settings.image_pull_secrets, settings.lease_duration) == (["registry"], 180)


def test_only_the_charts_own_keys_are_set_aside_for_a_rollback():
    def rollback_jobs(**keys):
        release = Release("--api-versions=ray.io/v1", values=PLAIN | {"keys": keys})
        return {
            job["metadata"]["annotations"]["helm.sh/hook"]: container["command"][-1]
            for job in release.all("Job").values()
            for container in job["spec"]["template"]["spec"]["containers"]
            if "keep-keys" in container["command"]
        }

    assert rollback_jobs() == {"pre-rollback": "fma-system", "post-rollback": "--restore"}
    assert rollback_jobs(existingSecret="mine") == {}


def test_a_hook_runs_where_the_head_may_and_gets_its_pull_secrets():
    preferred = [{"weight": 1, "preference": {}}]
    place = {
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        },
    }
    jobs = Release(values=FULL | {"head": {"podSpec": place}}).all("Job")
    assert jobs.keys() == {"fma-ray-resize", "fma-ray-wait", "fma-ray-uninstall"}
    for job in jobs.values():
        pod = job["spec"]["template"]
        assert pod["spec"].items() >= (place | {"imagePullSecrets": [{"name": "registry"}]}).items()
        assert pod["metadata"]["labels"] == {"fma-ray/role": "hook"}


def test_a_tool_that_only_renders_can_wait_and_retry(plain, full):
    assert (plain.order["attempt"], full.order["attempt"]) == (1, 5)
    assert "fma-ray-wait" not in plain.all("Job")
    job = full.one("Job", "fma-ray-wait")
    assert job["spec"]["backoffLimit"] == 0
    command = job["spec"]["template"]["spec"]["containers"][0]["command"]
    assert command == ["fma", "wait", "fma-ray", "--namespace=fma-system", "--timeout=60"]


def test_rays_autoscaler_is_started_again_and_its_container_ends_with_the_pod(tmp_path):
    release = Release(values=PLAIN | {"autoscaling": {"enabled": True}})
    options = release.cluster["autoscalerOptions"]
    assert options["resources"]["limits"] == {"memory": "1Gi"}
    assert options["version"] == "v2"
    (tmp_path / "sleep").symlink_to(shutil.which("true"))
    env = {"PATH": f"{tmp_path}:{os.defpath}", "KUBERAY_GEN_AUTOSCALER_START_CMD": "mktemp -p ."}
    command = ["/bin/bash", "-c", "--", *options["args"]]  # KubeRay's command, and our arguments.
    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.DEVNULL) as sidecar:
        try:
            wait_for(lambda: len(list(tmp_path.glob("tmp.*"))) > 1)
            sidecar.send_signal(signal.SIGTERM)
            assert sidecar.wait(30) == 0
        finally:
            sidecar.kill()


def test_the_released_defaults_render_as_todays_do(tmp_path):
    """`helm upgrade --reuse-values` replaces the chart's defaults with those of the old chart."""
    old = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(ROOT / "tests/config/released/chart-defaults.yaml", old / "values.yaml")
    values = yaml.safe_load((ROOT / "tests/config/released/chart/gpu-pool.yaml").read_text())
    values |= {"keys": {"existingSecret": "a"}, "upgrade": {"drainSeconds": 30}}
    values |= {"kubernetes": {"enabled": True}}
    options = {"stdin": yaml.safe_dump(values), "KUBECONFIG": os.devnull}
    then, now = (run("helm", "template", "a", c, IMAGE, "-f-", **options) for c in (old, CHART))
    assert then == now
