"""The recorder passes on a server's answer to /v1/responses, under its new id, and stores it."""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Any

from fma_ray import asgi
from fma_ray.engines.gate.pausing import current_request
from fma_ray.engines.gate.request import GatedRequest
from fma_ray.engines.gate.response_store import ResponseStore, StoredResponse
from fma_ray.errors import FmaError, openai_body
from fma_ray.protocol import sse

# Quotes within a JSON string are escaped, so a model's text cannot match this.
_WORTH_PARSING = re.compile(rb'"(?:response|error)":')
_CANCELLED = FmaError("invalid_request", "The response was cancelled.")
_CUT_SHORT = FmaError("engine_failed", "The engine did not finish this response.")


class ResponseRecorder:
    """A wrapper for the `send` of one request. Call `close` when the request has ended."""

    def __init__(self, store: ResponseStore, response: StoredResponse, send: asgi.Send) -> None:
        self._store = store
        self._response = response
        self._send = send
        self._held_head: asgi.Message | None = None  # Until the body's new length is known.
        self._held_body = bytearray()
        self._splitter: sse.EventSplitter | None = None

    async def send(self, message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            content_type = asgi.header(message.get("headers", ()), b"content-type")
            if content_type.startswith(asgi.EVENT_STREAM):
                self._splitter = sse.EventSplitter()
                message = _with_length(message, None)
            elif message["status"] == 200:
                self._held_head = message
                return
            await self._send(message)
        elif self._splitter:
            events = self._splitter.feed(message.get("body", b""))
            await self._send({**message, "body": b"".join(map(self._record_event, events))})
        elif self._held_head:
            self._held_body += message.get("body", b"")
            if not message.get("more_body"):
                body = self._record_body(bytes(self._held_body))
                await self._send(_with_length(self._held_head, len(body)))
                await asgi.send_chunk(self._send, body, last=True)
        else:
            await self._send(message)

    def close(self) -> None:
        response = self._response
        if response.options.background:
            self._record_event(asgi.event(openai_body(_CUT_SHORT)))
        response.end("cancelled")  # Its client has left.
        response.stop_generating = lambda: None
        self._store.count(response)

    def _record_body(self, body: bytes) -> bytes:
        fields = _json_object(body)
        if fields.get("object") != "response":
            return body
        self._update(fields)
        return self._response.body

    def _record_event(self, event: bytes) -> bytes:
        """Store an event, and return what the client gets in its place."""
        data = sse.data_of(event)
        response = self._response
        if not data:  # It is a comment.
            return event
        if response.is_finished:  # After a cancel, this hides the gate's error.
            return event if data == b"[DONE]" else b""
        fields = _json_object(data) if _WORTH_PARSING.search(data) else {}
        if isinstance(fields.get("response"), dict):
            self._update(fields["response"])
            event = b"event: %s\n%s" % (str(fields.get("type")).encode(), asgi.event(fields))
        elif error := fields.get("error"):
            response.end("failed", error)
        if response.options.background:
            response.add_event(event)
        return event

    def _update(self, fields: dict[str, Any]) -> None:
        response = self._response
        if response.options.store and not response.body:
            self._store.add(response)
            if isinstance(request := current_request(), GatedRequest):
                response.stop_generating = partial(_end, request)
        response.update(fields)


def _end(request: GatedRequest) -> None:
    with suppress(RuntimeError):  # It has just ended by itself.
        request.end(_CANCELLED)


def _json_object(data: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {}


def _with_length(head: asgi.Message, length: int | None) -> asgi.Message:
    headers = [header for header in head["headers"] if header[0].lower() != b"content-length"]
    if length is not None:
        headers.append((b"content-length", b"%d" % length))
    return {**head, "headers": headers}
