"""Fractions, DRA and scaling Pods, on the real control plane but without KAI Scheduler itself."""

import asyncio
from dataclasses import replace
from fractions import Fraction

import pytest

from fma_ray import devices
from fma_ray.cli.report import render
from fma_ray.cli.terminal import out
from fma_ray.launcher.launcher import Launcher
from k8s_bridge import names
from k8s_bridge.kube import kinds
from k8s_bridge.kube.objects import annotations, labels, name, uid
from k8s_bridge.sharing import scaling_pods
from testkit.doubles import ledger
from testkit.doubles.nvml import pynvml
from testkit.dual_pods.namespace import SERVER_PATCH, errors_of
from testkit.dual_pods.servers import in_process_server
from testkit.processes import environment

pytestmark = pytest.mark.slow

GPU_MEMORY_LABEL = {"nvidia.com/gpu.memory": "24576"}
NVIDIA_PREFIX = "nvidia.com/container.inference-server."
DEVICE_CLASS = kinds.Kind("resource.k8s.io/v1", "deviceclasses", namespaced=False)
CLAIM_TEMPLATE = kinds.Kind("resource.k8s.io/v1", "resourceclaimtemplates")


def nvidia_annotations(pod):
    return {key: value for key, value in annotations(pod).items() if "nvidia" in key}


