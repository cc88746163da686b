"""Models switch on one device. The engines are processes, behind a real controller and gateway."""

import asyncio
import json
import os
import re
import signal
from dataclasses import replace

import pytest

from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.errors import FmaError
from fma_ray.launcher.downloader import Downloader
from fma_ray.launcher.engine import EngineHandle
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow


async def test_two_models_alternate_on_one_device(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        responses = [await server.ask(model) for model in "aaba"]
        assert [r.headers["x-fma-start"] for r in responses] == ["warm", "awake", "warm", "hot"]
        assert [r.json()["model"] for r in responses] == list("aaba")
        assert int(responses[0].headers["x-fma-wait-ms"]) > 0
        assert responses[1].headers["x-fma-wait-ms"] == "0"
        assert responses[0].json()["pid"] == responses[3].json()["pid"]
        assert await server.states() == {"a": "awake", "b": "asleep"}


async def test_under_contention_each_request_is_answered_by_its_own_awake_model(tmp_path):
    async with stack(tmp_path, dict.fromkeys("abc", instant())) as server:

        async def client(models):
            return [(model, (await server.ask(model)).json()) for model in models]

        runs = await asyncio.gather(
            *(client(order * 10) for order in ["abc", "cab", "a", "bb"] * 3)
        )
        answers = {
            (model, response["model"], response["pid"]) for run in runs for model, response in run
        }
        assert sorted(answer[:2] for answer in answers) == [("a", "a"), ("b", "b"), ("c", "c")]


async def test_a_preemptor_waits_for_the_stream_in_flight_and_later_requests_queue(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        stream = asyncio.create_task(server.ask("a", stream=True, hold=str(tmp_path / "go")))
        await server.until("a", in_flight=1)
        preemptor = asyncio.create_task(server.ask("b"))
        await server.until("a", state="draining", in_flight=1)
        late = asyncio.create_task(server.ask("a"))

        async def both_wait():
            return [m.waiting for m in (await server.controller.admin.status()).models] == [1, 1]

        await eventually(both_wait)
        reasons = [model.why_waiting for model in (await server.controller.admin.status()).models]
        assert reasons == [
            "b is ahead of it in the queue",
            "a is finishing 1 request, which its engine cannot pause",
        ]
        (tmp_path / "go").touch()
        assert (await stream).text.endswith("data: [DONE]\n\n")
        assert (await preemptor).json()["model"] == "b"
        assert (await late).headers["x-fma-start"] == "hot"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_runaway_request_is_cut_off_with_an_error(tmp_path, stream):
    async with stack(tmp_path, {"a": instant(drain_timeout="50ms"), "b": instant()}) as server:
        runaway = asyncio.create_task(server.ask("a", stream=stream, hold="/never"))
        await server.until("a", in_flight=1)
        assert (await server.ask("b")).status_code == 200
        response = await runaway
        assert response.status_code == (200 if stream else 503)
        assert json.loads(response.text.split("data: ")[-1])["error"]["code"] == "drain_timeout"
        assert (await server.ask("a")).headers["x-fma-start"] == "hot"


async def test_the_sleeper_limit_ends_the_least_recently_used_process(tmp_path):
    models = dict.fromkeys("abcd", instant())
    async with stack(
        tmp_path, models, budgets={"sleepers_per_gpu": 2, "eviction": "lru"}
    ) as server:
        pids = {model: (await server.ask(model)).json()["pid"] for model in "abacd"}
        assert await server.states() == {"a": "asleep", "b": "stopped", "c": "asleep", "d": "awake"}
        with pytest.raises(ProcessLookupError):
            os.kill(pids["b"], 0)


async def assert_only_the_bad_one_fails(server, cause):
    for response in await asyncio.gather(server.ask("bad"), server.ask("bad")):
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (503, "engine_start_failed")
        assert re.search(cause, error["message"])
    assert (await server.ask("good")).status_code == 200
    assert await server.states() == {"bad": "failed", "good": "awake"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"args": "--crash-in start"}, "exited with code 3"),
        ({"args": "--crash-in fetch"}, "Its download failed"),
        ({"args": "--hang-in fetch", "start_timeout": "200ms"}, "no progress for 200 ms"),
        ({"engine": "no.such:Engine"}, "Cannot import no.such:Engine"),
        ({"engine": "json:JSONDecoder"}, "not a subclass of fma_ray.Engine"),
        ({"engine": "torch", "model": "./absent"}, "Its directory does not exist"),
    ],
)
async def test_a_model_that_cannot_start_says_why_and_the_others_go_on(tmp_path, fields, cause):
    async with stack(tmp_path, {"bad": instant(**fields), "good": instant()}) as server:
        await assert_only_the_bad_one_fails(server, cause)


async def test_a_start_that_hangs_is_ended_at_its_start_timeout(tmp_path, monkeypatch):
    # The timeout holds for a download too, which may be slower than that.
    monkeypatch.setattr(Downloader, "_is_needless", lambda *_: True)
    bad = instant(args="--hang-in start", start_timeout="200ms")
    async with stack(tmp_path, {"bad": bad, "good": instant()}) as server:
        await assert_only_the_bad_one_fails(server, "took over 200 ms")


