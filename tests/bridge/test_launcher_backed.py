"""Engines in launchers: their configs, their ends, and their place at the gateway."""

import asyncio
import os
import signal

import httpx
import pytest

from k8s_bridge import kinds, names
from k8s_bridge.objects import annotations, bound_to, ip, is_ready, labels, name, node_of, uid
from testkit.dual_pods import platform
from testkit.stack import eventually, instant

pytestmark = pytest.mark.slow


async def serve(k, *models, **fields):
    for model in models:
        await k.config(model, **fields)
        await k.replica_set(model)
    return [await k.pair(model) for model in models]


async def pid_of(k, provider):
    return (await k.ask(provider)).json()["pid"]


async def test_engines_in_one_launcher_take_turns_and_two_may_have_the_same_port(k, fma):
    (_, a), (_, b) = await serve(k, "a", "b")
    assert [(await k.ask(provider)).json()["model"] for provider in (a, b)] == ["a", "b"]
    pid = await pid_of(k, a)
    await k.rest("a")
    await serve(k, "c")
    await k.rest("c")
    await k.scale("a", 1)
    assert await pid_of(k, (await k.pair("a"))[1]) == pid
    assert len(await fma.engines()) == 3


async def test_a_requester_is_in_the_metrics_for_as_long_as_it_is_bound(k, fma):
    async def dualities():
        lines = (await fma.http.get("/metrics")).text.splitlines()
        return [line for line in lines if line.startswith("fma_duality{")]

    async def gone():
        return not await dualities()

    [(requester, _)] = await serve(k, "a")
    [line] = await eventually(dualities)
    assert f'node="{node_of(requester)}",requester_name="{name(requester)}"}} 1' in line
    await k.rest("a")
    await eventually(gone)


@pytest.mark.parametrize("cap", [{"maxInstances": 2}, {"maxSleepingInstances": 1}])
async def test_a_launcher_config_caps_the_engines_and_lends_its_env_and_labels(k, fma, cap):
    container = {"name": names.CONTAINER, "image": "theirs", "env": [{"name": "A", "value": "1"}]}
    template = {"metadata": {"labels": {"team": "x"}}, "spec": {"containers": [container]}}
    await k.create(
        kinds.LAUNCHER_CONFIG, "few", "LauncherConfig", spec={"podTemplate": template, **cap}
    )
    rested = []
    for model in "abc":
        [(_, provider)] = await serve(k, model, family="few")
        assert (await k.ask(provider, echo=True)).json()["env"]["A"] == "1"
        rested.append(await k.rest(model))
    await k.gone(rested[0])
    assert set(map(uid, k.providers())) == set(map(uid, rested[1:]))
    assert labels(rested[2]).items() >= {"team": "x", names.LAUNCHER_CONFIG: "few"}.items()
    [reported] = await k.until(lambda: k.status_errors(kinds.LAUNCHER_CONFIG, "few"))
    assert "Not applied from podTemplate: inference-server's image." in reported


async def edit(k, model, options):
    await k.patch(kinds.SERVER_CONFIG, model, spec={"modelServerConfig": {"options": options}})
    await k.until(lambda: k.status_errors(kinds.SERVER_CONFIG, model))


async def test_a_config_that_is_edited_while_asleep_loses_its_engine(k, fma):
    await serve(k, "a")
    provider = await k.rest("a")
    await edit(k, "a", "--model a --new")
    await k.gone(provider)
    assert await fma.engines() == {}


async def test_one_that_is_edited_while_awake_keeps_it_until_the_requester_goes(k, fma):
    [(requester, provider)] = await serve(k, "a")
    pid = await pid_of(k, provider)
    await edit(k, "a", "--model a --new '$(id); x'")
    await k.until(lambda: "--new" in fma.saved.declared["a"].args if fma.saved else False)
    await fma.restart_controller()
    assert await fma.line.wake("a") == "awake"
    assert await pid_of(k, provider) == pid
    await k.delete(requester)
    await k.gone(requester, provider)
    reply = (await k.ask((await k.pair("a"))[1], echo=True)).json()
    assert reply["spec"]["args"] == ["--new", "$(id); x"]


async def test_an_engine_that_exits_takes_its_pair_along(k, fma):
    [(requester, provider)] = await serve(k, "a")
    os.kill(await pid_of(k, provider), signal.SIGKILL)
    await k.gone(requester, provider)
    await k.pair("a")

    async def warned():
        return [e["message"] for e in (await k.api.list(kinds.EVENT))[0] if e["reason"] == "Failed"]

    assert "signal 9" in (await k.until(warned))[0]


async def test_an_engine_that_cannot_start_says_why_and_holds_no_finalizer(k, fma):
    await k.config("a", options="--model a --crash-in start")
    await k.replica_set("a")
    await k.error("a", "injected fault in start")
    [requester] = k.of_set("a")
    await k.scale("a", 0)
    await k.gone(requester, *k.providers())


