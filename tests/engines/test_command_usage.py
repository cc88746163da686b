"""The tokens of a command's server and of llama-server are counted, and clients see none of it."""

import re
from contextlib import asynccontextmanager

import httpx
import pytest

from fma_ray.engines.llama_cpp import flags
from testkit import gguf_models
from testkit.doubles.command_server import command
from testkit.processes import LLAMA_SERVER
from testkit.stack import stack
from tests.engines.llama_servers import llama_servers
from tests.engines.usage_client import WITH_USAGE, call, events, stated, tokens

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GENERATE = {"model": "m", "do": "generate", "stream": True}
QUESTION = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "temperature": 0}
# What differs between two of llama-server's answers to one request.
VARYING = re.compile(
    rb'"(id|created|model|\w+_ms|\w+_per_second|cache_n|prompt_n|cached_tokens)":[^,}]+'
)


@asynccontextmanager
async def served(directory, **model):
    """Yield a stack that serves `model` as "m", and the route to its engine."""
    async with stack(directory, {"m": model}) as s:
        await s.controller.admin.wake("m")
        [(route, _)] = (await s.launcher.inventory()).engines
        yield s, route


def has_three_events(body):
    return body.count(b"\n\n") >= 3


@pytest.mark.parametrize(
    ("accepted", "attempts", "whole", "cut_short"),
    [
        ("include_usage,continuous_usage_stats", 1, (5, 6), (5, 6)),
        ("include_usage", 2, (5, 6), (None, 3)),
        ("none", 3, (None, None), (None, 3)),
    ],
)
async def test_a_server_is_asked_for_as_much_as_it_accepts(
    tmp_path, accepted, attempts, whole, cut_short
):
    async with served(tmp_path, command=command(f"--stream-options {accepted}")) as (s, route):
        # A request that is itself at fault teaches the proxy nothing.
        refusal, report = await call(route, CHAT, GENERATE | {"status": 400})
        assert (events(refusal), tokens(report)) == ([{"error": "Refused."}], (None, None))

        for requests_so_far in (3 + attempts, 3 + attempts + 1):
            body, report = await call(route, CHAT, GENERATE)
            event = b'data: {"model": "m", "choices": [{"text": "ab"}], "request": %d}\n\n'
            assert body == 3 * (event % requests_so_far) + b"data: [DONE]\n\n"
            assert tokens(report) == whole

        *_, report = await call(route, CHAT, GENERATE | {"wait": True}, until=has_three_events)
        assert tokens(report) == cut_short
        assert tokens((await call(route, CHAT, GENERATE | {"stream": False}))[1]) == (5, 6)
        if accepted != "none":
            body, report = await call(route, CHAT, GENERATE | WITH_USAGE)
            assert stated(body) == tokens(report) == whole

        traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
        seen = await s.http.post(CHAT, json={"model": "m"}, headers={"traceparent": traceparent})
        assert seen.json()["headers"]["traceparent"] == traceparent


def direct_client():
    """Return a client of the one llama-server that runs, which goes around the engine's proxy."""
    [server] = llama_servers()
    url = f"http://127.0.0.1:{flags.value(server.cmdline(), ('--port',))}"
    key = {"authorization": f"Bearer {server.environ()['LLAMA_API_KEY']}"}
    return httpx.AsyncClient(base_url=url, headers=key, timeout=60, verify=False)


async def test_llama_server_is_counted_exactly_and_its_streams_are_unchanged(tmp_path):
    model = str(gguf_models.make_chat(tmp_path / "m.gguf", context=65536))
    async with served(tmp_path, model=model) as (_, route), direct_client() as direct:
        for path, fields in [(CHAT, QUESTION), (COMPLETIONS, QUESTION | {"prompt": "Hello"})]:
            body, report = await call(route, path, fields)
            assert stated(body) == tokens(report) == (5, 6)
            for options in ({}, WITH_USAGE, {"timings_per_token": True}):
                request = fields | {"stream": True} | options
                body, report = await call(route, path, request)
                expected = (await direct.post(path, json=request)).content
                assert VARYING.sub(b"", body) == VARYING.sub(b"", expected)
                assert tokens(report) == (5, 6)

        streamed = QUESTION | {"stream": True}
        for path, fields, expected in [
            (CHAT, {"n": 2}, (5, 12)),
            (CHAT, {"n": 2} | WITH_USAGE, (5, 12)),
            (COMPLETIONS, {"prompt": ["a", "bcd"], "n": 2}, (4, 24)),
            ("/v1/messages", {}, (5, 6)),
            ("/v1/messages", {"stream": False}, (5, 6)),
            ("/v1/responses", {"input": "Hello", "max_output_tokens": 6}, (5, 6)),
        ]:
            assert tokens((await call(route, path, streamed | fields))[1]) == expected, path

        # The sockets' buffers hold far fewer tokens, so it cannot end before its client has left.
        endless = streamed | {"max_tokens": 60_000, "ignore_eos": True}
        body, _, report = await call(route, CHAT, endless, until=has_three_events)
        assert report.prompt_tokens == 5
        assert body.count(b'"content":"') <= report.completion_tokens < 60_000


async def test_llama_server_is_recognised_when_it_runs_as_a_command(tmp_path):
    model = gguf_models.make_chat(tmp_path / "m.gguf")
    line = f"{LLAMA_SERVER} --host 127.0.0.1 --port ${{PORT}} --model {model} --threads 1"
    async with served(tmp_path, command=line) as (_, route):
        body, report = await call(route, CHAT, QUESTION | {"stream": True})
        assert (tokens(report), b'"usage"' in body) == ((5, 6), False)
        assert "timings" in events(body)[-1]
