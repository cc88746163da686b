"""Adapters, presets, commands, GGUF models, automatic shares, keys and records under the bridge."""

import json
from dataclasses import replace

import pytest

from fma_ray import devices
from fma_ray.config import vllm_args
from fma_ray.engines import driver_registry
from fma_ray.launcher.launcher import Launcher
from fma_ray.protocol.engine_http import ADAPTER_HEADER
from k8s_bridge import names
from k8s_bridge.kube import kinds
from k8s_bridge.kube.objects import annotations, is_ready, labels, uid
from testkit import gguf_models
from testkit.doubles import command_server, misjudged
from testkit.doubles.nvml import pynvml
from testkit.dual_pods.servers import in_process_server
from testkit.metrics import new_key, scrape, total
from testkit.processes import INSTANT, environment
from testkit.stack import ADMIN, TOKEN

pytestmark = pytest.mark.slow


async def annotate(kube, config, **keys):
    metadata = {"annotations": {names.MODEL_CONFIG: json.dumps(keys)}}
    await kube.patch(kinds.SERVER_CONFIG, config, metadata=metadata)


async def create_config(kube, config, options, **keys):
    spec = {"modelServerConfig": {"port": 8005, "options": options}}
    metadata = {"annotations": {names.MODEL_CONFIG: json.dumps(keys)}}
    await kube.create(
        kinds.SERVER_CONFIG, config, "InferenceServerConfig", metadata=metadata, spec=spec
    )


async def wait_for_events(kube, provider, *reasons):
    async def are_recorded():
        events = await kube.list_all(kinds.EVENT)
        own = [event for event in events if event["involvedObject"].get("uid") == uid(provider)]
        return {event["reason"] for event in own} >= set(reasons)

    await kube.until(are_recorded)


async def test_adapters_and_presets_serve_at_both_addresses_and_change_while_bound(
    kube, fma, tmp_path, sharing
):
    base = sharing.write_model(tmp_path / "base", "base")
    sql, law = (sharing.write_adapter(tmp_path / each, each) for each in ("sql", "law"))
    presets = {"exact": {"model": "sql é", "temperature": 0, "extra": {"a": 1, "b": 1}}}
    keys = {"engine": base["engine"], "adapters": {"sql é": sql}, "presets": presets}
    await create_config(kube, "a", f"--model {base['model']}", **keys)
    await kube.create_replica_set("a")
    _, provider = await kube.wait_for_pair("a")

    async def answers(model, **fields):
        direct = await kube.ask(provider, model=model, **fields)
        return [response.json() for response in (direct, await fma.ask(model, **fields))]

    async def adapters(model):
        return [answer.get("adapter") for answer in await answers(model)]

    async def serves(model, adapter):
        return await adapters(model) == [adapter, adapter]

    await kube.until(lambda: serves("sql é", "sql"))
    assert await adapters("a") == [None, None]
    merged = {"model": "sql é", "echo": True, "temperature": 0, "extra": {"b": 2, "a": 1}}
    for answer in await answers("exact", echo=True, temperature=None, extra={"b": 2}):
        assert (answer["adapter"], json.loads(answer["body"].encode("latin-1"))) == ("sql", merged)
    too_large = await kube.ask(provider, prompt="." * 2**24)
    assert (too_large.status_code, "gateway" in too_large.text) == (413, True)
    loading = await kube.ask(provider, "/v1/load_lora_adapter")
    assert (loading.status_code, names.MODEL_CONFIG in loading.text) == (404, True)

    pids = await fma.engine_pids()
    await annotate(kube, "a", **keys | {"adapters": {"sql é": sql, "law": law}})
    await kube.until(lambda: serves("law", "law"))
    await kube.until(lambda: "law" in fma.saved_record.adapters.get("a", ()))
    await fma.restart_controller()
    await kube.until(lambda: serves("law", "law"))
    assert await fma.engine_pids() == pids


async def test_keys_and_records_cover_a_config_and_its_lora_modules_but_not_its_provider(
    kube, node, tmp_path, monkeypatch
):
    monkeypatch.setattr(vllm_args, "ENGINES", (INSTANT,))  # It now counts as taking vLLM's flags.
    async with in_process_server(
        kube, tmp_path, state=tmp_path / "state", admin_token=TOKEN
    ) as fma:
        fma.add_launcher(node)
        await create_config(kube, "a", "--model org/m --enable-lora --lora-modules sql=org/sql")
        await create_config(kube, "b", "--model org/m")  # The older config keeps the name org/m.
        await kube.create_replica_set("a")
        _, provider = await kube.wait_for_pair("a")
        team = await new_key(fma, "team", models=["a"])
        analyst = await new_key(fma, "analyst", models=["sql"])

        async def ask(key, model):
            body = {"model": model, "echo": True}
            return await fma.http.post("/v1/completions", json=body, headers=key)

        async def admin_get(path):
            return (await fma.http.get(f"/fma/v1/{path}", headers=ADMIN)).json()

        assert (await kube.ask(provider, model="sql")).status_code == 200  # It needs no key.
        statuses = [(await ask(team, model)).status_code for model in ("a", "org/m", "b", "sql")]
        assert statuses == [200, 200, 404, 404]
        seen = (await ask(analyst, "sql")).json()
        assert json.loads(seen["body"])["model"] == "sql"  # vLLM finds the adapter by this.
        assert ADAPTER_HEADER not in seen["headers"]
        assert "sql=org/sql" in seen["spec"]["args"]

        async def are_recorded():
            records = (await admin_get("requests?model=a"))["requests"]
            return sorted(record["key"] for record in records) == ["analyst", "team", "team"]

        async def are_counted():
            return total(await scrape(fma, team), "fma_requests_total", outcome="ok") == 3

        await kube.until(are_recorded)
        await kube.until(are_counted)
        usage = (await admin_get("usage?by=model"))["usage"]
        assert [each["requests"] for each in usage if each["model"] == "a"] == [3]
        assert total(await scrape(fma, team), "fma_gpu_seconds_total", use="awake") > 0


