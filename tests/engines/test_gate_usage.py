"""The gate reports a request's tokens and paused time, and the gateway's reader finds them."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray import asgi
from fma_ray.engines.gate import GATE_OPEN_PATH, UsageMeter, usage
from fma_ray.gateway.proxy.usage_reader import UsageReader
from fma_ray.protocol.engine import AfterDrain
from fma_ray.protocol.usage_report import USAGE_HEADER, UsageReport
from tests.engines.gate_caller import NEVER_S, ManualGate
from tests.engines.usage_client import tokens

EVENT = b"data: {}\n\n"


@pytest.fixture
async def gate():
    gate = ManualGate()
    await gate.open()
    return gate


async def send_through(headers, chunks):
    """Return the headers and the body that the gate makes of a response, at a token a chunk."""
    messages, meter = [], UsageMeter()

    async def keep(message):
        messages.append(message)

    send = usage.ReportingResponse(keep, meter).send
    await asgi.send_head(send, 200, headers)
    for chunk in chunks:
        meter.add(completion_tokens=1)
        await asgi.send_chunk(send, chunk)
    return dict(messages[0]["headers"]), b"".join(message["body"] for message in messages[1:])


@settings(derandomize=True, database=None, deadline=None)
@given(
    chunks=st.lists(st.lists(st.sampled_from(b"\xff\n1 d")).map(bytes), min_size=1),
    cuts=st.lists(st.integers(0, 60)),
)
def test_a_client_gets_the_engines_bytes_however_the_stream_is_cut(chunks, cuts):
    headers, sent = asyncio.run(send_through([(b"content-type", asgi.EVENT_STREAM)], chunks))
    reader = UsageReader(None, "")
    reader.read_headers(headers)
    pieces = [sent[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert b"".join(map(reader.filter, pieces)) == b"".join(chunks)
    assert tokens(reader.report) == (0, len(chunks))


async def test_a_stream_that_states_its_length_keeps_it():
    headers = [(b"content-type", asgi.EVENT_STREAM), (b"content-length", b"%d" % len(EVENT))]
    assert (await send_through(headers, [EVENT]))[1] == EVENT


async def test_only_a_caller_that_asks_gets_reports(gate):
    call = await gate.begin(request_id="r")
    await call.write(EVENT, last=True)
    assert ((await call).body, USAGE_HEADER in call.headers) == (EVENT, False)
    assert await gate.look_up("r") is None


async def test_each_chunk_has_the_counts_so_far_and_they_begin_as_unknown(gate):
    call = await gate.begin(usage=True)
    await call.write(EVENT)
    assert call.report == UsageReport(paused_ms=0)
    call.progress.usage.add(prompt_tokens=7)
    call.progress.usage.add(completion_tokens=2)
    await call.write(b"data: [DONE]\n\n")
    assert call.report == UsageReport(prompt_tokens=7, completion_tokens=2, paused_ms=0)
    assert call.body == EVENT + b"data: [DONE]\n\n"


@pytest.mark.parametrize("stream", [True, False])
async def test_a_request_that_the_gate_ends_has_its_tokens(gate, stream):
    call = await gate.begin(stream=stream, usage=True)
    call.progress.usage.add(prompt_tokens=7, completion_tokens=2)
    await gate.drain(then=AfterDrain.CUT_OFF)
    assert b"drain_timeout" in (await call).body
    assert tokens(call.report) == (7, 2)


async def test_pauses_add_up_and_one_that_is_not_over_counts_until_the_client_leaves(
    gate, monkeypatch
):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(usage, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    call = await gate.begin(request_id="r", usage=True)
    for _ in range(2):
        await gate.pause()
        clock.now_s += 1.5
        await gate.open()
        clock.now_s += 100
        call.progress.advance()
    await call.write(EVENT)
    assert call.report.paused_ms == 3000

    await gate.pause()
    clock.now_s += 2
    call.leave()
    await call
    clock.now_s += 100
    assert (await gate.look_up("r")).paused_ms == 5000


async def test_a_look_up_waits_for_the_request_to_end(gate):
    call = await gate.begin(stream=False, request_id="r", usage=True)
    looking = asyncio.create_task(gate.look_up("r"))
    await gate.counts()
    call.progress.usage.add(prompt_tokens=7, completion_tokens=2)
    call.leave()
    assert tokens(await looking) == (7, 2)


async def test_a_look_up_needs_the_requests_own_secret_whatever_the_gate_has_done_since(gate):
    call = await gate.begin(request_id="r", usage=True)
    call.progress.usage.add(prompt_tokens=7)
    call.leave()
    await call
    await gate.drain()
    assert tokens(await gate.look_up("r")) == (7, 0)
    await gate.control(GATE_OPEN_PATH, hang_timeout_s=NEVER_S, secret="after a swap")
    assert tokens(await gate.look_up("r")) == (7, 0)
    for secret in ("after a swap", "wrong", ""):
        assert await gate.look_up("r", secret) is None


async def test_only_the_latest_requests_are_kept_but_a_running_one_always_is(gate, monkeypatch):
    monkeypatch.setattr(usage, "_KEPT_METERS", 2)
    running = await gate.begin(request_id="running", usage=True)
    for request_id in "abc":
        call = await gate.begin(request_id=request_id, usage=True)
        call.leave()
        await call
    running.leave()
    await running
    kept = [name for name in ("a", "b", "c", "running") if await gate.look_up(name)]
    assert kept == ["c", "running"]
