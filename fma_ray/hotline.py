"""Direct calls between actors, for the few that every switch makes.

A Ray actor call crosses several threads on each side. Three in a row were most of the time that the
platform added to a switch. Here a call is a line of JSON on an open connection.
"""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from msgspec import json

from fma_ray.errors import FmaError
from fma_ray.tasks import Tasks

_CONNECT_TIMEOUT_S = 5.0
_MAX_LINE_BYTES = 2**20


@dataclass(frozen=True)
class Number:
    host: str
    port: int
    secret: str = field(repr=False)


class Exchange:
    """The answering side. A call runs to its end even if the caller hangs up, as Ray's do."""

    def __init__(self, methods: Mapping[str, Callable[..., Awaitable[object]]], host: str) -> None:
        self._methods = methods
        self._host = host
        self._secret = secrets.token_urlsafe()
        self._tasks = Tasks()
        self._server = self._tasks.spawn(asyncio.start_server(self._converse, host, 0))

    async def number(self) -> Number:
        server = await self._server
        return Number(self._host, server.sockets[0].getsockname()[1], self._secret)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError):  # A time-out is an OSError; an endless line, the other.
            greeting = await asyncio.wait_for(reader.readline(), _CONNECT_TIMEOUT_S)
            if hmac.compare_digest(greeting.strip(), self._secret.encode()):
                async for line in reader:
                    self._tasks.spawn(self._answer(writer, *json.decode(line)))
        writer.close()

    async def _answer(
        self, writer: asyncio.StreamWriter, call: int, method: str, arguments: list[object]
    ) -> None:
        result, failure = None, None
        try:
            result = await self._methods[method](*arguments)
        except FmaError as error:
            failure = (error.code, error.message, error.retry_after_s)
        except Exception as error:
            failure = ("internal_error", repr(error), None)
        if not writer.is_closing():
            writer.write(json.encode((call, result, failure)) + b"\n")


class Line:
    """The calling side. Calls raise ConnectionError once the other has gone."""

    @classmethod
    async def dial(cls, number: Number) -> "Line":
        opening = asyncio.open_connection(number.host, number.port, limit=_MAX_LINE_BYTES)
        reader, writer = await asyncio.wait_for(opening, _CONNECT_TIMEOUT_S)
        writer.write(number.secret.encode() + b"\n")
        return cls(reader, writer)

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._ids = count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._listening = asyncio.create_task(self._listen(reader))

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    async def call(self, method: str, *arguments: object) -> Any:
        """Return the result as JSON's plain types."""
        if not self.is_open:
            raise ConnectionResetError
        call = next(self._ids)
        self._waiting[call] = asyncio.Future()
        try:
            self._writer.write(json.encode((call, method, arguments)) + b"\n")
            return await self._waiting[call]
        finally:
            del self._waiting[call]

    def close(self) -> None:
        self._writer.close()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(ConnectionResetError())

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError):
            async for line in reader:
                call, result, failure = json.decode(line)
                if (answer := self._waiting.get(call)) and not answer.done():
                    if failure:
                        answer.set_exception(FmaError(*failure))
                    else:
                        answer.set_result(result)
        self.close()
