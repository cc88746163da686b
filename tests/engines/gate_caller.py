"""Calls a gate in this process as a launcher and a gateway do, with no server between them."""

import asyncio
import json
from dataclasses import asdict
from functools import partial
from urllib.parse import quote

from fma_ray import asgi
from fma_ray.engines.gate import (
    GATE_COUNTS_PATH,
    GATE_DRAIN_PATH,
    GATE_OPEN_PATH,
    GATE_PATH,
    Gate,
    GateCounts,
    GateSecrets,
    current_request,
)
from fma_ray.gateway.proxy.usage_reader import UsageReader
from fma_ray.model_files.identity import identify
from fma_ray.protocol.engine import AfterDrain, Drain
from fma_ray.protocol.engine_http import (
    ADAPTER_HEADER,
    INFERENCE_PATHS,
    REQUEST_HEADER,
    SECRET_HEADER,
    TICKET_HEADER,
)
from fma_ray.protocol.usage_report import USAGE_HEADER, USAGE_PATH
from fma_ray.tasks import until

NEVER_S = 600  # A deadline that no test reaches.


def adapter_entry(directory):
    """Return the fields that a launcher gives an engine for the adapter in `directory`."""
    identity = identify([directory])
    return {"id": identity.contents, "path": str(directory), **asdict(identity)}


class Call:
    """One request and its response so far. Awaiting it waits for the end, and returns it."""

    def __init__(self, gate, path, fields, headers):
        self.status = None
        self.headers = {}
        self.body = b""
        self.reading = asyncio.Event()  # While it is clear, the connection takes no more bytes.
        self.reading.set()
        self._usage = UsageReader(None, "")
        self._unsent = [{"type": "http.request", "body": json.dumps(fields).encode()}]
        self._is_over = asyncio.Event()
        self._changed = asyncio.Event()
        headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
        self.task = asyncio.create_task(gate(scope, self._receive, self._send))

    def __await__(self):
        yield from self.task.__await__()
        return self

    @property
    def report(self):
        return self._usage.report

    def json(self):
        return json.loads(self.body)

    def events(self):
        """Return the value of each JSON event of a stream."""
        lines = self.body.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    async def until_it_has(self, text, times=1):
        await until(self._changed, lambda: self.body.count(text) >= times)

    def leave(self):
        self._is_over.set()

    async def _receive(self):
        if self._unsent:
            return self._unsent.pop()
        await self._is_over.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        await self.reading.wait()
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = {name.decode(): value.decode() for name, value in message["headers"]}
            self._usage.read_headers(dict(message["headers"]))
            return
        self.body += self._usage.filter(message["body"])
        self._changed.set()
        if not message["more_body"]:
            self._is_over.set()


class GateCaller:
    """A new gate in front of `engine`, with the calls that a launcher and a gateway make to it."""

    def __init__(self, engine, pauser=None):
        self._gate = Gate(engine, GateSecrets(inference="inference", control="control"), pauser)

    def infer(
        self,
        path="/v1/completions",
        *,
        ticket=False,
        request_id="",
        adapter="",
        usage=False,
        **fields,
    ):
        headers = {
            SECRET_HEADER: "inference",
            TICKET_HEADER: "1" if ticket else "",
            REQUEST_HEADER: request_id,
            ADAPTER_HEADER: quote(adapter),
            USAGE_HEADER: "1" if usage else "",
        }
        return Call(self._gate, path, {"model": "m", **fields}, headers)

    def call_control(self, path, **fields):
        return Call(self._gate, path, fields, {SECRET_HEADER: "control"})

    async def look_up(self, request_id, secret="inference"):
        """Return the report on a request, or None if the gate gives none."""
        headers = {SECRET_HEADER: secret, REQUEST_HEADER: request_id}
        call = await Call(self._gate, USAGE_PATH, {}, headers)
        return call.report if call.status == 200 else None

    async def control(self, path, **fields):
        call = await self.call_control(path, **fields)
        assert call.status == 200, call.body
        return call.json()

    async def open(self, hang_timeout_s=NEVER_S):
        return GateCounts(**await self.control(GATE_OPEN_PATH, hang_timeout_s=hang_timeout_s))

    async def drain(self, **fields):
        """Return the counts after a `Drain` with these fields."""
        response = await self.control(GATE_DRAIN_PATH, **asdict(Drain(**fields)))
        return GateCounts(**response["counts"])

    async def pause(self):
        return await self.drain(then=AfterDrain.PAUSE)

    async def counts(self):
        return GateCounts(**await self.control(GATE_PATH))

    async def poll(self, after, hold_s=0):
        return GateCounts(**await self.control(GATE_COUNTS_PATH, after=after, hold_s=hold_s))

    async def until(self, condition):
        """Follow the counts until `condition` holds for them, and return them."""
        counts = await self.counts()
        while not condition(counts):
            counts = await self.poll(counts.version)
        return counts


class ManualEngine:
    """An engine whose requests do nothing until the test sends or reports for them."""

    def __init__(self):
        self.pauser_calls = []
        self.arrivals = asyncio.Queue()

    async def pause(self):
        self.pauser_calls.append("pause")

    async def resume(self):
        self.pauser_calls.append("resume")

    async def __call__(self, scope, receive, send):
        if scope["path"] not in INFERENCE_PATHS:
            return await asgi.send_json(send, {})
        await asgi.read_body(receive)
        self.arrivals.put_nowait((current_request(), send))
        return await receive()


class ManualGate(GateCaller):
    """A gate in front of a `ManualEngine`."""

    def __init__(self):
        self.engine = ManualEngine()
        super().__init__(self.engine, self.engine)

    async def begin(self, path="/v1/completions", *, stream=True, pausable=True, **options):
        """Return a running call, with the engine's `progress` and `write` for it."""
        call = self.infer(path, **options)
        call.progress, send = await self.engine.arrivals.get()
        call.write = partial(asgi.send_chunk, send)
        if pausable:
            call.progress.allow_pause()
        if stream:
            await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
        return call
