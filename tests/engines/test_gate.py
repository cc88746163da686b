"""The gate's part in the race between a granted request and the next drain."""

import asyncio

import httpx

from fma_ray import asgi
from fma_ray.engines.gate import Gate, Secrets
from fma_ray.protocol.engine_http import SECRET_HEADER, TICKET_HEADER


async def engine(scope, receive, send):
    await asgi.send_json(send, {})


class Caller:
    def __init__(self, app=engine):
        transport = httpx.ASGITransport(Gate(app, Secrets("infer", "control")))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://engine")

    async def control(self, path, **fields):
        return await self.http.post(path, json=fields, headers={SECRET_HEADER: "control"})

    async def infer(self, ticket=""):
        headers = {SECRET_HEADER: "infer", TICKET_HEADER: ticket}
        return (await self.http.post("/v1/completions", headers=headers)).status_code


async def test_it_starts_closed():
    assert await Caller().infer(ticket="1") == 503


async def test_a_drain_admits_the_promised_requests_and_no_others():
    gate = Caller()
    await gate.control("/fma/gate/open")
    assert await gate.infer(ticket="1") == 200
    drain = asyncio.create_task(
        gate.control("/fma/gate/drain", tickets=2, grace_s=600, timeout_s=1)
    )
    while await gate.infer() == 200:
        await asyncio.sleep(0)
    assert not drain.done()
    assert await gate.infer(ticket="1") == 200
    await drain
    assert await gate.infer(ticket="1") == 503


async def test_a_ticket_that_never_comes_holds_a_drain_only_for_the_grace():
    gate = Caller()
    await gate.control("/fma/gate/open")
    await gate.control("/fma/gate/drain", tickets=1, grace_s=0.01, timeout_s=600)
    assert await gate.infer(ticket="1") == 503


async def test_a_stream_that_is_cut_off_ends_with_the_event_that_anthropics_clients_raise():
    async def endless(scope, receive, send):
        await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
        begun.set()
        await asyncio.Event().wait()

    gate, begun = Caller(endless), asyncio.Event()
    await gate.control("/fma/gate/open")
    reply = asyncio.create_task(gate.http.post("/v1/messages", headers={SECRET_HEADER: "infer"}))
    await begun.wait()
    await gate.control("/fma/gate/drain", tickets=0, grace_s=0, timeout_s=0)
    assert (await reply).text.lstrip().startswith("event: error\n")
