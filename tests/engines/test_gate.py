"""The gate: which requests it admits, how it drains, and how it reports its counts."""

import asyncio

from fma_ray import asgi
from fma_ray.engines.gate import GATE_CLOSE_PATH, GATE_DRAIN_PATH
from fma_ray.protocol.engine import AfterDrain
from tests.engines.gate_caller import NEVER_S, GateCaller, ManualGate


async def answer_at_once(scope, receive, send):
    await asgi.send_json(send, {})


async def status(gate, *, ticket):
    return (await gate.infer(ticket=ticket)).status


async def test_it_starts_closed():
    assert await status(GateCaller(answer_at_once), ticket=True) == 503


async def test_a_drain_admits_the_tickets_that_were_issued_and_no_other_requests():
    gate = GateCaller(answer_at_once)
    await gate.open()
    assert await status(gate, ticket=True) == 200
    drain = asyncio.create_task(gate.drain(tickets=2, grace_s=NEVER_S, timeout_s=1))
    while await status(gate, ticket=False) == 200:  # Until the drain has closed the gate.
        pass
    assert not drain.done()
    assert await status(gate, ticket=True) == 200
    await drain
    assert await status(gate, ticket=True) == 503


async def test_a_ticket_that_never_arrives_delays_a_drain_only_for_the_grace_period():
    gate = GateCaller(answer_at_once)
    await gate.open()
    await gate.drain(tickets=1, grace_s=0.01, timeout_s=NEVER_S)
    assert await status(gate, ticket=True) == 503


async def test_a_stream_that_is_cut_off_ends_with_the_event_that_anthropics_clients_raise():
    gate = ManualGate()
    await gate.open()
    call = await gate.begin("/v1/messages")
    fields = {"tickets": 0, "grace_s": 0, "timeout_s": 0, "then": AfterDrain.CUT_OFF}
    assert (await gate.control(GATE_DRAIN_PATH, **fields))["cut_off"] == 1
    assert (await call).body.lstrip().startswith(b"event: error\n")


async def test_a_drain_that_gives_up_leaves_its_requests_running_behind_the_closed_gate():
    gate = ManualGate()
    await gate.open()
    call = await gate.begin()
    counts = await gate.drain(then=AfterDrain.GIVE_UP)
    assert (counts.in_flight, counts.paused) == (1, 0)
    assert await status(gate, ticket=False) == 503
    await call.write(b"data: [DONE]\n\n", last=True)
    assert (await call).body == b"data: [DONE]\n\n"


async def test_the_poll_reports_a_new_request_and_then_at_once_that_the_engine_is_idle():
    gate = ManualGate()
    await gate.open()
    poll = asyncio.create_task(gate.poll(after=0))
    call = await gate.begin(ticket=True, pausable=False)
    busy = await poll
    assert (busy.in_flight, busy.tickets, busy.unticketed) == (1, 1, 0)

    poll = asyncio.create_task(gate.poll(after=busy.version, hold_s=NEVER_S))
    call.leave()
    assert (await poll).in_flight == 0


async def test_closing_the_gate_ends_the_hold_of_a_poll():
    gate = ManualGate()
    await gate.open()
    await gate.begin()
    poll = asyncio.create_task(gate.poll(after=0, hold_s=NEVER_S))
    await gate.counts()
    assert not poll.done()
    await gate.control(GATE_CLOSE_PATH, tickets=0)
    assert (await poll).pausable == 1
