"""Launcher-backed providers: their configs, how they end, and how the gateway sees them."""

import asyncio
import os
import signal

import httpx
import pytest

from k8s_bridge import names, roles
from k8s_bridge.kube import kinds
from k8s_bridge.kube.objects import (
    annotations,
    ip,
    is_ready,
    labels,
    name,
    node_of,
    restart_count,
    uid,
)
from testkit.dual_pods.servers import in_process_server
from testkit.metrics import scrape, total
from testkit.stack import eventually, instant

pytestmark = pytest.mark.slow


async def serve(kube, *models, **fields):
    """Create a config and a ReplicaSet for each model, and return their pairs once ready."""
    for model in models:
        await kube.create_config(model, **fields)
        await kube.create_replica_set(model)
    return [await kube.wait_for_pair(model) for model in models]


async def pid_of(kube, provider):
    return (await kube.ask(provider)).json()["pid"]


async def test_engines_in_one_launcher_share_its_gpus_and_may_have_the_same_port(kube, fma):
    (_, a), (_, b) = await serve(kube, "a", "b")
    assert [(await kube.ask(provider)).json()["model"] for provider in (a, b)] == ["a", "b"]
    pid = await pid_of(kube, a)
    await kube.release("a")
    await serve(kube, "c")
    await kube.release("c")
    await kube.scale("a", 1)
    assert await pid_of(kube, (await kube.wait_for_pair("a"))[1]) == pid
    assert len(await fma.engine_pids()) == 3


async def test_a_requester_that_names_its_gpu_as_in_llm_ds_tests_binds_to_that_gpu(kube, fma, node):
    await kube.create_config("a")
    template = kube.requester_template("pinned", {names.CONFIG: "a"})
    gpu = f"cpu-{node}-1"
    template["spec"]["containers"][0] |= {
        "resources": {"limits": {names.GPU: "0"}},
        "env": [{"name": names.VISIBLE_GPUS, "value": gpu}],
    }
    await kube.create(kinds.POD, "pinned", **template)
    _, provider = await kube.wait_for_pair("pinned")
    assert annotations(provider)[names.ACCELERATORS] == gpu


async def test_a_requester_is_in_the_metrics_for_as_long_as_it_is_bound(kube, fma):
    async def dualities():
        return [sample for sample in await scrape(fma) if sample.name == "fma_duality"]

    async def no_dualities():
        return not await dualities()

    [(requester, provider)] = await serve(kube, "a")
    [duality] = await eventually(dualities)
    assert duality.value == 1
    assert duality.labels == {
        "requester_name": name(requester),
        "node": node_of(requester),
        "UUID": annotations(requester)[names.ACCELERATORS],
        "instance_id": labels(requester)[names.INSTANCE],
        "exported_namespace": kube.name,
        "exported_pod": name(provider),
        "exported_container": names.CONTAINER,
    }
    both_labels = {"model": "a", "isc_name": "a", "exported_namespace": kube.name}
    assert total(await scrape(fma), "fma_actuation_seconds_count", **both_labels) == 1
    assert labels(provider)["app.kubernetes.io/component"] == "launcher"
    await kube.release("a")
    await eventually(no_dualities)


@pytest.mark.parametrize("cap", [{"maxInstances": 2}, {"maxSleepingInstances": 1}])
async def test_a_launcher_config_caps_the_engines_and_passes_on_its_env_and_labels(kube, fma, cap):
    container = {"name": names.CONTAINER, "image": "theirs", "env": [{"name": "A", "value": "1"}]}
    pod = {"containers": [container], "hostIPC": True}
    template = {"metadata": {"labels": {"team": "x"}}, "spec": pod}
    spec = {"podTemplate": template, **cap}
    await kube.create(kinds.LAUNCHER_CONFIG, "few", "LauncherConfig", spec=spec)
    sleepers = []
    for model in "abc":
        [(_, provider)] = await serve(kube, model, launcher_config="few")
        assert (await kube.ask(provider, echo=True)).json()["env"]["A"] == "1"
        sleepers.append(await kube.release(model))
    await kube.wait_until_gone(sleepers[0])
    assert set(map(uid, kube.providers())) == set(map(uid, sleepers[1:]))
    assert labels(sleepers[2]).items() >= {"team": "x", names.LAUNCHER_CONFIG: "few"}.items()
    [reported] = await kube.wait_for_status(kinds.LAUNCHER_CONFIG, "few")
    assert "Not applied from podTemplate: spec.hostIPC." in reported


