"""The responses of /v1/responses that one engine keeps, within a bound on their memory.

vLLM has such a store too, which is off by default. It never drops a response, lets a client choose
the id, and knows no owners. Other servers have none. So the gate keeps one for all of them.
"""

import asyncio
import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator
from typing import Any

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.protocol.stored_responses import RESPONSES_PATH, StoreOptions, new_id, not_found_error
from fma_ray.tasks import Version

MAX_STORED_BYTES = 128 * 2**20
# What Python needs for a response, and for each of its events, beside their bytes.
_RESPONSE_OVERHEAD_BYTES = 2560
_EVENT_OVERHEAD_BYTES = 48
_UNFINISHED = ("queued", "in_progress")
_KEEP_ALIVE_S = 3.0
_KEEP_ALIVE_COMMENT = b": in progress\n\n"


class StoredResponse:
    """One response, from its request until it is dropped."""

    def __init__(self, options: StoreOptions, request: bytes) -> None:
        self.id = new_id(options.engine)
        self.options = options
        self.request = request  # Its `input` has the whole conversation.
        self.body = b""  # The latest response object, as JSON.
        self.is_finished = False
        self.was_cancelled = False
        self.deadline = asyncio.timeout(None)  # The server runs under it, and `cancel` expires it.
        self._events: list[bytes] = []
        self._version = Version()

    @property
    def size_bytes(self) -> int:
        events_bytes = sum(map(len, self._events)) + _EVENT_OVERHEAD_BYTES * len(self._events)
        return _RESPONSE_OVERHEAD_BYTES + len(self.request) + len(self.body) + events_bytes

    def update(self, fields: dict[str, Any]) -> None:
        """Take a response object from the server, and write into it what only the gate knows."""
        fields["id"] = self.id
        fields["store"] = self.options.store
        fields["background"] = self.options.background
        fields["previous_response_id"] = self.options.previous_response_id
        self.body = json.dumps(fields).encode()
        self.is_finished = fields.get("status") not in _UNFINISHED
        self._version.increment()

    def end(self, status: str, error: object = None) -> None:
        """Give an unfinished response its last status, when its server will send none."""
        if self.body and not self.is_finished:
            self.update(json.loads(self.body) | {"status": status, "error": error})

    def fail(self, error: FmaError) -> None:
        """End an unfinished response with an error, which its stream raises too."""
        if self.options.background and not self.is_finished:
            self.add_event(asgi.error_event(error, RESPONSES_PATH))
        self.end("failed", {"code": error.code, "message": error.message})

    def cancel(self) -> None:
        """End an unfinished response, and the server's work on it."""
        if not self.is_finished:
            self.was_cancelled = True
            self.end("cancelled")
            self.deadline.reschedule(0)

    def add_event(self, event: bytes) -> None:
        self._events.append(event)
        self._version.increment()

    async def events(self, starting_after: int) -> AsyncIterator[bytes]:
        """Yield the events after this one until the response is finished, with comments between."""
        position = starting_after + 1
        while True:
            version = self._version.current
            if new_events := self._events[position:]:
                position += len(new_events)
                yield b"".join(new_events)
            elif self.is_finished:
                return
            else:
                await self._version.wait_changed(version, _KEEP_ALIVE_S)
                if self._version.current == version:
                    yield _KEEP_ALIVE_COMMENT


class ResponseStore:
    """The stored responses, by owner and id.

    When it is full, the owner who has the most bytes loses the response that was used longest ago.
    So one busy key does not push out the others' responses. A response counts against the bound
    once its request has ended, and until then it is never dropped.
    """

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._responses: dict[str, StoredResponse] = {}
        # For each owner: the sizes of the responses that count, least recently used first.
        self._sizes: dict[str, OrderedDict[str, int]] = defaultdict(OrderedDict)
        self._bytes_by_owner = Counter[str]()
        self._total_bytes = 0

    def get(self, response_id: str, owner: str) -> StoredResponse:
        """Return a response, or raise the same error for another's as for one that is unknown."""
        response = self._responses.get(response_id)
        if response is None or response.options.owner != owner:
            raise not_found_error(response_id)
        if response_id in self._sizes.get(owner, ()):
            self._sizes[owner].move_to_end(response_id)
        return response

    def add(self, response: StoredResponse) -> None:
        self._responses[response.id] = response

    def count(self, response: StoredResponse) -> None:
        """Count a response whose request has ended, if it is here, and drop others to make room."""
        if response.id not in self._responses:
            return
        owner, size = response.options.owner, response.size_bytes
        self._sizes[owner][response.id] = size
        self._bytes_by_owner[owner] += size
        self._total_bytes += size
        while self._total_bytes > self._max_bytes:
            [(largest, _)] = self._bytes_by_owner.most_common(1)
            self.remove(next(iter(self._sizes[largest])))

    def remove(self, response_id: str) -> None:
        owner = self._responses.pop(response_id).options.owner
        size = self._sizes[owner].pop(response_id, 0)
        self._bytes_by_owner[owner] -= size
        self._total_bytes -= size
        if not self._sizes[owner]:
            del self._sizes[owner], self._bytes_by_owner[owner]
