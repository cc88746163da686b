"""Sends one streaming chat request, and reads its text, its usage and its first token's time."""

import asyncio
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from testkit.load import Connection, StatusError, post
from testkit.processes import Program

_START_TIMEOUT_S = 1200
_POLL_S = 0.02
_NOT_READY = (404, 503)


@dataclass(frozen=True)
class ChatResponse:
    """A whole streamed response."""

    text: str
    first_token_at: float  # By time.perf_counter().
    prompt_tokens: int
    completion_tokens: int
    headers: Mapping[bytes, bytes]


class _TimedConnection(Connection):
    """Notes when each piece of the body arrives, and leaves the parsing until afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[tuple[float, bytes]] = []

    def on_body(self, body: bytes) -> None:
        self.pieces.append((time.perf_counter(), body))
        super().on_body(body)


async def ask(url: str, model: str, question: str, max_tokens: int) -> ChatResponse:
    """Ask for a greedy answer, on a new connection."""
    fields = {
        "model": model,
        "messages": [{"role": "user", "content": question}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection = await _TimedConnection.open(url)
    try:
        await connection.send(post("/v1/chat/completions", fields))
    finally:
        connection.close()
    return parse_stream(connection.pieces, connection.headers)


async def first_token_at(url: str, model: str) -> float:
    """Ask for one token, and return when it came."""
    return (await ask(url, model, "Hello!", max_tokens=1)).first_token_at


async def poll_first_token_at(url: str, model: str, server: Program) -> float:
    """Ask a server that is starting until it answers, and return when its first token came."""
    deadline = time.perf_counter() + _START_TIMEOUT_S
    while True:
        try:
            return await first_token_at(url, model)
        except (ConnectionError, StatusError) as error:
            if isinstance(error, StatusError) and error.status not in _NOT_READY:
                raise
            if server.process.poll() is not None or time.perf_counter() > deadline:
                raise RuntimeError(f"The server did not start:\n{server.output[-4000:]}") from error
        await asyncio.sleep(_POLL_S)


def parse_stream(
    pieces: Iterable[tuple[float, bytes]], headers: Mapping[bytes, bytes]
) -> ChatResponse:
    """Read server-sent events from the pieces of a body, each given with its time of arrival.

    The first token is the first event with text. Some servers send the role alone before they have
    computed anything.
    """
    text, first_at, usage, unread, last_line = "", None, None, b"", b""
    for arrived_at, piece in pieces:
        *lines, unread = (unread + piece).split(b"\n")
        for line in lines:
            if not line.startswith(b"data: {"):
                continue
            event, last_line = json.loads(line.removeprefix(b"data: ")), line
            usage = event.get("usage") or usage
            text += "".join(c["delta"].get("content") or "" for c in event.get("choices") or [])
            if text and first_at is None:
                first_at = arrived_at
    if first_at is None or usage is None:
        raise ValueError(f"A response has no text or no usage. It ends with: {last_line.decode()}")
    return ChatResponse(
        text=text,
        first_token_at=first_at,
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        headers=headers,
    )
