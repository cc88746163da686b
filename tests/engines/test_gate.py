"""The gate: which requests it admits, how it drains, and how it reports its load."""

import asyncio

import httpx

from fma_ray import asgi
from fma_ray.engines.gate import GATE_DRAIN_PATH, GATE_LOAD_PATH, GATE_OPEN_PATH, Gate, GateSecrets
from fma_ray.protocol.engine_http import SECRET_HEADER, TICKET_HEADER

NEVER_S = 600  # A deadline that no test reaches.


async def answer_at_once(scope, receive, send):
    await asgi.send_json(send, {})


class EndlessStream:
    """An engine that begins a stream, and never ends it."""

    def __init__(self):
        self.has_begun = asyncio.Event()

    async def __call__(self, scope, receive, send):
        await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
        self.has_begun.set()
        await asyncio.Event().wait()


class GateCaller:
    """A new gate in front of `engine`, with the calls that a launcher and a gateway make to it."""

    def __init__(self, engine=answer_at_once):
        gate = Gate(engine, GateSecrets(inference="inference", control="control"))
        self._http = httpx.AsyncClient(
            transport=httpx.ASGITransport(gate), base_url="http://engine"
        )

    async def control(self, path, **fields):
        response = await self._http.post(path, json=fields, headers={SECRET_HEADER: "control"})
        return response.json()

    async def infer(self, path="/v1/completions", *, ticket=False):
        headers = {SECRET_HEADER: "inference", TICKET_HEADER: "1" if ticket else ""}
        return await self._http.post(path, headers=headers)

    async def status(self, *, ticket):
        return (await self.infer(ticket=ticket)).status_code


async def test_it_starts_closed():
    assert await GateCaller().status(ticket=True) == 503


async def test_a_drain_admits_the_tickets_that_were_issued_and_no_other_requests():
    gate = GateCaller()
    await gate.control(GATE_OPEN_PATH)
    assert await gate.status(ticket=True) == 200
    drain = asyncio.create_task(
        gate.control(GATE_DRAIN_PATH, tickets=2, grace_s=NEVER_S, timeout_s=1)
    )
    while await gate.status(ticket=False) == 200:  # Until the drain has closed the gate.
        await asyncio.sleep(0)
    assert not drain.done()
    assert await gate.status(ticket=True) == 200
    await drain
    assert await gate.status(ticket=True) == 503


async def test_a_ticket_that_never_arrives_delays_a_drain_only_for_the_grace_period():
    gate = GateCaller()
    await gate.control(GATE_OPEN_PATH)
    await gate.control(GATE_DRAIN_PATH, tickets=1, grace_s=0.01, timeout_s=NEVER_S)
    assert await gate.status(ticket=True) == 503


async def test_a_stream_that_is_cut_off_ends_with_the_event_that_anthropics_clients_raise():
    engine = EndlessStream()
    gate = GateCaller(engine)
    await gate.control(GATE_OPEN_PATH)
    response = asyncio.create_task(gate.infer("/v1/messages"))
    await engine.has_begun.wait()
    assert (await gate.control(GATE_DRAIN_PATH, tickets=0, grace_s=0, timeout_s=0))["cut_off"] == 1
    assert (await response).text.lstrip().startswith("event: error\n")


async def test_the_load_poll_reports_a_new_request_and_then_at_once_that_the_engine_is_idle():
    engine = EndlessStream()
    gate = GateCaller(engine)
    await gate.control(GATE_OPEN_PATH)
    poll = asyncio.create_task(gate.control(GATE_LOAD_PATH, after=0, hold_s=0))
    request = asyncio.create_task(gate.infer(ticket=True))
    busy = await poll
    assert (busy["in_flight"], busy["tickets"], busy["unticketed"]) == (1, 1, 0)

    poll = asyncio.create_task(gate.control(GATE_LOAD_PATH, after=busy["changes"], hold_s=NEVER_S))
    request.cancel()
    assert (await poll)["in_flight"] == 0
