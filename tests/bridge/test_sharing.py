"""Fractions, DRA and scaling Pods, on the real control plane. Nothing here is KAI itself."""

import asyncio
from fractions import Fraction

import pytest

from fma_ray import devices
from fma_ray.cli.report import render
from fma_ray.cli.terminal import out
from fma_ray.launcher.launcher import Launcher
from k8s_bridge import kinds, names
from k8s_bridge.objects import annotations, labels, name, uid
from k8s_bridge.sharing import scaling_pods
from testkit.doubles import ledger
from testkit.doubles.nvml import pynvml
from testkit.dual_pods import PATCH, errors_of, platform
from testkit.processes import environment

pytestmark = pytest.mark.slow

GIB = 2**30
CARD = {"nvidia.com/gpu.memory": "24576"}
KEY = "nvidia.com/container.inference-server."
DEVICE_CLASS = kinds.Kind("resource.k8s.io/v1", "deviceclasses", namespaced=False)
CLAIM_TEMPLATE = kinds.Kind("resource.k8s.io/v1", "resourceclaimtemplates")


async def test_two_halves_are_awake_on_one_gpu_each_sized_to_its_half(k, tmp_path, monkeypatch):
    """With a double for NVML."""
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("GPU_LEDGER", str(tmp_path))
    node, [gpu] = f"{k.name}-gpu", devices.find_gpus(["0"])
    await k.kubelet.add_node(node, [gpu.id], {"test": k.name, **CARD})
    settings = {"engine": ledger.PATH, "fraction_annotations": "cdi"}
    async with platform(k, tmp_path, kubernetes=settings) as fma:
        env = environment(FMA_NODE_NAME=node, FMA_BORROWED_GPUS="true")
        fma.add_launcher(
            node,
            host=Launcher(fma.config, [gpu], address="127.0.0.1", env=env, log_folder=tmp_path),
        )
        await k.config("a")
        limit = {"kai.scheduler/container.inference-server.gpu-memory.portion.limit": "0.75"}
        halves = {"x": {"gpu-fraction": "0.5", **limit}, "y": {f"{KEY}gpu-memory.request": "12Gi"}}
        for requester, notes in halves.items():
            await k.requester(requester, {names.CONFIG: "a", **notes}, gpus=0)
        (x, first), (y, second) = await k.pair("x"), await k.pair("y")
        for provider in (first, second):
            spec = (await k.ask(provider, echo=True)).json()["spec"]
            assert spec["memory_fraction"] == pytest.approx(((24 - 4) / 2 - 1) / 24)
        assert {key: value for key, value in annotations(first).items() if key.startswith(KEY)} == {
            f"{KEY}gpu-memory.request": "12Gi",
            f"{KEY}gpu-memory.limit": "18Gi",
            f"{KEY}gpus.devices": f"k8s.device-plugin.nvidia.com/gpu={gpu.id}",
        }

        await k.requester("z", {names.CONFIG: "a", "gpu-memory": "6144"}, gpus=0)
        await k.error("z", "other requesters hold 100% of it, and it needs 25%")
        await fma.kill_bridge()
        await fma.restart_controller()
        fma.start_bridge()
        await k.delete(x)
        _, quarter = await k.pair("z")
        assert uid(quarter) != uid(first)  # That one was sized for a half.
        assert (uid((await k.pair("y"))[0]), len(k.providers(sleeping=True))) == (uid(y), 1)


async def test_a_direct_provider_and_an_engine_share_a_gpu_and_carry_no_annotations_unasked(
    k, tmp_path
):
    async with platform(k, tmp_path) as fma:
        fma.add_launcher(await k.add_node(labels=CARD))
        await k.config("a")
        patch = PATCH.replace("set: null, ", "")
        await k.requester("own", {names.PATCH: patch, "gpu-fraction": "0.5"}, gpus=0)
        await k.requester("ours", {names.CONFIG: "a", "gpu-fraction": "0.5"}, gpus=0)
        providers = [(await k.pair(requester))[1] for requester in ("own", "ours")]
        assert len({annotations(provider)[names.ACCELERATORS] for provider in providers}) == 1
        assert not [
            key for provider in providers for key in annotations(provider) if "nvidia" in key
        ]
        await k.requester("late", {names.CONFIG: "a", "gpu-fraction": "0.1"}, gpus=0)
        await k.error("late", "other requesters hold 100% of it")


async def test_a_missing_or_bad_memory_label_is_named_until_it_is_mended(k, fma):
    await k.config("a")
    await k.requester("half", {names.CONFIG: "a", "gpu-fraction": "0.5"}, gpus=0)
    await k.error("half", f"the node {fma.node} lacks the label nvidia.com/gpu.memory")
    await k.patch(kinds.NODE, fma.node, metadata={"labels": dict.fromkeys(CARD, "NaN")})
    await k.error("half", f"nvidia.com/gpu.memory of the node {fma.node}: 'NaN' should be")
    await k.patch(kinds.NODE, fma.node, metadata={"labels": CARD})
    assert errors_of((await k.pair("half"))[0]) == []


