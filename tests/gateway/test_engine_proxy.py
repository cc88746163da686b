"""A provider follows the same proxy rules as the gateway, here in front of a scripted engine."""

import hashlib
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, TestClient, TestServer

from fma_ray.protocol.engine_http import SECRET_HEADER, TICKET_HEADER
from k8s_bridge import names
from k8s_bridge.programs.provider import Provider

SECRET = "inference-secret"


@asynccontextmanager
async def bound_provider(directory, engine_handler):
    """Yield a client of a provider that forwards to `engine_handler`."""
    async with (
        RawTestServer(engine_handler) as engine,
        TestClient(TestServer(Provider(directory).app)) as provider,
    ):
        (directory / "url").write_text(str(engine.make_url("/").origin()))
        (directory / "secret").write_text(SECRET)
        token = hashlib.sha256(SECRET.encode()).hexdigest()
        await provider.put(names.PROVIDER_SERVING, headers={"authorization": f"Bearer {token}"})
        yield provider


def engine_that_dies_after_one_chunk(content_type):
    async def handle(request):
        response = web.StreamResponse(headers={"content-type": content_type})
        await response.prepare(request)
        await response.write(b"data: {}\n\n")
        request.transport.close()
        return response

    return handle


async def test_the_engine_gets_the_request_without_the_clients_credentials(tmp_path):
    async def echo(request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        return web.json_response([request.raw_path, await request.text(), headers])

    private = {"Authorization": "Bearer k", "X-Api-Key": "k", "Cookie": "c=1", TICKET_HEADER: "1"}
    sent = private | {"traceparent": "t", SECRET_HEADER: "wrong"}
    async with bound_provider(tmp_path, echo) as provider:
        response = await provider.post("/v1/completions?a=%26", data="{}", headers=sent)
        target, body, seen = await response.json()
    assert (target, body) == ("/v1/completions?a=%26", "{}")
    assert (seen["traceparent"], seen["content-length"], seen[SECRET_HEADER]) == ("t", "2", SECRET)
    assert not {name.lower() for name in private} & seen.keys()


@pytest.mark.parametrize(
    ("path", "start"), [("/v1/completions", 'data: {"error"'), ("/v1/messages", "event: error")]
)
async def test_a_broken_stream_ends_with_an_error_event(tmp_path, path, start):
    engine = engine_that_dies_after_one_chunk("text/event-stream")
    async with bound_provider(tmp_path, engine) as provider:
        text = await (await provider.post(path)).text()
    last_event = text.strip().split("\n\n")[-1]
    assert last_event.startswith(start)
    assert "engine_failed" in last_event


async def test_half_of_any_other_body_is_not_taken_for_a_whole_one(tmp_path):
    engine = engine_that_dies_after_one_chunk("application/json")
    async with bound_provider(tmp_path, engine) as provider:
        with pytest.raises(aiohttp.ClientError):
            await (await provider.post("/v1/completions")).read()
