"""A request that crashes its engine costs that engine and no more, and tells its client no log."""

import asyncio

import openai
import pytest

from fma_ray import devices
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow


async def crash(s, **options):
    client = openai.AsyncOpenAI(base_url=f"{s.http.base_url}/v1", api_key="none")
    with pytest.raises(openai.APIStatusError, match="crashed on this request") as raised:
        await client.completions.create(model="a", prompt="", extra_body={"die": True}, **options)
    return raised.value.response


@pytest.mark.parametrize("replicas", [1, 3])
async def test_one_call_of_the_openai_client_ends_one_engine(tmp_path, replicas):
    models, held = {"a": instant(replicas={"min": replicas})}, devices.cpu_slots(replicas, "test")
    async with stack(tmp_path, models, held=held) as s:
        await s.ready()
        await crash(s)
        assert (await s.ask("a")).is_success
        assert len(await s.reasons("a", "fail")) == 1


async def test_requests_that_shared_its_engine_are_served_by_the_next(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as s:
        others = asyncio.gather(*(s.ask("a", hold=str(tmp_path / "go")) for _ in range(3)))
        await s.until("a", in_flight=3)
        await crash(s)
        (tmp_path / "go").touch()
        assert [reply.status_code for reply in await others] == [200] * 3


async def test_newer_requests_are_served_though_one_of_them_was_blamed(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as s:
        crashing_request = asyncio.create_task(s.ask("a", hold=str(tmp_path / "die"), die=True))
        pid = (await s.until("a", in_flight=1)).pid
        others = asyncio.gather(*(s.ask("a", hold=str(tmp_path / "go")) for _ in range(3)))
        await s.until("a", in_flight=4)
        (tmp_path / "die").touch()
        await eventually(lambda: s.reasons("a", "fail"))
        (tmp_path / "go").touch()
        assert "crashed on this request" in (await crashing_request).text
        assert pid not in [reply.json()["pid"] for reply in await others]
        assert len(await s.reasons("a", "fail")) == 2


async def test_a_client_that_goes_on_sending_it_locks_nobody_else_out(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as s:
        for _ in range(5):
            await crash(s)
            assert (await s.ask("a")).is_success


async def test_an_inference_client_gets_the_cause_and_never_the_log(tmp_path, caplog):
    async with stack(tmp_path, {"a": instant(), "broken": instant(args="--crash-in start")}) as s:
        await s.ask("a", print="Somebody else's prompt.", times=1)
        for reply in (await crash(s), await s.ask("broken"), await s.ask("broken")):
            message = reply.json()["error"]["message"]
            assert ("`fma logs " in message, "\n" in message) == (True, False)
            assert not any(text in message for text in ("Somebody", "injected", "instant engine"))
        woken = await s.http.post("/fma/v1/wake", json={"model": "broken"})
        assert "injected fault in start" in woken.text
        assert "Somebody else's prompt." in await s.log("a")
        assert "Somebody" not in caplog.text  # Under Ray, that is a file which anybody can read.
