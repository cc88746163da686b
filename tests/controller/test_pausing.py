"""Requests are paused and resumed across switches, behind a real controller and gateway."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest

from fma_ray.launcher import health
from testkit.stack import eventually, instant, stack
from testkit.streams import engine_client, open_stream

pytestmark = pytest.mark.slow

PAUSABLE = instant(args="--pausable", max_wait=1)
# Model b cannot pause. So while it has a request, the requests of a stay paused.
MODELS = {"a": PAUSABLE, "b": instant(max_wait=1)}


@pytest.fixture
def go(tmp_path):
    """A path on which a request can `hold`."""
    return tmp_path / "go"


@asynccontextmanager
async def b_in_the_way(server, paused=1):
    """Have b take the device from a, and keep it until the block ends."""
    async with open_stream(server.http, "b", hold="/never"):
        yield await server.until("a", state="asleep", paused=paused)


async def why_waiting(server, model):
    status = await server.controller.admin.status()
    return next(each.why_waiting for each in status.models if each.name == model) or ""


async def test_long_requests_are_paused_for_another_model_and_end_whole(tmp_path, go):
    async with stack(tmp_path, MODELS) as server:
        await server.ask("b")
        long = {"chunks": 100, "interval_s": 0.01, "hold": str(go)}
        plain = asyncio.create_task(server.ask("a", **long))
        async with open_stream(server.http, "a", **long) as stream:
            await server.until("a", in_flight=2)
            for _ in range(3):
                assert (await server.ask("b")).headers["x-fma-start"] == "hot"
                await server.until("a", state="awake")
            go.touch()
            assert await stream.end() == "whole"
        assert [event["index"] for event in stream.events] == list(range(100))
        assert stream.comments >= 3
        assert (await plain).json()["tokens"] == list(range(100))
        assert (await plain).json()["wakes"] == 3
        assert len(await server.reasons("a", "pause")) == 3
        assert len(await server.reasons("a", "resume")) == 3


async def test_two_long_streams_take_turns_although_each_prefill_outlasts_a_switch(tmp_path):
    async with stack(tmp_path, dict.fromkeys("ab", PAUSABLE)) as server:
        long = {"chunks": 10**6, "interval_s": 0.01, "prefill_s": 0.1}
        async with (
            open_stream(server.http, "a", **long) as a,
            open_stream(server.http, "b", **long) as b,
        ):

            async def both_have_been_resumed_twice():
                return all(stream.events[-1]["wakes"] >= 2 for stream in (a, b))

            await eventually(both_have_been_resumed_twice)
        for stream in (a, b):
            assert [event["index"] for event in stream.events] == list(range(len(stream.events)))
            # It has advanced after every wake.
            assert {event["wakes"] for event in stream.events} >= {0, 1, 2}


async def test_a_client_that_leaves_while_paused_frees_its_request(tmp_path, go):
    async with stack(tmp_path, MODELS) as server:
        client = asyncio.create_task(server.ask("a", hold="/never"))
        await server.until("a", in_flight=1)
        async with open_stream(server.http, "b", hold=str(go)) as other:
            await server.until("a", state="asleep", paused=1)
            client.cancel()
            await server.until("a", state="asleep", paused=0)
            go.touch()
            assert await other.end() == "whole"
        await server.until("b", state="awake", in_flight=0)
        assert await server.reasons("a", "wake") == []


async def test_a_paused_engine_that_is_killed_gives_its_stream_an_error(tmp_path):
    async with (
        stack(tmp_path, MODELS) as server,
        open_stream(server.http, "a", hold="/never") as stream,
    ):
        async with b_in_the_way(server) as sleeper:
            os.kill(sleeper.pid, signal.SIGKILL)
            assert await stream.end() == "engine_failed"
        assert (await server.ask("a")).headers["x-fma-start"] == "warm"


async def test_a_paused_engine_that_hangs_is_ended_by_its_health_check(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_CHECK_INTERVAL_S", 0.1)
    async with (
        stack(tmp_path, MODELS) as server,
        open_stream(server.http, "a", hold="/never") as stream,
        b_in_the_way(server) as sleeper,
    ):
        # Any earlier, a slow machine could exceed the timeout.
        assert (await server.apply(MODELS | {"a": PAUSABLE | {"hang_timeout": 1}})).is_success
        os.kill(sleeper.pid, signal.SIGSTOP)
        assert await stream.end() == "engine_failed"
        assert "hang_timeout" in (await server.until("a", state="failed")).message


async def test_a_restarted_controller_resumes_the_paused_requests(tmp_path, go):
    async with (
        stack(tmp_path, MODELS) as server,
        open_stream(server.http, "a", hold=str(go)) as stream,
    ):
        async with b_in_the_way(server):
            await server.restart_controller()
            await server.until("a", state="asleep", paused=1)
            go.touch()
        assert await stream.end() == "whole"


async def test_an_apply_lets_a_sleeper_finish_its_paused_requests_before_it_stops(tmp_path, go):
    models = MODELS | {"a": PAUSABLE | {"args": "--pausable --switch-s 0"}}
    async with (
        stack(tmp_path, MODELS) as server,
        open_stream(server.http, "a", hold=str(go)) as stream,
    ):
        async with b_in_the_way(server) as sleeper:
            applied = asyncio.create_task(server.apply(models))

            async def has_begun():
                return applied.done() or server.controller.registry.current.trials

            await eventually(has_begun)
        go.touch()
        assert await stream.end() == "whole"
        assert (await applied).status_code == 200

        async def is_gone():
            return sleeper.id not in (await server.launcher.details()).engines

        await eventually(is_gone)
        assert (await server.ask("a")).status_code == 200


@pytest.mark.parametrize("model", [instant(), PAUSABLE], ids=["engine", "request"])
async def test_what_cannot_be_paused_is_drained_and_the_waiter_is_told_why(tmp_path, go, model):
    async with (
        stack(tmp_path, {"a": model, "b": instant(max_wait=0)}) as server,
        open_stream(server.http, "a", hold=str(go), unpausable=True) as stream,
    ):
        waiter = asyncio.create_task(server.ask("b"))
        await server.until("a", state="draining", in_flight=1)

        async def is_told_why():
            return "cannot" in await why_waiting(server, "b")

        await eventually(is_told_why)
        go.touch()
        assert await stream.end() == "whole"
        assert (await waiter).status_code == 200
        assert await server.reasons("a", "pause") == []


async def test_a_drain_timeout_cuts_off_requests_that_could_have_been_paused(tmp_path):
    async with (
        stack(tmp_path, MODELS | {"a": PAUSABLE | {"drain_timeout": "200ms"}}) as server,
        open_stream(server.http, "a", hold="/never") as stream,
    ):
        assert (await server.ask("b")).status_code == 200
        assert await stream.end() == "drain_timeout"
        assert await server.reasons("a", "pause") == []


async def test_a_request_that_races_with_a_sleep_holds_no_device(tmp_path, go, monkeypatch):
    async with stack(tmp_path, dict.fromkeys("ab", instant(gpu=0.5))) as server:
        for model in "ab":
            await server.ask(model)
        await server.until("a", in_flight=0)
        ordered, has_arrived = asyncio.Event(), asyncio.Event()
        sleep = server.launcher.sleep

        async def late_sleep(*arguments):
            ordered.set()
            await has_arrived.wait()
            return await sleep(*arguments)

        monkeypatch.setattr(server.launcher, "sleep", late_sleep)
        [route] = (await server.controller.routing.routes(None)).routes["a"]
        command = asyncio.create_task(server.controller.admin.sleep("a"))
        await ordered.wait()
        # This is a gateway that has yet to hear that the route is withdrawn.
        async with engine_client(route) as stale, open_stream(stale, "a", hold=str(go)) as stream:
            has_arrived.set()
            assert await server.controller.admin.sleep("b") == "asleep"
            assert await server.controller.admin.wake("b") == "hot"
            assert not command.done()
            go.touch()
            assert await stream.end() == "whole"
        assert await command == "asleep"


async def test_models_switch_beside_a_slow_start(tmp_path, go):
    half = instant(gpu=0.5)
    models = {"a": half, "b": half, "slow": half | {"args": f"--hold-start {go}"}}
    async with stack(tmp_path, models) as server:
        for model in "ab":
            await server.ask(model)
        first = asyncio.create_task(server.ask("slow"))
        await server.until("slow", state="starting")
        starts = [(await server.ask(model)).headers["x-fma-start"] for model in "abab"]
        assert starts[1:] == ["hot"] * 3
        assert (await server.states())["slow"] == "starting"
        go.touch()
        assert (await first).status_code == 200