async def edit_options(kube, model, options):
    await kube.patch(kinds.SERVER_CONFIG, model, spec={"modelServerConfig": {"options": options}})
    await kube.wait_for_status(kinds.SERVER_CONFIG, model)


async def test_a_config_that_is_edited_while_asleep_loses_its_engine(kube, fma):
    await serve(kube, "a")
    provider = await kube.release("a")
    await edit_options(kube, "a", "--model a --new")
    await kube.wait_until_gone(provider)
    assert await fma.engine_pids() == {}


async def test_a_config_that_is_edited_while_awake_keeps_its_engine_until_released(kube, fma):
    [(requester, provider)] = await serve(kube, "a")
    pid = await pid_of(kube, provider)
    await edit_options(kube, "a", "--model a --new '$(id); x'")
    await kube.until(lambda: fma.saved_record and "--new" in fma.saved_record.declared["a"].args)
    await fma.restart_controller()
    assert await fma.controller_proxy.wake("a") == "awake"
    assert await pid_of(kube, provider) == pid
    await kube.delete(requester)
    await kube.wait_until_gone(requester, provider)
    response = (await kube.ask((await kube.wait_for_pair("a"))[1], echo=True)).json()
    assert response["spec"]["args"] == ["--new", "$(id); x"]


async def test_both_pods_are_deleted_when_their_engine_exits(kube, fma):
    [(requester, provider)] = await serve(kube, "a")
    os.kill(await pid_of(kube, provider), signal.SIGKILL)
    await kube.wait_until_gone(requester, provider)
    await kube.wait_for_pair("a")

    async def failures():
        events = await kube.list_all(kinds.EVENT)
        return [event["message"] for event in events if event["reason"] == "Failed"]

    assert "signal 9" in (await kube.until(failures))[0]


async def test_an_engine_that_cannot_start_says_why_and_holds_no_finalizer(kube, fma):
    await kube.create_config("a", options="--model a --crash-in start")
    await kube.create_replica_set("a")
    await kube.wait_for_error("a", "injected fault in start")
    [requester] = kube.requesters("a")
    await kube.scale("a", 0)
    await kube.wait_until_gone(requester, *kube.providers())


async def test_a_requester_outlasts_the_drain_and_the_labels_come_off_first(kube, fma, tmp_path):
    [(requester, provider)] = await serve(kube, "a")
    stream = asyncio.create_task(kube.ask(provider, stream=True, hold=str(tmp_path / "go")))

    async def engine_is(state):
        [engine] = (await fma.controller.admin.status()).launchers[0].engines
        return (engine.state, engine.in_flight) == (state, 1)

    await kube.until(lambda: engine_is("awake"))
    await kube.scale("a", 0)
    await kube.until(lambda: engine_is("draining"))
    await kube.until(lambda: "serves" not in labels(kube.pods[name(provider)]))
    assert name(requester) in kube.pods
    assert (await kube.ask(provider)).status_code == 503
    (tmp_path / "go").touch()
    assert (await stream).text.endswith("data: [DONE]\n\n")
    await kube.wait_until_gone(requester)


async def test_a_provider_forwards_inference_only_and_again_after_a_restart(kube, fma):
    [(_, provider)] = await serve(kube, "a")
    url = f"http://{ip(provider)}:8005"
    async with httpx.AsyncClient(base_url=url, verify=False, timeout=60) as http:
        assert (await http.get("/metrics")).json()["path"] == "/metrics"
        for path in ("/sleep", "/fma/gate/drain", "/v1/completions/%2e%2e/%2e%2e/sleep", "//sleep"):
            assert (await http.post(f"{http.base_url}{path}")).status_code == 404
        assert (await http.delete(names.PROVIDER_SERVING)).status_code == 403
    [secret] = await kube.list_all(kinds.SECRET)
    assert secret["metadata"]["ownerReferences"][0]["uid"] == uid(provider)
    kube.kubelet.crash(name(provider))
    await kube.until(lambda: restart_count(kube.pods[name(provider)]))
    await kube.wait_for_pair("a")

    async def answers():
        return (await kube.ask(provider)).status_code == 200

    await kube.until(answers)


async def test_on_borrowed_gpus_the_gateway_serves_only_what_a_requester_holds(kube, fma):
    await kube.create_config("a", options="--model org/a")
    await kube.wait_for_status(kinds.SERVER_CONFIG, "a")

    async def refused():
        response = await fma.ask("a")
        return response.status_code == 503 and "no requester Pod holds one for a" in response.text

    await kube.until(refused)
    await kube.create_replica_set("a")
    await kube.wait_for_pair("a")
    assert (await fma.ask("org/a")).json()["model"] == "a"
    assert (await fma.http.post("/fma/v1/sleep", json={"model": "a"})).status_code == 409
    await kube.release("a")
    assert await refused()


