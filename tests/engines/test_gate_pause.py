"""The gate's part in a pause: when it pauses, what clients see, and when it may pause again."""

import asyncio

import pytest

from fma_ray.engines.gate import GATE_CLOSE_PATH, GATE_RESUME_PATH, response
from fma_ray.engines.in_flight_record import InFlightReader
from fma_ray.protocol.engine import AfterDrain
from fma_ray.protocol.engine_http import PAUSE_COMMENT, WAKE_PATH
from tests.engines.gate_caller import NEVER_S, ManualGate

EVENT = b"data: {}\n\n"


@pytest.fixture
async def gate():
    gate = ManualGate()
    await gate.open()
    return gate


@pytest.fixture
async def quick_gate(monkeypatch):
    """A gate that sends its comments many times a second."""
    monkeypatch.setattr(response, "_COMMENT_INTERVAL_S", 0)
    monkeypatch.setattr("fma_ray.engines.gate.watcher._MAX_TICK_S", 0.001)
    gate = ManualGate()
    await gate.open()
    return gate


async def test_requests_are_paused_until_the_gate_opens(gate):
    stream, plain = await gate.begin(), await gate.begin(stream=False)
    await stream.write(EVENT)
    counts = await gate.pause()
    assert (counts.in_flight, counts.pausable, counts.paused) == (2, 2, 2)
    assert gate.engine.pauser_calls == ["pause"]
    assert (stream.body, plain.status) == (EVENT + PAUSE_COMMENT, None)
    assert (await gate.open()).paused == 0
    assert gate.engine.pauser_calls == ["pause", "resume"]


async def test_a_switch_without_requests_does_not_involve_the_server(gate):
    await gate.pause()
    await gate.open()
    assert not gate.engine.pauser_calls


async def test_no_request_is_paused_unless_all_can_be(gate):
    await gate.begin()
    other = await gate.begin(pausable=False)
    counts = await gate.pause()
    assert (counts.in_flight, counts.pausable, counts.paused) == (2, 1, 0)
    other.progress.forbid_pause()
    other.progress.allow_pause()
    assert (await gate.pause()).paused == 0
    assert not gate.engine.pauser_calls
    other.leave()
    await other
    assert (await gate.pause()).paused == 1


async def test_a_late_ticket_does_not_reach_a_paused_engine(gate):
    await gate.begin()
    await gate.drain(tickets=1, then=AfterDrain.PAUSE)
    await gate.control(GATE_CLOSE_PATH, tickets=1)
    assert (await gate.infer(ticket=True)).status == 503


async def test_a_resume_by_itself_leaves_the_gate_closed(gate):
    await gate.begin()
    await gate.pause()
    assert (await gate.control(GATE_RESUME_PATH))["paused"] == 0
    assert (await gate.infer()).status == 503
    await gate.open()
    assert gate.engine.pauser_calls == ["pause", "resume"]


async def test_a_client_that_leaves_while_paused_frees_its_request(gate):
    call = await gate.begin()
    paused = await gate.pause()
    call.leave()
    assert (await gate.poll(after=paused.version, hold_s=NEVER_S)).in_flight == 0
    await gate.open()
    assert gate.engine.pauser_calls == ["pause", "resume"]


async def test_paused_requests_that_are_cut_off_get_an_error(gate):
    stream, plain = await gate.begin(), await gate.begin(stream=False)
    await gate.pause()
    assert (await gate.drain(timeout_s=NEVER_S, then=AfterDrain.CUT_OFF)).in_flight == 0
    assert (await stream).events()[-1]["error"]["code"] == "drain_timeout"
    assert (await plain).status == 503


async def test_comments_go_on_until_the_first_token_after_the_resume(quick_gate):
    first, second = await quick_gate.begin(), await quick_gate.begin()
    await quick_gate.pause()
    await first.until_it_has(PAUSE_COMMENT, times=3)
    await quick_gate.open()
    first.progress.advance()
    await first.write(EVENT)
    await second.until_it_has(PAUSE_COMMENT, times=second.body.count(PAUSE_COMMENT) + 3)
    assert first.body.endswith(EVENT)


async def test_a_comment_never_lands_inside_an_event(quick_gate):
    torn, whole = await quick_gate.begin(), await quick_gate.begin()
    await torn.write(b"data: {")
    await quick_gate.pause()
    await whole.until_it_has(PAUSE_COMMENT, times=3)
    await torn.write(b"}\n\n")
    await torn.until_it_has(PAUSE_COMMENT)
    assert torn.body.startswith(EVENT + PAUSE_COMMENT)


async def test_a_comment_that_waits_for_its_client_gives_way_to_the_next_event(gate):
    call = await gate.begin()
    call.reading.clear()
    await gate.pause()
    call.reading.set()
    await call.write(b"data: {")
    await gate.counts()
    assert call.body == b"data: {"


async def test_a_resumed_request_is_not_pausable_until_it_advances_or_is_queued(gate):
    running, queued, leaving = await gate.begin(), await gate.begin(), await gate.begin()
    await gate.pause()
    resumed = await gate.open()
    assert (resumed.pausable, resumed.resume_s) == (0, 0)
    poll = asyncio.create_task(gate.poll(after=resumed.version, hold_s=NEVER_S))
    queued.progress.mark_queued()
    leaving.leave()
    await leaving
    await running.write(EVENT)  # This may be a token from before the pause.
    counts = await gate.counts()
    assert (counts.pausable, counts.resume_s, poll.done()) == (1, 0, False)
    running.progress.advance()
    counts = await poll
    assert counts.pausable == 2
    assert counts.resume_s > 0

    await gate.pause()
    assert (await gate.open()).pausable == 0


async def test_a_wake_forgets_how_long_the_last_resume_took(gate):
    call = await gate.begin()
    await gate.pause()
    await gate.open()
    call.progress.advance()
    before = await gate.pause()
    await gate.control(WAKE_PATH)
    assert before.resume_s > (await gate.poll(after=before.version)).resume_s == 0


async def test_a_request_that_waits_for_its_client_need_not_advance(gate):
    call = await gate.begin()
    call.reading.clear()
    writing = asyncio.create_task(call.write(EVENT))
    await gate.pause()
    assert (await gate.open()).pausable == 1
    writing.cancel()


@pytest.mark.parametrize(("is_resumed", "expected"), [(False, (0, "")), (True, (1, "id"))])
async def test_a_request_is_a_suspect_for_a_crash_only_while_it_runs(
    monkeypatch, is_resumed, expected
):
    record = InFlightReader()
    monkeypatch.setenv(*next(iter(record.env.items())))
    gate = ManualGate()
    await gate.open()
    await gate.begin(request_id="id")
    await gate.pause()
    if is_resumed:
        await gate.open()
    assert record.close() == expected