@pytest.mark.parametrize("fault", ["--crash-in wake", "--hang-in wake", "--crash-in sleep"])
async def test_an_engine_that_fails_a_transition_is_replaced_unnoticed(
    tmp_path, monkeypatch, fault
):
    async with stack(tmp_path, {"a": instant(args=fault), "b": instant()}) as server:
        first, _ = [await server.ask(model) for model in "ab"]
        if "hang" in fault:
            hung = (await server.engines())["a"]
            timeout_s = property(lambda engine: 0.2 if engine.id == hung.id else 60)
            monkeypatch.setattr(EngineHandle, "switch_timeout_s", timeout_s)
        again = await server.ask("a")
        assert again.headers["x-fma-start"] == "warm"
        assert again.json()["pid"] != first.json()["pid"]


@pytest.mark.parametrize(
    ("level", "kind", "starts"),
    [(1, "", "hot hot"), (2, "", "hot warm"), (2, "--embed", "hot warm")],
)
async def test_output_is_compared_across_every_level_2_sleep(tmp_path, level, kind, starts):
    model = instant(args=f"--garble-after 2 {kind}", sleep_level=level)
    async with stack(tmp_path, {"a": model}) as server:
        await server.ask("a")
        for expected in starts.split():
            await server.controller.admin.sleep("a")
            assert await server.controller.admin.wake("a") == expected


async def test_an_engine_whose_first_sleep_changes_its_output_is_replaced(tmp_path):
    async with stack(tmp_path, {"a": instant(args="--garble-after 1"), "b": instant()}) as server:
        *_, again = [await server.ask(model, max_tokens=1) for model in "aba"]
        assert again.json()["choices"] == [{"text": "sense"}]
        assert "the sleep has changed its output" in (await server.reasons("a", "fail"))[0]


async def test_a_killed_engine_shows_as_failed_and_is_replaced(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        os.kill((await server.ask("a")).json()["pid"], signal.SIGKILL)
        assert "signal 9" in (await server.until("a", state="failed")).message
        os.kill((await server.ask("a")).json()["pid"], signal.SIGKILL)
        assert (await server.ask("a")).status_code == 200  # Before the controller can have heard.


async def test_a_request_that_kills_its_engine_gets_an_error(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        assert (await server.ask("a", die=True)).json()["error"]["code"] == "engine_failed"
        stream = await server.ask("a", die=True, stream=True, chunks=3, interval_s=0.02)
        assert json.loads(stream.text.split("data: ")[-1])["error"]["code"] == "engine_failed"


async def test_preloaded_models_are_asleep_by_the_time_it_is_ready(tmp_path):
    models = {"a": instant(preload=True), "b": instant(), "c": instant(preload=True)}
    async with stack(tmp_path, models) as server:
        await server.ready()
        assert await server.states() == {"a": "asleep", "b": "stopped", "c": "asleep"}


async def test_a_preload_leaves_awake_a_model_that_a_request_has_asked_for(tmp_path):
    model = instant(preload=True, args=f"--hold-start {tmp_path}/start")
    async with stack(tmp_path, {"a": model}) as server:

        async def waits():
            return (await server.controller.admin.status()).models[0].waiting

        await server.until("a", state="starting")
        request = asyncio.create_task(server.ask("a"))
        await eventually(waits)
        (tmp_path / "start").touch()
        assert (await request).headers["x-fma-start"] == "warm"
        await server.ready()
        assert await server.states() == {"a": "awake"}


async def test_a_preload_waits_for_a_device_that_comes_late(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        late = Controller(Config.model_validate({"models": {"a": instant(preload=True)}}))
        late.launchers.expect(set())
        await replace(server, controller=late).ready()
        attached = asyncio.create_task(late.attach("launcher", "node", server.launcher))
        assert await replace(server, controller=late).until("a", state="asleep")
        attached.cancel()


async def test_stop_ends_a_download(tmp_path):
    async with stack(tmp_path, {"a": instant(args="--hang-in fetch")}) as server:

        async def is_now(progress):
            return (await server.launcher.details()).downloads.get("a") == progress

        waiter = asyncio.create_task(server.ask("a"))
        await eventually(lambda: is_now((1, 2)))
        assert await server.controller.admin.stop("a") == "stopped"
        assert "was stopped" in (await waiter).json()["error"]["message"]
        await eventually(lambda: is_now(None))
        assert await server.states() == {"a": "stopped"}


async def test_stop_ends_a_start_that_hangs(tmp_path):
    async with stack(tmp_path, {"a": instant(args="--hang-in start")}) as server:
        waiter = asyncio.create_task(server.ask("a"))
        await server.until("a", state="starting", message="instant engine for a")
        assert await server.controller.admin.stop("a") == "stopped"
        assert "was stopped" in (await waiter).json()["error"]["message"]


async def test_a_new_controller_adopts_the_engines(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as server:
        await server.ask("a")
        await server.ask("b")
        successor = Controller(server.config)
        successor.launchers.expect({"launcher"})
        attached = asyncio.create_task(successor.attach("launcher", "node", server.launcher))
        assert [await successor.admin.wake(model) for model in "ba"] == ["awake", "hot"]
        attached.cancel()


async def test_with_no_device_a_request_is_refused_at_once_with_the_reason(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        alone = Controller(server.config)
        alone.launchers.expect({"gone"})
        alone.launchers.report_problem("gone", "NVML is missing")
        with pytest.raises(FmaError, match=r"(?s)no device.*NVML is missing"):
            await asyncio.wait_for(alone.admin.wake("a"), 60)