async def test_pods_on_one_resource_claim_divide_its_gpu_and_count_once(k, fma):
    driver, node = f"gpu.{k.name}.example", fma.node
    listed = [
        {
            "name": f"gpu-{device.index}",
            "attributes": {"uuid": {"string": device.id}, "type": {"string": "gpu"}},
            "capacity": {"memory": {"value": "40Gi"}},
        }
        for device in devices.cpu_slots(2, node)
    ]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    await k.create(
        kinds.RESOURCE_SLICE,
        node,
        spec={"driver": driver, "nodeName": node, "pool": pool, "devices": listed},
    )
    await k.create(
        DEVICE_CLASS,
        driver,
        spec={"selectors": [{"cel": {"expression": f"device.driver == '{driver}'"}}]},
    )
    one_gpu = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": driver}}]}}
    await k.create(kinds.RESOURCE_CLAIM, "shared", spec=one_gpu)
    await k.create(CLAIM_TEMPLATE, "own", spec={"spec": one_gpu})
    await k.config("a")
    await k.config("small", options="--model small --gpu-memory-utilization 0.25")

    async def requester(pod, notes, **source):
        claims = [{"name": "gpu", **(source or {"resourceClaimName": "shared"})}]
        return await k.requester(pod, {names.CONFIG: "a", **notes}, gpus=0, resourceClaims=claims)

    async def books_are(used, *holders):
        async def reached():
            [books] = [n for n in (await fma.controller.admin.status()).nodes if n.name == node]
            return (books.gpus, books.used, sorted(books.holders.values())) == (
                2,
                used,
                list(holders),
            )

        await k.until(reached)

    x, y = (
        await requester("x", {"gpu-memory": "30720"}),
        await requester("y", {names.CONFIG: "small"}),
    )
    gpus = {annotations((await k.pair(pod))[1])[names.ACCELERATORS] for pod in "xy"}
    shares = [e.share for e in (await fma.controller.admin.status()).launchers[0].engines]
    assert (len(gpus), sorted(map(Fraction, shares))) == (1, [Fraction(1, 4), Fraction(3, 4)])
    await books_are(1, ["x", "y"])
    with out.capture() as shown:
        out.print(render(await fma.controller.admin.status()), width=200)
    assert f"Node {node} has 1 of 2 GPUs in use; x, y share cpu-" in shown.get()

    z = await requester("z", {"gpu-fraction": "0.5"})
    await k.error("z", "it does not fit on cpu-")
    await requester("w", {}, resourceClaimTemplateName="own")
    assert annotations((await k.pair("w"))[1])[names.ACCELERATORS] not in gpus
    await requester("v", {}, resourceClaimTemplateName="own")
    await k.error("v", "none has 1 free for its ResourceClaims")
    await k.delete(k.pods["v"])
    for pod in (x, y):
        await k.delete(pod)
    await k.pair("z")
    await books_are(2, ["w"], ["z"])
    await k.delete(z)
    await books_are(1, ["w"])
    await k.api.call("DELETE", kinds.RESOURCE_SLICE, node)


async def test_a_cluster_without_the_dra_api_works_and_says_nothing_of_it(k, tmp_path, monkeypatch):
    for kind in ("RESOURCE_CLAIM", "RESOURCE_SLICE"):  # A version that this server does not have.
        real = getattr(kinds, kind)
        monkeypatch.setattr(
            kinds, kind, kinds.Kind("resource.k8s.io/v0", real.plural, real.namespaced)
        )
    async with platform(k, tmp_path) as fma:
        fma.add_launcher(await k.add_node())
        await k.config("a")
        await k.replica_set("a")
        await k.pair("a")
        status = await fma.controller.admin.status()
        assert (status.notes, status.nodes) == ([], [])


async def test_scaling_pods_appear_for_another_namespaces_pods_and_go(
    plane, k, tmp_path, monkeypatch
):
    monkeypatch.setattr(scaling_pods, "COOL_DOWN_S", 2)
    await asyncio.to_thread(plane.grant, k.name, "--set-json=kubernetes.scaling_pods={}")
    elsewhere = kinds.Kind("v1", "namespaces/default/pods", namespaced=False)

    async def pending(pod, fraction):
        made = k.template(pod, {"gpu-fraction": fraction}, gpus=0, schedulerName="kai-scheduler")
        await k.create(elsewhere, pod, **made)
        await k.patch(
            elsewhere, f"{pod}/status", status={"conditions": [scaling_pods.UNSCHEDULABLE]}
        )

    def sources():
        return sorted(
            labels(p)["shared-gpu-pod-name"]
            for p in k.pods.values()
            if names.SCALING_FOR in labels(p)
        )

    theirs = await k.create(
        kinds.POD,
        "theirs",
        **k.template("theirs", {}) | {"metadata": {"labels": {"app": "scaling-pod"}}},
    )
    async with platform(k, tmp_path, kubernetes={"scaling_pods": {}}):
        for pod in "abc":
            await pending(pod, "0.6")
        await pending("d", "0.4")
        await k.until(lambda: sources() == ["a", "b", "c"])
        await k.api.call("DELETE", elsewhere, "a")
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": "b"},
            "target": {"name": "any"},
        }
        await k.api.call("POST", elsewhere, "b/binding", binding)
        await k.until(lambda: sources() == ["c"])
        await pending("e", "0.9")
        await k.until(lambda: len(sources()) == 2)
        for pod in "cde":
            await k.api.call("DELETE", elsewhere, pod)
        await k.until(lambda: list(k.pods) == [name(theirs)])