async def test_a_server_that_cannot_sleep_ends_with_its_requester(kube, node, tmp_path):
    gguf_file = gguf_models.make_chat(tmp_path / "tiny.gguf")
    async with in_process_server(kube, tmp_path, kubernetes={"engine": "auto"}) as fma:
        fma.add_launcher(node)
        await create_config(kube, "gguf", f"--model {gguf_file} -c 256 --enable-sleep-mode")
        await create_config(kube, "own", "--health /health", command=command_server.command())
        for model in ("gguf", "own"):
            await kube.create_replica_set(model)
        pairs = {model: await kube.wait_for_pair(model) for model in ("gguf", "own")}
        fields = {"model": "gguf", "prompt": "a", "max_tokens": 2, "temperature": 0}
        answer = await kube.ask(pairs["gguf"][1], **fields)
        assert answer.json()["usage"]["completion_tokens"] == 2
        answer = await kube.ask(pairs["own"][1], model="own")
        assert answer.json()["argv"][-2:] == ["--health", "/health"]
        for model, (requester, provider) in pairs.items():
            await wait_for_events(kube, provider, "Bound")
            await kube.scale(model, 0)
            await kube.wait_until_gone(requester)
            assert labels(provider)[names.ENGINE] not in await fma.engine_pids()
            await kube.wait_until_gone(provider)
        await kube.scale("own", 1)
        await kube.wait_for_pair("own")


async def test_the_config_files_commands_and_gguf_models_get_providers(kube, node, tmp_path):
    models = {
        "gguf": {"model": str(gguf_models.make_chat(tmp_path / "tiny.gguf")), "gpu": 1},
        "own": {"command": command_server.command(), "gpu": 1},
    }
    async with in_process_server(kube, tmp_path, models=models) as fma:
        fma.add_launcher(node, gpus=1, borrowed=False)

        def provider_of(model):
            ready = filter(is_ready, kube.providers())
            return next((pod for pod in ready if annotations(pod)[names.MODEL] == model), None)

        assert (await fma.ask("gguf", prompt="a", max_tokens=1)).status_code == 200
        first = await kube.until(lambda: provider_of("gguf"))
        assert (await fma.ask("own")).status_code == 200
        await kube.wait_until_gone(first)
        await wait_for_events(kube, first, "Stopping")
        await kube.until(lambda: provider_of("own"))


async def test_automatic_shares_use_a_workers_fraction_and_leave_borrowed_gpus_to_requesters(
    kube, tmp_path, monkeypatch
):
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
    monkeypatch.setenv("GPU_LEDGER", str(tmp_path))
    monkeypatch.setitem(driver_registry.BUILT_IN, misjudged.PATH, misjudged.DRIVER)
    (weights := tmp_path / "weights").mkdir()
    model, flags = {"model": str(weights), "engine": misjudged.PATH}, "--estimate 1 --takes 1"
    models = {"chat": model | {"args": flags}, "embed": model | {"args": f"{flags} --no-cache"}}
    settings = {"engine": misjudged.PATH}
    async with in_process_server(kube, tmp_path, kubernetes=settings, models=models) as fma:
        owned, borrowed = devices.find_gpus(["0", "1"])
        for gpu, is_borrowed in ((replace(owned, portion=0.5), False), (borrowed, True)):
            node = f"{kube.name}-{gpu.index}"
            node_labels = {"test": kube.name, "nvidia.com/gpu.memory": "24576"}
            await kube.kubelet.add_node(node, [gpu.id], node_labels if is_borrowed else {})
            env = environment(FMA_NODE_NAME=node, FMA_BORROWED_GPUS=str(is_borrowed))
            launcher = Launcher(
                fma.config, [gpu], address="127.0.0.1", env=env, log_directory=tmp_path
            )
            fma.add_launcher(node, launcher=launcher)
        await create_config(kube, "a", f"--model {weights} {flags}", gpu="auto")
        await kube.create_requester("half", {names.CONFIG: "a", "gpu-fraction": "0.5"}, gpus=0)
        _, on_borrowed = await kube.wait_for_pair("half")
        spec = (await kube.ask(on_borrowed, echo=True)).json()["spec"]
        # Sleepers keep 4 of the 24 GiB, and 1 GiB of the half is the CUDA context.
        assert spec["memory_fraction"] == pytest.approx(((24 - 4) / 2 - 1) / 24)

        def awake_on(gpu):
            providers = kube.providers(sleeping=False)
            here = [p for p in providers if annotations(p)[names.ACCELERATORS] == gpu.id]
            return sorted(annotations(provider)[names.MODEL] for provider in here)

        assert (await fma.ask("chat")).status_code == 200
        assert (await fma.http.post("/v1/embeddings", json={"model": "embed"})).status_code == 200
        await kube.until(lambda: awake_on(owned) == ["chat", "embed"])
        # A requester that holds no GPU takes all that the worker has, until it is deleted.
        await kube.create_requester("none", {names.CONFIG: "a"}, gpus=0)
        requester, _ = await kube.wait_for_pair("none")
        await kube.until(lambda: awake_on(owned) == ["a"])
        assert "requester Pods or replicas.min hold" in (await fma.ask("chat")).text
        await kube.delete(requester)
        await kube.wait_until_gone(requester)
        assert (await fma.ask("chat")).status_code == 200
        assert awake_on(borrowed) == ["a"]