async def test_a_requester_outlasts_the_drain_and_the_labels_come_off_first(k, fma, tmp_path):
    [(requester, provider)] = await serve(k, "a")
    stream = asyncio.create_task(k.ask(provider, stream=True, hold=str(tmp_path / "go")))

    async def engine_is(state):
        [engine] = (await fma.controller.admin.status()).launchers[0].engines
        return (engine.state, engine.in_flight) == (state, 1)

    await k.until(lambda: engine_is("awake"))
    await k.scale("a", 0)
    await k.until(lambda: engine_is("draining"))
    await k.until(lambda: "serves" not in labels(k.pods[name(provider)]))
    assert (name(requester) in k.pods, (await k.ask(provider)).status_code) == (True, 503)
    (tmp_path / "go").touch()
    assert (await stream).text.endswith("data: [DONE]\n\n")
    await k.gone(requester)


async def test_a_provider_forwards_inference_only_and_again_after_a_restart(k, fma):
    [(_, provider)] = await serve(k, "a")
    async with httpx.AsyncClient(base_url=f"http://{ip(provider)}:8005", verify=False) as http:
        assert (await http.get("/metrics")).json()["path"] == "/metrics"
        for path in ("/sleep", "/fma/gate/drain", "/v1/completions/%2e%2e/%2e%2e/sleep", "//sleep"):
            assert (await http.post(f"{http.base_url}{path}")).status_code == 404
        assert (await http.delete(names.PROVIDER_SERVING)).status_code == 403
    [secret] = (await k.api.list(kinds.SECRET))[0]
    assert secret["metadata"]["ownerReferences"][0]["uid"] == uid(provider)
    k.kubelet.crashes[name(provider)].set()
    await k.until(lambda: k.pods[name(provider)]["status"]["containerStatuses"][0]["restartCount"])
    await k.pair("a")

    async def answers():
        return (await k.ask(provider)).status_code == 200

    await k.until(answers)


async def test_on_borrowed_gpus_the_gateway_serves_only_what_a_requester_holds(k, fma):
    await k.config("a", options="--model org/a")
    await k.until(lambda: k.status_errors(kinds.SERVER_CONFIG, "a"))

    async def refused():
        reply = await fma.ask("a")
        return reply.status_code == 503 and "no requester Pod holds one for a" in reply.text

    await k.until(refused)
    await k.replica_set("a")
    await k.pair("a")
    assert (await fma.ask("org/a")).json()["model"] == "a"
    assert (await fma.http.post("/fma/v1/sleep", json={"model": "a"})).status_code == 409
    await k.rest("a")
    assert await refused()


async def test_on_owned_gpus_http_wakes_are_mirrored_and_a_requester_takes_the_sleeper(k, tmp_path):
    await k.config("a")
    async with platform(k, tmp_path, models={"Org/Plain": instant()}) as fma:
        fma.add_launcher(node := await k.add_node(), gpus=1, borrowed=False)
        await k.until(lambda: k.status_errors(kinds.SERVER_CONFIG, "a"))
        await k.until(lambda: "a" in fma.gateway._table.catalog)

        def mirrored():
            return {annotations(p)[names.MODEL]: labels(p)[names.SLEEPING] for p in k.providers()}

        pid = (await fma.ask("a")).json()["pid"]
        await fma.ask("Org/Plain")
        await k.until(lambda: mirrored() == {"a": "true", "Org/Plain": "false"})
        await k.replica_set("a", gpus=0)
        requester, provider = await k.pair("a")
        assert (await pid_of(k, provider), node_of(provider)) == (pid, node)
        assert annotations(requester)[names.ACCELERATORS] == f"cpu-{node}-0"
        assert "requester Pods or replicas.min hold" in (await fma.ask("Org/Plain")).text
        await k.rest("a")
        assert (await fma.ask("Org/Plain")).headers["x-fma-start"] == "hot"

        await k.delete(provider)  # As a drain of its node would.
        await k.gone(provider)

        async def stopped():
            return pid not in (await fma.engines()).values()

        await k.until(stopped)


async def test_a_worker_group_with_the_launcher_configs_name_is_preferred(k, tmp_path):
    await k.create(kinds.LAUNCHER_CONFIG, "fast", "LauncherConfig", spec={})
    await k.config("a", family="fast")
    async with platform(k, tmp_path) as fma:
        nodes = {group: await k.add_node() for group in ("slow", "fast", "other")}
        for group, node in nodes.items():
            fma.add_launcher(node, borrowed=False, group=group)
        await fma.controller.launchers.await_all()
        await k.replica_set("a", gpus=0)
        assert node_of((await k.pair("a"))[1]) == nodes["fast"]


async def test_a_requester_with_two_gpus_and_a_long_name(k, fma):
    long = "x" * 200
    await k.config(long, options="--model a --tensor-parallel-size 2")
    await k.requester(long, {names.CONFIG: long}, gpus=2)
    requester, provider = await k.pair(long)
    assert annotations(provider)[names.ACCELERATORS] == f"cpu-{fma.node}-0,cpu-{fma.node}-1"
    assert (await k.ask(provider, echo=True)).json()["spec"]["device_count"] == 2
    assert (bound_to(provider), is_ready(requester)) == (uid(requester), True)


async def test_both_kinds_of_provider_share_a_gpus_sleeper_budget(k, tmp_path):
    async with platform(k, tmp_path, budgets={"sleepers_per_gpu": 1}) as fma:
        fma.add_launcher(await k.add_node())
        await k.replica_set("own", direct=True)
        first = await k.rest("own")
        await serve(k, "a")
        second = await k.rest("a")
        await serve(k, "b")
        await k.gone(first)
        await k.rest("b")
        await k.scale("own", 1)
        await k.pair("own")
        await k.gone(second)
