import asyncio
import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fma_ray.protocol.bridge import DesiredState, Duality
from testkit.processes import ROOT
from testkit.stack import eventually, instant, stack

ODD = 'b "\\{x}'
FILES = ROOT / "charts/fma-ray/files"


async def scrape(s):
    families = text_string_to_metric_families((await s.http.get("/metrics")).text)
    return [sample for launcher_config in families for sample in launcher_config.samples]


def total(samples, name, **labels):
    found = [x.value for x in samples if x.name == name and labels.items() <= x.labels.items()]
    assert found, (name, labels)
    return sum(found)


@pytest.mark.slow
async def test_a_scrape_tells_what_happened_and_has_all_that_the_dashboard_and_alerts_use(tmp_path):
    models = {"a": instant(aliases=["x"]), ODD: instant(), "c": instant()}
    models["bad"] = instant(args="--crash-in start")
    async with stack(tmp_path, models, budgets={"sleepers_per_gpu": 1}) as s:
        for model in ("bad", "a", ODD, "x", "c"):
            await s.ask(model, stream=True)
        held = asyncio.create_task(s.ask("c", hold=str(tmp_path / "go")))
        await s.until("c", in_flight=1)
        waiting = asyncio.create_task(s.ask("a"))
        await s.until("c", state="draining")
        await s.controller.bridge.set_desired_state(
            DesiredState(
                generation=1, leading=True, dualities=[Duality("r", "n", ("GPU-1", "GPU-2"))]
            )
        )
        got = await scrape(s)
        (tmp_path / "go").touch()
        await asyncio.gather(held, waiting)

    assert total(got, "fma_requests_total", model="a", outcome="ok") == 2
    assert total(got, "fma_requests_total", model="bad", outcome="failed") == 1
    assert total(got, "fma_time_to_first_token_seconds_count", model=ODD, stream="true") == 1
    paths = [total(got, "fma_actuation_seconds_count", path=path) for path in ("warm", "hot")]
    assert paths == [3, 1]
    assert total(got, "fma_queue_depth", model="a", node="node") == 1
    assert total(got, "fma_queue_oldest_seconds", model="a") > 0
    assert total(got, "fma_queue_wait_seconds_bucket", node="node", le="+Inf") == 4
    assert total(got, "fma_engines", model="c", state="draining") == 1
    assert total(got, "fma_evictions_total", model=ODD, reason="sleepers_per_gpu") == 1
    assert total(got, "fma_failures_total") == 1
    for name in ("fma_budget_used", "fma_budget_limit"):
        assert total(got, name, budget="sleepers_per_gpu", UUID="cpu-test-0") == 1
    assert total(got, "fma_duality", requester_name="r", UUID="GPU-2", node="n") == 1

    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    rules = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
    for query in [*rules, *(target for panel in panels for target in panel["targets"])]:
        names = set(re.findall(r"fma_\w+", query["expr"]))
        assert names and names <= {sample.name for sample in got}, query  # noqa: PT018
        used = re.findall(r"(?:by|without) \(([^)]*)\)", query["expr"])
        used += re.findall(r"(\w+)[=!][~=]?\"", query["expr"])
        known = {label for sample in got if sample.name in names for label in sample.labels}
        assert set(re.findall(r"\w+", " ".join(used))) <= known, query
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [x.name for x in got if re.sub("_(bucket|count|sum)$", "", x.name) not in page] == []


async def test_clients_cannot_grow_the_label_sets_and_a_removed_model_takes_its_own_along(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as s:

        async def series_after(numbers):
            for number in numbers:
                await s.ask(f"made-up-{number}")
                await s.ask("a", status=400 + number)
                await s.http.post(f"/v1/made-up-{number}")
            return {(x.name, *x.labels.values()) for x in await scrape(s)}

        assert await series_after([0]) == await series_after(range(1, 20))
        await s.apply({"b": instant()})

        async def forgotten():
            return all(sample.labels.get("model") != "a" for sample in await scrape(s))

        await eventually(forgotten)
