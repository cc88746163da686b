"""The recorder passes on a server's answer to /v1/responses, under its new id, and stores it."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from fma_ray import asgi
from fma_ray.engines.gate.response_store import ResponseStore, StoredResponse
from fma_ray.protocol import sse


class ResponseRecorder:
    """A wrapper for the `send` of one request. What is not a response passes through unchanged."""

    def __init__(self, store: ResponseStore, response: StoredResponse, send: asgi.Send) -> None:
        self._store = store
        self._response = response
        self._send = send
        self._splitter: sse.EventSplitter | None = None
        self._held_head: asgi.Message | None = None  # Until the body's new length is known.
        self._held_body = bytearray()
        self._is_complete = asyncio.Event()

    async def send(self, message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            return await self._send_head(message)
        await self._send_body(message)
        if not message.get("more_body"):
            self._is_complete.set()
        return None

    async def end_stream(self) -> None:
        """End the stream in place of its server, unless that has just done so."""
        if not self._is_complete.is_set():
            await asgi.send_chunk(self._send, b"", last=True)

    async def receive_when_complete(self) -> asgi.Message:
        """A `receive` that reports a disconnect only once the whole answer has been sent."""
        await self._is_complete.wait()
        return {"type": "http.disconnect"}

    async def _send_body(self, message: asgi.Message) -> None:
        if self._splitter:
            events = self._splitter.feed(bytes(message.get("body", b"")))
            await self._send({**message, "body": b"".join(map(self._record_event, events))})
        elif self._held_head:
            self._held_body += message.get("body", b"")
            if not message.get("more_body"):
                body = self._record_body(bytes(self._held_body))
                await self._send(_with_length(self._held_head, len(body)))
                await asgi.send_chunk(self._send, body, last=True)
        else:
            await self._send(message)

    async def _send_head(self, head: asgi.Message) -> None:
        if asgi.header(head.get("headers", ()), b"content-type").startswith(asgi.EVENT_STREAM):
            self._splitter = sse.EventSplitter()
            await self._send(_with_length(head, None))
        elif head["status"] == 200:
            self._held_head = head
        else:
            await self._send(head)

    def _record_body(self, body: bytes) -> bytes:
        fields = _json_object(body)
        if fields.get("object") != "response":
            return body
        self._update(fields)
        return self._response.body

    def _record_event(self, event: bytes) -> bytes:
        """Store an event, and return it as the client gets it."""
        response = self._response
        if response.is_finished:  # A cancel may overtake the server's last events.
            return b"" if response.was_cancelled else event
        # Quotes within a JSON string are escaped, so a model's text never causes a parse.
        is_worth_parsing = b'"response":' in event or b'"error"' in event
        fields = _json_object(sse.data_of(event)) if is_worth_parsing else {}
        if isinstance(fields.get("response"), dict):
            self._update(fields["response"])
            event = b"event: %s\n%s" % (str(fields.get("type")).encode(), asgi.event(fields))
        elif fields.get("error") or fields.get("type") == "error":
            response.end("failed", fields.get("error") or fields)
        if response.options.background and not event.startswith(b":"):
            response.add_event(event)
        return event

    def _update(self, fields: dict[str, Any]) -> None:
        if self._response.options.store and not self._response.body:
            self._store.add(self._response)
        self._response.update(fields)


def _json_object(data: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {}


def _with_length(head: asgi.Message, length: int | None) -> asgi.Message:
    headers = [pair for pair in head.get("headers", ()) if pair[0] != b"content-length"]
    if length is not None:
        headers.append((b"content-length", b"%d" % length))
    return {**head, "headers": headers}
