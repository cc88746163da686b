"""An apply adds, changes and removes models while they serve."""

import asyncio

import pytest

from fma_ray.launcher.zygote_pool import MAX_ZYGOTES
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow

HALF = instant(gpu=0.5)


async def test_models_are_added_changed_and_removed_and_the_rest_is_left_alone(tmp_path):
    async with stack(tmp_path, dict.fromkeys(["same", "tuned", "gone"], HALF)) as server:
        pids = [(await server.ask(model)).json()["pid"] for model in ("gone", "same", "tuned")]
        models = {"same": instant(gpu="50%"), "tuned": HALF | {"max_wait": "1m"}, "new": HALF}
        preview = (await server.apply(models, dry_run=True)).json()
        assert (await server.ask("new")).status_code == 404
        assert preview == (await server.apply(models)).json()
        assert [tuple(change.values()) for change in preview["changes"]] == [
            ("tuned", "update", ["max_wait: 30 -> 60"]),
            ("new", "add", ["none"]),
            ("gone", "remove", []),
        ]
        assert [(await server.ask(model)).status_code for model in ("new", "gone")] == [200, 404]
        assert [(await server.ask(model)).json()["pid"] for model in ("same", "tuned")] == pids[1:]
        assert "gone" not in await server.engines()
        assert (await server.apply(models)).json() == {"changes": []}


@pytest.mark.parametrize("replacement", [{"a": instant(env={"TOKEN": "hush"}, aliases="x")}, {}])
async def test_a_model_that_changes_or_goes_finishes_its_requests(tmp_path, replacement):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        stream = asyncio.create_task(server.ask("a", stream=True, hold=str(tmp_path / "go")))
        old = await server.until("a", in_flight=1)
        applying = asyncio.create_task(server.apply({"b": instant(), **replacement}))
        await server.until("a", state="draining")
        (tmp_path / "go").touch()
        assert (await stream).text.endswith("data: [DONE]\n\n")
        assert ((await applying).status_code, "hush" in (await applying).text) == (200, False)
        response = (await server.ask("x", echo=True)).json()
        if replacement:
            assert response["env"]["TOKEN"] == "hush"
        else:
            assert "error" in response

        async def old_is_gone():
            return old.id not in (await server.launcher.details()).engines

        await eventually(old_is_gone)


@pytest.mark.parametrize(
    ("models", "sections", "message"),
    [
        ({"b": instant(gpu=2)}, {}, "b can never fit: it needs 2 GPUs"),
        ({"b": instant(replicas={"min": 1})}, {}, "replicas.min holds the devices"),
        ({"b": instant(model="./absent")}, {}, "b: there is no directory ./absent on any launcher"),
        ({"b": instant(prority=1)}, {}, "models.b.prority: unknown key. Did you mean priority?"),
        ({}, {"budgets": {"sleepers_per_gpu": 1}}, "budgets.sleepers_per_gpu is 8, and would be 1"),
    ],
)
async def test_one_problem_refuses_the_whole_apply(tmp_path, models, sections, message):
    async with stack(tmp_path, {"a": instant()}) as server:
        response = await server.apply({"good": instant(), **models}, **sections)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_config")
        assert message in response.json()["error"]["message"]
        assert await server.states() == {"a": "stopped"}


async def test_a_model_that_serves_is_not_replaced_by_one_that_cannot_be_fetched(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        pid = (await server.ask("a")).json()["pid"]
        assert (
            "Cannot import no.such" in (await server.apply({"a": instant(engine="no.such:E")})).text
        )
        assert (await server.ask("a")).json()["pid"] == pid


async def test_zygotes_of_earlier_configs_do_not_use_up_the_room_for_new_ones(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        for number in range(MAX_ZYGOTES + 1):
            await server.apply({"a": instant(env={"INSTANT_SETTING": str(number)})})
            response = await server.ask("a", echo=True)
            engine = await server.until("a", pid=response.json()["pid"])
            assert (engine.start, response.json()["seen_at_import"]) == ("warm", str(number))
