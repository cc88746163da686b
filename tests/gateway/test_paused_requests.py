"""What the clients of paused requests see through the gateway."""

import asyncio
import json
import os
import signal

import openai
import pytest
import pytest_asyncio

from testkit.stack import instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    models = {"paused": instant(args="--pausable"), "other": instant()}
    async with stack(tmp_path_factory.mktemp("paused"), models) as running:
        await running.ask("other")  # A time slice is far shorter before a wake than before a start.
        yield running


async def pause(s, release, in_flight):
    """Pause the requests of the model "paused", and keep them so until `release` exists."""
    await s.until("paused", in_flight=in_flight)
    other = asyncio.create_task(s.ask("other", hold=str(release)))
    await s.until("other", in_flight=1)
    return other


async def test_openais_client_reads_a_stream_whole_across_a_pause(s, tmp_path):
    release = tmp_path / "release"
    url = f"{s.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        extra = {"chunks": 3, "hold": str(release)}
        stream = await client.completions.create(
            model="paused", prompt="", stream=True, extra_body=extra
        )
        other = await pause(s, release, in_flight=1)
        release.touch()
        assert [chunk.index async for chunk in stream] == [0, 1, 2]
    await other


async def test_when_a_paused_engine_dies_a_stream_gets_an_error_and_a_plain_request_is_resent(
    s, tmp_path
):
    release = tmp_path / "release"
    request = {"model": "paused", "hold": str(release)}
    stream = asyncio.create_task(s.ask(**request, stream=True, chunks=0))
    plain = asyncio.create_task(s.ask(**request))
    other = await pause(s, release, in_flight=2)
    pid = (await s.engines())["paused"].pid
    os.kill(pid, signal.SIGSEGV)  # Unlike SIGKILL, this is a crash, for which a request is sought.
    first_line, *_, last_line = (await stream).text.strip().splitlines()
    assert first_line == ": paused"
    assert json.loads(last_line.removeprefix("data: "))["error"]["code"] == "engine_failed"
    release.touch()
    assert (await plain).json()["pid"] != pid
    await other