async def test_two_halves_are_awake_on_one_gpu_each_sized_to_its_half(kube, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("GPU_LEDGER", str(tmp_path))
    node = f"{kube.name}-gpu"
    [gpu] = devices.find_gpus(["0"])
    await kube.kubelet.add_node(node, [gpu.id], {"test": kube.name, **GPU_MEMORY_LABEL})
    settings = {"engine": ledger.PATH, "fraction_annotations": "cdi"}
    async with in_process_server(kube, tmp_path, kubernetes=settings) as fma:
        env = environment(FMA_NODE_NAME=node, FMA_BORROWED_GPUS="true")
        launcher = Launcher(fma.config, [gpu], address="127.0.0.1", env=env, log_directory=tmp_path)
        fma.add_launcher(node, launcher=launcher)
        await kube.create_config("a")
        limit = {"kai.scheduler/container.inference-server.gpu-memory.portion.limit": "0.75"}
        halves = {
            "x": {"gpu-fraction": "0.5", **limit},
            "y": {f"{NVIDIA_PREFIX}gpu-memory.request": "12Gi"},
        }
        for requester, fraction in halves.items():
            await kube.create_requester(requester, {names.CONFIG: "a", **fraction}, gpus=0)
        x, first = await kube.wait_for_pair("x")
        y, second = await kube.wait_for_pair("y")
        for provider in (first, second):
            spec = (await kube.ask(provider, echo=True)).json()["spec"]
            # Sleepers keep 4 of the 24 GiB, and 1 GiB of each half is the CUDA context.
            assert spec["memory_fraction"] == pytest.approx(((24 - 4) / 2 - 1) / 24)
        assert nvidia_annotations(first) == {
            f"{NVIDIA_PREFIX}gpu-memory.request": "12Gi",
            f"{NVIDIA_PREFIX}gpu-memory.limit": "18Gi",
            f"{NVIDIA_PREFIX}gpus.devices": f"k8s.device-plugin.nvidia.com/gpu={gpu.id}",
        }

        await kube.create_requester("z", {names.CONFIG: "a", "gpu-memory": "6144"}, gpus=0)
        await kube.wait_for_error("z", "other requesters hold 100% of it, and it needs 25%")
        await fma.kill_bridge()
        await fma.restart_controller()
        fma.start_bridge()
        await kube.delete(x)
        _, quarter = await kube.wait_for_pair("z")
        assert uid(quarter) != uid(first)  # That one was sized for a half.
        undisturbed, _ = await kube.wait_for_pair("y")
        assert uid(undisturbed) == uid(y)
        await kube.until(lambda: len(kube.providers(sleeping=True)) == 1)


async def test_both_kinds_of_provider_share_a_gpu_with_no_annotations_by_default(kube, tmp_path):
    async with in_process_server(kube, tmp_path) as fma:
        fma.add_launcher(await kube.add_node(labels=GPU_MEMORY_LABEL))
        await kube.create_config("a")
        half = {"gpu-fraction": "0.5"}
        await kube.create_requester("direct", {names.PATCH: SERVER_PATCH, **half}, gpus=0)
        await kube.create_requester("backed", {names.CONFIG: "a", **half}, gpus=0)
        providers = [(await kube.wait_for_pair(requester))[1] for requester in ("direct", "backed")]
        assert len({annotations(provider)[names.ACCELERATORS] for provider in providers}) == 1
        assert not any(map(nvidia_annotations, providers))
        await kube.create_requester("late", {names.CONFIG: "a", "gpu-fraction": "0.1"}, gpus=0)
        await kube.wait_for_error("late", "other requesters hold 100% of it")


async def test_a_missing_or_bad_memory_label_is_named_until_it_is_fixed(kube, fma, node):
    await kube.create_config("a")
    await kube.create_requester("half", {names.CONFIG: "a", "gpu-fraction": "0.5"}, gpus=0)
    await kube.wait_for_error("half", f"the node {node} lacks the label nvidia.com/gpu.memory")
    await kube.patch(kinds.NODE, node, metadata={"labels": dict.fromkeys(GPU_MEMORY_LABEL, "NaN")})
    await kube.wait_for_error("half", f"nvidia.com/gpu.memory of the node {node}: 'NaN' should be")
    await kube.patch(kinds.NODE, node, metadata={"labels": GPU_MEMORY_LABEL})
    assert errors_of((await kube.wait_for_pair("half"))[0]) == []


async def publish_dra_gpus(kube, node, driver):
    """Do what a DRA driver does: list the node's two GPUs in a slice, and give them a class."""
    listed = [
        {
            "name": f"gpu-{device.index}",
            "attributes": {"uuid": {"string": device.id}, "type": {"string": "gpu"}},
            "capacity": {"memory": {"value": "40Gi"}},
        }
        for device in devices.cpu_slots(2, node)
    ]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": listed}
    await kube.create(kinds.RESOURCE_SLICE, node, spec=spec)
    selector = {"cel": {"expression": f"device.driver == '{driver}'"}}
    await kube.create(DEVICE_CLASS, driver, spec={"selectors": [selector]})


@pytest.fixture
async def dra_driver(kube, node):
    """The name of a DRA driver, and of its DeviceClass, that has the GPUs of `node`."""
    driver = f"gpu.{kube.name}.example"
    await publish_dra_gpus(kube, node, driver)
    yield driver
    # A ResourceSlice is cluster-wide, so other tests' bridges would see it.
    await kube.api.call("DELETE", kinds.RESOURCE_SLICE, node)


async def test_pods_on_one_resource_claim_divide_its_gpu_and_count_once(
    kube, fma, node, dra_driver
):
    request = {"name": "gpu", "exactly": {"deviceClassName": dra_driver}}
    one_gpu = {"devices": {"requests": [request]}}
    await kube.create(kinds.RESOURCE_CLAIM, "shared", spec=one_gpu)
    await kube.create(CLAIM_TEMPLATE, "own", spec={"spec": one_gpu})
    await kube.create_config("a")
    await kube.create_config("small", options="--model small --gpu-memory-utilization 0.25")

    async def requester(pod, extra_annotations, **source):
        claims = [{"name": "gpu", **(source or {"resourceClaimName": "shared"})}]
        given = {names.CONFIG: "a", **extra_annotations}
        return await kube.create_requester(pod, given, gpus=0, resourceClaims=claims)

    async def wait_for_ledger(used, *holders):
        async def reached():
            nodes = (await fma.controller.admin.status()).nodes
            found = [(n.gpus, n.used, sorted(n.holders.values())) for n in nodes if n.name == node]
            return found == [(2, used, list(holders))]

        await kube.until(reached)

    x = await requester("x", {"gpu-memory": "30720"})
    y = await requester("y", {names.CONFIG: "small"})
    gpus = {annotations((await kube.wait_for_pair(pod))[1])[names.ACCELERATORS] for pod in "xy"}
    shares = [e.share for e in (await fma.controller.admin.status()).launchers[0].engines]
    assert (len(gpus), sorted(map(Fraction, shares))) == (1, [Fraction(1, 4), Fraction(3, 4)])
    await wait_for_ledger(1, ["x", "y"])
    with out.capture() as shown:
        out.print(render(await fma.controller.admin.status()), width=200)
    assert f"Node {node} has 1 of 2 GPUs in use; x, y share cpu-" in shown.get()

    z = await requester("z", {"gpu-fraction": "0.5"})
    await kube.wait_for_error("z", "it does not fit on cpu-")
    await requester("w", {}, resourceClaimTemplateName="own")
    assert annotations((await kube.wait_for_pair("w"))[1])[names.ACCELERATORS] not in gpus
    await requester("v", {}, resourceClaimTemplateName="own")
    await kube.wait_for_error("v", "enough free GPUs for its ResourceClaims, which need 1")
    await kube.delete(kube.pods["v"])
    for pod in (x, y):
        await kube.delete(pod)
    await kube.wait_for_pair("z")
    await wait_for_ledger(2, ["w"], ["z"])
    await kube.delete(z)
    await wait_for_ledger(1, ["w"])


async def test_a_cluster_without_the_dra_api_works_and_says_nothing_of_it(
    kube, tmp_path, monkeypatch
):
    for kind in ("RESOURCE_CLAIM", "RESOURCE_SLICE"):  # The API server has no version v0.
        unserved = replace(getattr(kinds, kind), api_version="resource.k8s.io/v0")
        monkeypatch.setattr(kinds, kind, unserved)
    async with in_process_server(kube, tmp_path) as fma:
        fma.add_launcher(await kube.add_node())
        await kube.create_config("a")
        await kube.create_replica_set("a")
        await kube.wait_for_pair("a")
        status = await fma.controller.admin.status()
        assert (status.notes, status.nodes) == ([], [])


async def test_scaling_pods_appear_for_another_namespaces_pods_while_they_wait(
    plane, kube, tmp_path, monkeypatch
):
    monkeypatch.setattr(scaling_pods, "COOLDOWN_S", 2)
    await asyncio.to_thread(plane.apply_rbac, kube.name, "--set-json=kubernetes.scaling_pods={}")
    elsewhere = kinds.Kind("v1", "namespaces/default/pods", namespaced=False)

    async def create_pending(pod, fraction):
        """Create a Pod in another namespace, and report it unschedulable as KAI would."""
        given = {"gpu-fraction": fraction}
        template = kube.requester_template(pod, given, gpus=0, schedulerName="kai-scheduler")
        await kube.create(elsewhere, pod, **template)
        status = {"conditions": [scaling_pods.UNSCHEDULABLE]}
        await kube.patch(elsewhere, f"{pod}/status", status=status)

    def sources():
        return sorted(
            labels(p)["shared-gpu-pod-name"]
            for p in kube.pods.values()
            if names.SCALING_FOR in labels(p)
        )

    # This Pod has the label of KAI's own scaling Pods, and the bridge must leave it alone.
    template = kube.requester_template("theirs", {})
    template["metadata"] = {"labels": {"app": "scaling-pod"}}
    theirs = await kube.create(kinds.POD, "theirs", **template)
    async with in_process_server(kube, tmp_path, kubernetes={"scaling_pods": {}}):
        for pod in "abc":
            await create_pending(pod, "0.6")
        await create_pending("d", "0.4")
        await kube.until(lambda: sources() == ["a", "b", "c"])
        await kube.api.call("DELETE", elsewhere, "a")
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": "b"},
            "target": {"name": "any"},
        }
        await kube.api.call("POST", elsewhere, "b/binding", binding)
        await kube.until(lambda: sources() == ["c"])
        await create_pending("e", "0.9")
        await kube.until(lambda: len(sources()) == 2)
        # A node arrives for e, but KAI does not use it. Only the newcomer gets a scaling Pod then.
        monkeypatch.setattr(scaling_pods, "COOLDOWN_S", 0)
        await kube.api.call("DELETE", elsewhere, "c")
        await kube.api.call("DELETE", elsewhere, "d")
        await kube.until(lambda: sources() == ["e"])
        [placed] = [pod for pod in kube.pods.values() if names.SCALING_FOR in labels(pod)]
        binding["metadata"] = {"name": name(placed)}
        binding["target"] = {"name": await kube.add_node(labels={"test": "not-selected"})}
        await kube.api.call("POST", kinds.POD, f"{name(placed)}/binding", binding)
        await kube.wait_until_gone(placed)
        await create_pending("f", "0.9")
        await kube.until(lambda: sources() == ["f"])
        for pod in "ef":
            await kube.api.call("DELETE", elsewhere, pod)
        await kube.until(lambda: list(kube.pods) == [name(theirs)])
