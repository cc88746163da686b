"""A scrape of /metrics reports what happened, in a bounded number of series."""

import asyncio
import json
import re

import pytest
import yaml

from fma_ray.protocol.bridge import DesiredState, Duality
from fma_ray.protocol.engine_load import EngineLoad
from testkit.doubles.command_server import command
from testkit.metrics import new_key, scrape, total
from testkit.processes import ROOT
from testkit.stack import ADMIN, eventually, instant, stack

ODD_NAME = 'b "\\{x}'
GIB = 2**30
CHART_FILES = ROOT / "charts/fma-ray/files"


async def share_an_engine(directory, sharing):
    """Serve three models from an engine that has room for two images, and return a scrape."""
    models = {
        name: sharing.write_model(directory / name, name) | {"args": f"--image-bytes {10 * GIB}"}
        for name in "pqr"
    }
    models["r"]["adapters"] = {ODD_NAME: sharing.write_adapter(directory / "lora", "lora")}
    models["r"]["presets"] = {"brief": {"model": ODD_NAME, "max_tokens": 1}}
    budgets = {"host_memory": "25GiB", "disk": "0%", "eviction": "lru"}
    async with stack(directory, models, budgets=budgets) as server:
        for name in ("p", "q", "q", "r", ODD_NAME, "brief"):
            assert (await server.ask(name)).status_code == 200
        return await scrape(server)


async def use_a_key_and_a_command(directory):
    """Exceed a key's limit, start a server that has vLLM's metrics, and return a scrape."""
    directory.mkdir()
    figures = EngineLoad(running=2, waiting=3, cache_usage=0.25).as_metrics().decode()
    models = {"a": instant(), "own": {"command": command(), "args": ["--metrics", figures]}}
    async with stack(directory, models) as server:
        server.http.headers.update(await new_key(server, ODD_NAME, rpm=1))
        statuses = [(await server.ask("a", prompt="Hi there", chunks=5)).status_code for _ in "12"]
        assert statuses == [200, 429]
        await server.controller.admin.wake("own")
        return await scrape(server, ADMIN)


