"""Paused requests are reported, and they finish whatever an operator does in the meantime."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow

PAUSING = instant(args="--pausable")
DONE = "data: [DONE]\n\n"


class HeldRequest:
    """A request for the model `a`, which makes progress and does not end until `finish`."""

    def __init__(self, server, **fields):
        self._file = server.directory / "finish"
        self.task = asyncio.create_task(server.ask("a", hold=str(self._file), **fields))

    async def finish(self):
        self._file.touch()
        return await self.task


def slow_start(directory, **fields):
    """Return a model whose start holds the device until the file `start` exists."""
    return instant(args=f"--pausable --hold-start {directory}/start", max_wait=0, **fields)


@asynccontextmanager
async def paused_stream(directory):
    """Give a server, and a stream on `a` that stays paused until the file `start` exists."""
    async with stack(directory, {"a": PAUSING, "b": slow_start(directory)}) as server:
        stream = HeldRequest(server, stream=True)
        await server.until("a", in_flight=1)
        preemptor = asyncio.create_task(server.ask("b"))
        await server.until("a", state="asleep", paused=1)
        await server.until("b", state="starting")
        yield server, stream
        assert (await preemptor).status_code == 200


async def model_status(server, name):
    status = (await server.http.get("/fma/v1/status")).json()
    return next(model for model in status["models"] if model["name"] == name)


async def metrics(server, model):
    families = text_string_to_metric_families((await server.http.get("/metrics")).text)
    samples = (sample for family in families for sample in family.samples)
    return {sample.name: sample.value for sample in samples if sample.labels.get("model") == model}


async def test_the_status_the_events_and_the_metrics_show_a_pause(tmp_path):
    async with paused_stream(tmp_path) as (server, stream):
        model, scraped = await model_status(server, "a"), await metrics(server, "a")
        assert (model["paused"], model["waiting"]) == (1, 0)
        assert "b is starting" in model["why_waiting"]
        assert (await server.engines())["a"].in_flight == 0
        assert (scraped["fma_paused_requests"], scraped["fma_queue_depth"]) == (1, 0)
        assert 0 < model["paused_s"] < scraped["fma_paused_oldest_seconds"]

        (tmp_path / "start").touch()
        await server.until("a", state="awake", in_flight=1, paused=0)
        assert (await stream.finish()).text.endswith(DONE)
        events = (await server.http.get("/fma/v1/events?model=a")).json()["events"]
        pause, resume = (event for event in events if event["requests"] == 1)
        assert (pause["kind"], resume["kind"]) == ("pause", "resume")
        assert resume["paused_s"] > model["paused_s"]
        model, scraped = await model_status(server, "a"), await metrics(server, "a")
        assert (model["paused"], model["paused_s"], model["why_waiting"]) == (0, None, None)
        assert (scraped["fma_paused_requests"], scraped["fma_pause_seconds_count"]) == (0, 1)
        assert scraped["fma_pause_seconds_sum"] == resume["paused_s"]


async def test_a_server_that_is_stopping_resumes_a_paused_request_and_waits_for_it(tmp_path):
    async with paused_stream(tmp_path) as (server, stream):

        async def left(count):
            return (await server.http.get("/health")).json().get("requests") == count

        assert await server.controller.wind_down() == 120
        await eventually(lambda: left(2))
        (tmp_path / "start").touch()
        await eventually(lambda: left(1))
        assert (await stream.finish()).text.endswith(DONE)
        await eventually(lambda: left(0))


@pytest.mark.parametrize(("command", "state"), [("sleep", "asleep"), ("stop", "stopped")])
async def test_a_command_waits_for_a_paused_request(tmp_path, command, state):
    async with paused_stream(tmp_path) as (server, stream):
        commanding = asyncio.create_task(getattr(server.controller.admin, command)("a"))
        (tmp_path / "start").touch()
        await server.until("a", state="draining", in_flight=1)
        assert not commanding.done()
        assert (await stream.finish()).text.endswith(DONE)
        assert await commanding == state


async def test_an_applied_drain_timeout_ends_a_stop_that_is_waiting(tmp_path):
    async with stack(tmp_path, {"a": PAUSING}) as server:
        request = HeldRequest(server)
        await server.until("a", in_flight=1)
        stopping = asyncio.create_task(server.controller.admin.stop("a"))
        await server.until("a", state="draining")
        assert (await server.apply({"a": PAUSING | {"drain_timeout": 0}})).status_code == 200
        assert (await request.task).json()["error"]["code"] == "drain_timeout"
        assert await stopping == "stopped"


async def test_a_removed_model_finishes_its_paused_request(tmp_path):
    async with paused_stream(tmp_path) as (server, stream):
        assert (await server.apply({"b": slow_start(tmp_path)})).status_code == 200
        (tmp_path / "start").touch()
        assert (await stream.finish()).text.endswith(DONE)


@pytest.mark.parametrize("pinned", [0, 1])
async def test_a_request_that_a_rollout_pauses_finishes_on_the_old_revision(tmp_path, pinned):
    replicas = {"min": pinned}
    old = PAUSING | {"env": {"REVISION": "old"}, "replicas": replicas}
    new = slow_start(tmp_path, env={"REVISION": "new"}, replicas=replicas)
    async with stack(tmp_path, {"a": old}) as server:
        request = HeldRequest(server, echo=True)
        old_engine = await server.until("a", in_flight=1)
        applying = asyncio.create_task(server.apply({"a": new}))

        async def is_paused():
            return (await model_status(server, "a"))["paused"]

        await eventually(is_paused)
        (tmp_path / "start").touch()
        assert (await applying).status_code == 200
        later = await server.ask("a", echo=True)
        answer = (await request.finish()).json()
        assert (answer["env"]["REVISION"], answer["pid"]) == ("old", old_engine.pid)
        assert later.json()["env"]["REVISION"] == "new"

        async def only_the_new_engine_is_left():
            engines = (await server.controller.admin.status()).launchers[0].engines
            return [engine.id != old_engine.id for engine in engines] == [True]

        await eventually(only_the_new_engine_is_left)


async def test_a_request_that_a_failed_rollout_has_paused_goes_on(tmp_path):
    async with stack(tmp_path, {"a": PAUSING}) as server:
        stream = HeldRequest(server, stream=True)
        await server.until("a", in_flight=1)
        response = await server.apply({"a": instant(args="--crash-in start", max_wait=0)})
        assert "The previous revisions go on serving." in response.json()["error"]["message"]
        assert await server.reasons("a", "pause")
        assert (await stream.finish()).text.endswith(DONE)


async def test_the_status_says_when_a_wait_is_due_to_an_engine_that_cannot_pause(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant(max_wait=0)}) as server:
        request = HeldRequest(server)
        await server.until("a", in_flight=1)
        waiting = asyncio.create_task(server.ask("b"))
        await server.until("a", state="draining")
        assert "cannot" in (await model_status(server, "b"))["why_waiting"]
        assert ((await request.finish()).status_code, (await waiting).status_code) == (200, 200)
