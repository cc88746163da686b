"""Which requests the gate ends as stalled.

To show that a request outlives a limit, a test waits for a later request to stall on that limit.
"""

import asyncio

from fma_ray.engines.gate import GATE_CLOSE_PATH
from tests.engines.gate_caller import ManualGate

HANG_TIMEOUT_S = 0.1
EVENT = b"data: {}\n\n"


async def open_gate():
    gate = ManualGate()
    await gate.open(HANG_TIMEOUT_S)
    return gate


async def close(gate):
    await gate.control(GATE_CLOSE_PATH, tickets=0)


async def stall_message(call):
    await call
    error = (call.events()[-1] if call.status == 200 else call.json())["error"]
    assert error["code"] == "request_stalled"
    return error["message"]


async def outlast_every_limit():
    """Return once a request on another gate has reached the longest limit, and then some."""
    for is_progress_seen in (False, True):
        gate = await open_gate()
        call = await gate.begin(pausable=False)
        if is_progress_seen:
            await call.write(EVENT)
        await close(gate)
        await call


async def test_a_silent_stream_stalls_sooner_than_a_request_whose_progress_cannot_be_seen():
    gate = await open_gate()
    plain = await gate.begin(stream=False, pausable=False)
    stream = await gate.begin(pausable=False)
    await stream.write(EVENT)
    await close(gate)
    assert "no progress for 100" in await stall_message(stream)
    assert not plain.task.done()
    assert "no progress for 500" in await stall_message(plain)
    assert plain.status == 504


async def test_only_time_in_a_switchs_way_counts_and_paused_time_does_not():
    never_closed, paused = await open_gate(), await open_gate()
    calls = [await never_closed.begin(), await paused.begin()]
    await paused.pause()
    await outlast_every_limit()
    assert not any(call.task.done() for call in calls)
    await paused.open(HANG_TIMEOUT_S)
    assert "no progress" in await stall_message(calls[1])


async def test_a_request_does_not_stall_while_it_advances_or_waits_for_one_that_does():
    gate = await open_gate()
    running, queued = await gate.begin(stream=False), await gate.begin()
    unseen = await gate.begin(stream=False, pausable=False)
    await close(gate)
    outlasting = asyncio.create_task(outlast_every_limit())
    while not outlasting.done():
        running.progress.advance()
        await asyncio.wait([outlasting], timeout=HANG_TIMEOUT_S / 10)
    assert not any(call.task.done() for call in (running, queued, unseen))


async def test_a_prefill_gives_every_request_the_longer_limit():
    gate = await open_gate()
    running = await gate.begin()
    running.progress.advance()
    await gate.begin()
    await close(gate)
    assert "no progress for 500" in await stall_message(running)


async def test_a_client_that_does_not_read_is_ended_although_its_tokens_come():
    gate = await open_gate()
    call = await gate.begin()
    call.reading.clear()
    writing = asyncio.create_task(call.write(EVENT))
    while (await gate.pause()).in_flight:  # Each time slice is far shorter than the limit.
        await gate.open(HANG_TIMEOUT_S)
        call.progress.advance()
        await asyncio.wait([call.task], timeout=HANG_TIMEOUT_S / 10)
    writing.cancel()
    call.reading.set()
    assert "its client read nothing" in await stall_message(call)
