"""The client's WebSocket of one realtime session."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway.body_limits import BodyReader
from fma_ray.protocol.realtime import END_OF_UTTERANCE, FIRST_UTTERANCE_S, PART_OF_UTTERANCE

_EVENT_OVERHEAD_BYTES = 64  # So that even empty events add up.


class ClientSocket:
    """Reads a client's events as they come, and holds them until an engine takes them.

    Serve would read ahead in any case, and without a bound. `reader` charges what is held to the
    gateway's budget for bodies. `check_key` raises an error once the session's key is revoked.
    """

    def __init__(
        self,
        receive: asgi.Receive,
        send: asgi.Send,
        reader: BodyReader,
        check_key: Callable[[], object],
    ) -> None:
        self.is_accepted = False
        self._receive = receive
        self._send = send
        self._reader = reader
        self._check_key = check_key
        self._events = asyncio.Queue[str]()
        self._held_bytes = 0
        self._has_spoken = False
        self._idle = asyncio.Event()  # Set between utterances.

    async def accept(self) -> None:
        if not self.is_accepted:
            self.is_accepted = True
            await self._send_unless_gone({"type": "websocket.accept"})

    async def read_until_gone(self) -> None:
        """Queue the client's events until it leaves. Raise an error if the session has to end."""
        while (message := await self._receive())["type"] != "websocket.disconnect":
            if message["type"] != "websocket.receive":
                continue
            self._check_key()
            if (text := message.get("text")) is None:
                raise FmaError("invalid_request", "Send each event as JSON in a text message.")
            self._held_bytes += len(text) + _EVENT_OVERHEAD_BYTES
            if self._held_bytes > asgi.MAX_BODY_BYTES:
                problem = f"Over {asgi.MAX_BODY_BYTES >> 20} MiB of events wait for the model."
                raise FmaError("body_too_large", f"{problem} Send the audio more slowly.")
            self._reader.charge(self._held_bytes)
            self._events.put_nowait(text)
            if PART_OF_UTTERANCE in text:
                self._has_spoken = True
                self._idle.clear()

    async def await_first_utterance(self) -> None:
        """Count the session as idle, unless it speaks soon after an engine has taken it."""
        await asyncio.sleep(FIRST_UTTERANCE_S)
        if not self._has_spoken:
            self._idle.set()

    async def wait_until_idle(self) -> None:
        while not self._idle.is_set():
            await self._idle.wait()

    async def next_event(self) -> str:
        text = await self._events.get()
        self._held_bytes -= len(text) + _EVENT_OVERHEAD_BYTES
        return text

    async def send_event(self, text: str) -> None:
        await self._send_unless_gone({"type": "websocket.send", "text": text})
        if END_OF_UTTERANCE in text:
            self._idle.set()

    async def close(self, code: int, reason: str) -> None:
        await self._send_unless_gone({"type": "websocket.close", "code": code, "reason": reason})

    async def _send_unless_gone(self, message: asgi.Message) -> None:
        with suppress(OSError):  # `read_until_gone` is about to notice.
            await self._send(message)