def assert_dashboard_and_alerts_use_only(samples):
    panels = json.loads((CHART_FILES / "dashboard.json").read_text())["panels"]
    rules = yaml.safe_load((CHART_FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
    for query in [*rules, *(target for panel in panels for target in panel["targets"])]:
        names = set(re.findall(r"fma_\w+", query["expr"]))
        assert names, query
        assert names <= {sample.name for sample in samples}, query
        used = re.findall(r"(?:by|without) \(([^)]*)\)", query["expr"])
        used += re.findall(r"(\w+)[=!][~=]?\"", query["expr"])
        known = {label for sample in samples if sample.name in names for label in sample.labels}
        assert set(re.findall(r"\w+", " ".join(used))) <= known, query


def assert_all_documented(samples):
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [x.name for x in samples if re.sub("_(bucket|count|sum)$", "", x.name) not in page] == []


@pytest.mark.slow
async def test_a_scrape_tells_what_happened_and_has_all_that_the_dashboard_and_alerts_use(
    tmp_path, sharing
):
    models = {
        "a": instant(aliases=["x"], args="--pausable"),
        ODD_NAME: instant(max_wait=0),
        "c": instant(),
        "bad": instant(args="--crash-in start"),
    }
    # By default, measured times would decide which sleeper is evicted.
    budgets = {"sleepers_per_gpu": 1, "eviction": "lru"}
    async with stack(tmp_path, models, budgets=budgets) as server:
        await server.ask("bad", stream=True)
        paused = asyncio.create_task(server.ask("a", hold=str(tmp_path / "finish")))
        await server.until("a", in_flight=1)
        await server.ask(ODD_NAME, stream=True)
        (tmp_path / "finish").touch()
        await paused
        for model in ("x", "c"):
            await server.ask(model, stream=True)
        held = asyncio.create_task(server.ask("c", hold=str(tmp_path / "go")))
        await server.until("c", in_flight=1)
        waiting = asyncio.create_task(server.ask("a"))
        await server.until("c", state="draining")
        await server.controller.bridge.set_desired_state(
            DesiredState(
                generation=1, leading=True, dualities=[Duality("r", "n", ("GPU-1", "GPU-2"))]
            )
        )
        samples = await scrape(server)
        (tmp_path / "go").touch()
        await asyncio.gather(held, waiting)

    assert total(samples, "fma_requests_total", model="a", outcome="ok") == 2
    assert total(samples, "fma_requests_total", model="bad", outcome="failed") == 1
    assert (
        total(samples, "fma_time_to_first_token_seconds_count", model=ODD_NAME, stream="true") == 1
    )
    paths = [total(samples, "fma_actuation_seconds_count", path=path) for path in ("warm", "hot")]
    assert paths == [3, 1]
    assert total(samples, "fma_queue_depth", model="a", node="node") == 1
    assert total(samples, "fma_queue_oldest_seconds", model="a") > 0
    assert total(samples, "fma_queue_wait_seconds_bucket", node="node", le="+Inf") == 3
    assert total(samples, "fma_pause_seconds_count", model="a", node="node") == 1
    assert total(samples, "fma_engines", model="c", state="draining") == 1
    assert total(samples, "fma_evictions_total", model=ODD_NAME, reason="sleepers_per_gpu") == 1
    assert total(samples, "fma_failures_total") == 1
    for name in ("fma_budget_used", "fma_budget_limit"):
        assert total(samples, name, budget="sleepers_per_gpu", UUID="cpu-test-0") == 1
    assert total(samples, "fma_duality", requester_name="r", UUID="GPU-2", node="n") == 1

    shared = await share_an_engine(tmp_path, sharing)
    assert [total(shared, "fma_swaps_total", model=name) for name in "pqr"] == [0, 1, 1]
    assert total(shared, "fma_actuation_seconds_count", model="r", path="hot") == 1
    assert total(shared, "fma_kept_images", model="q", node="node", tier="host") == 1
    assert total(shared, "fma_dropped_images_total", model="p", reason="host_memory") == 1
    assert (total(shared, "fma_engines"), total(shared, "fma_evictions_total")) == (1, 0)
    assert total(shared, "fma_adapters", model="r") == 1
    assert total(shared, "fma_requests_total", model="r", outcome="ok") == 3
    assert total(shared, "fma_adapter_requests_total", model="r", adapter=ODD_NAME) == 2
    assert total(shared, "fma_preset_requests_total", preset="brief", outcome="ok") == 1

    used = await use_a_key_and_a_command(tmp_path / "command")
    assert total(used, "fma_engine_running_requests", model="own", node="node") == 2
    assert total(used, "fma_engine_waiting_requests", model="own") == 3
    assert total(used, "fma_engine_kv_cache_usage_ratio", model="own") == 0.25
    assert total(used, "fma_gpu_seconds_total", model="own", use="awake") > 0
    assert total(used, "fma_requests_total", model="a", outcome="rate_limited") == 1
    assert total(used, "fma_key_rate_limited_requests_total", key=ODD_NAME) == 1
    assert total(used, "fma_key_tokens_total", model="a", key=ODD_NAME, kind="completion") == 5
    assert total(used, "fma_tokens_total", model="a", kind="prompt") == 2

    assert_dashboard_and_alerts_use_only(samples + shared + used)
    assert_all_documented(samples + shared + used)


async def test_clients_cannot_grow_the_label_sets_and_a_removed_model_takes_its_own_along(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:

        async def series_after(numbers):
            for number in numbers:
                await server.ask(f"made-up-{number}")
                await server.ask("a", status=400 + number)
                await server.http.post(f"/v1/made-up-{number}")
            return {(x.name, *x.labels.values()) for x in await scrape(server)}

        assert await series_after([0]) == await series_after(range(1, 20))
        await server.apply({"b": instant()})

        async def forgotten():
            return all(sample.labels.get("model") != "a" for sample in await scrape(server))

        await eventually(forgotten)


async def test_a_removed_preset_takes_its_series_along(tmp_path):
    async def presets_with_series():
        return {sample.labels.get("preset") for sample in await scrape(server)} - {None}

    async with stack(tmp_path, {"a": instant(presets={"x": {}, "y": {}, "unused": {}})}) as server:
        await server.ask("x")
        await server.ask("y")
        assert await presets_with_series() == {"x", "y"}
        await server.apply({"a": instant(presets={"y": {}})})
        assert await presets_with_series() == {"y"}