async def test_engines_on_owned_gpus_get_providers_that_a_requester_can_bind(kube, tmp_path):
    await kube.create_config("a")
    async with in_process_server(kube, tmp_path, models={"Org/Plain": instant()}) as fma:
        node = await kube.add_node()
        fma.add_launcher(node, gpus=1, borrowed=False)
        await kube.wait_for_status(kinds.SERVER_CONFIG, "a")

        async def gateway_lists_it():
            listed = (await fma.http.get("/v1/models")).json()["data"]
            return "a" in [model["id"] for model in listed]

        await kube.until(gateway_lists_it)

        def sleeping_labels():
            return {
                annotations(p)[names.MODEL]: labels(p)[names.SLEEPING] for p in kube.providers()
            }

        pid = (await fma.ask("a")).json()["pid"]
        await fma.ask("Org/Plain")
        await kube.until(lambda: sleeping_labels() == {"a": "true", "Org/Plain": "false"})
        await kube.create_replica_set("a", gpus=0)
        requester, provider = await kube.wait_for_pair("a")
        assert (await pid_of(kube, provider), node_of(provider)) == (pid, node)
        assert annotations(requester)[names.ACCELERATORS] == f"cpu-{node}-0"
        assert "requester Pods or replicas.min hold" in (await fma.ask("Org/Plain")).text
        await kube.release("a")
        assert (await fma.ask("Org/Plain")).headers["x-fma-start"] == "hot"

        await kube.delete(provider)  # `kubectl drain` would do the same.
        await kube.wait_until_gone(provider)

        async def stopped():
            return pid not in (await fma.engine_pids()).values()

        await kube.until(stopped)


async def test_a_shared_engine_has_one_provider_that_names_its_present_model(
    kube, tmp_path, sharing
):
    models = {name: sharing.write_model(tmp_path / name, name) for name in "ab"}
    async with in_process_server(kube, tmp_path, models=models) as fma:
        fma.add_launcher(await kube.add_node(), gpus=1, borrowed=False)

        def providers():
            return {annotations(pod)[names.MODEL]: uid(pod) for pod in kube.providers()}

        await fma.ask("a")
        before = await kube.until(providers)
        assert (await fma.ask("b")).json()["weights"] == "b"
        await kube.until(lambda: providers() == {"b": before["a"]})


async def test_a_worker_group_with_the_launcher_configs_name_is_preferred(kube, tmp_path):
    await kube.create(kinds.LAUNCHER_CONFIG, "fast", "LauncherConfig", spec={})
    await kube.create_config("a", launcher_config="fast")
    async with in_process_server(kube, tmp_path) as fma:
        nodes = {group: await kube.add_node() for group in ("slow", "fast", "other")}
        for group, node in nodes.items():
            fma.add_launcher(node, borrowed=False, group=group)
        await fma.controller.launchers.wait_for_all()
        await kube.create_replica_set("a", gpus=0)
        assert node_of((await kube.wait_for_pair("a"))[1]) == nodes["fast"]


async def test_a_requester_may_have_two_gpus_and_a_long_name(kube, fma, node):
    long = "x" * 200
    await kube.create_config(long, options="--model a --tensor-parallel-size 2")
    await kube.create_requester(long, {names.CONFIG: long}, gpus=2)
    requester, provider = await kube.wait_for_pair(long)
    assert annotations(provider)[names.ACCELERATORS] == f"cpu-{node}-0,cpu-{node}-1"
    assert (await kube.ask(provider, echo=True)).json()["spec"]["device_count"] == 2
    assert (roles.requester_uid(provider), is_ready(requester)) == (uid(requester), True)


async def test_both_kinds_of_provider_share_a_gpus_sleeper_budget(kube, tmp_path):
    async with in_process_server(kube, tmp_path, budgets={"sleepers_per_gpu": 1}) as fma:
        fma.add_launcher(await kube.add_node())
        await kube.create_replica_set("own", direct=True)
        first = await kube.release("own")
        await serve(kube, "a")
        second = await kube.release("a")
        await serve(kube, "b")
        await kube.wait_until_gone(first)
        await kube.release("b")
        await kube.scale("own", 1)
        await kube.wait_for_pair("own")
        await kube.wait_until_gone(second)
