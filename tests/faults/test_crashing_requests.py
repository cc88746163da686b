"""A request that crashes its engine costs only that engine, and its client never sees the log."""

import asyncio

import openai
import pytest

from fma_ray import devices
from fma_ray.gateway.proxy import crash_attribution
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow


async def crash(server):
    """Send a request that kills its engine, through OpenAI's client, and return the response."""
    async with openai.AsyncOpenAI(base_url=f"{server.http.base_url}/v1", api_key="none") as client:
        with pytest.raises(openai.APIStatusError, match="crashed on this request") as raised:
            await client.completions.create(model="a", prompt="", extra_body={"die": True})
    return raised.value.response


@pytest.mark.parametrize("replicas", [1, 3])
async def test_one_call_of_the_openai_client_ends_one_engine(tmp_path, replicas):
    models = {"a": instant(replicas={"min": replicas})}
    async with stack(tmp_path, models, held=devices.cpu_slots(replicas, "test")) as server:
        await server.ready()
        await crash(server)
        assert (await server.ask("a")).is_success
        assert len(await eventually(lambda: server.reasons("a", "fail"))) == 1


async def test_requests_that_shared_its_engine_are_served_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(crash_attribution, "_ISOLATION_S", 0.1)  # Each is held for all of it.
    async with stack(tmp_path, {"a": instant()}) as server:
        others = asyncio.gather(*(server.ask("a", hold=str(tmp_path / "go")) for _ in range(3)))
        await server.until("a", in_flight=3)
        await crash(server)
        (tmp_path / "go").touch()
        assert [response.status_code for response in await others] == [200] * 3


async def test_newer_requests_are_served_though_one_of_them_was_blamed(tmp_path, monkeypatch):
    # The request that crashes has the next engine to itself, however slow that is.
    monkeypatch.setattr(crash_attribution, "_ISOLATION_S", 60)
    monkeypatch.setattr(crash_attribution, "_ALL_ISOLATIONS_S", 240)
    async with stack(tmp_path, {"a": instant()}) as server:
        crashing_request = asyncio.create_task(
            server.ask("a", hold=str(tmp_path / "die"), die=True)
        )
        pid = (await server.until("a", in_flight=1)).pid
        others = asyncio.gather(*(server.ask("a", hold=str(tmp_path / "go")) for _ in range(3)))
        await server.until("a", in_flight=4)
        (tmp_path / "die").touch()
        await eventually(lambda: server.reasons("a", "fail"))
        (tmp_path / "go").touch()
        assert "crashed on this request" in (await crashing_request).text
        assert pid not in [response.json()["pid"] for response in await others]
        assert len(await server.reasons("a", "fail")) == 2


async def test_a_client_that_goes_on_sending_it_locks_nobody_else_out(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as server:
        for _ in range(5):
            await crash(server)
            assert (await server.ask("a")).is_success


async def test_an_inference_client_gets_the_cause_and_never_the_log(tmp_path, caplog):
    async with stack(
        tmp_path, {"a": instant(), "broken": instant(args="--crash-in start")}
    ) as server:
        await server.ask("a", print="Somebody else's prompt.", times=1)
        for response in (
            await crash(server),
            await server.ask("broken"),
            await server.ask("broken"),
        ):
            message = response.json()["error"]["message"]
            assert "`fma logs " in message
            assert "\n" not in message
            assert not any(text in message for text in ("Somebody", "injected", "instant engine"))
        woken = await server.http.post("/fma/v1/wake", json={"model": "broken"})
        assert "injected fault in start" in woken.text
        assert "Somebody else's prompt." in await server.log("a")
        # Under Ray, the server's own log is a file that anybody can read.
        assert "Somebody" not in caplog.text
