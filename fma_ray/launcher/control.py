"""The launcher's calls to one engine's gate and control routes."""

import json
import math
from typing import Any, NamedTuple

import aiohttp

from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import SECRET_HEADER

# One for each kind of model; the first that the engine answers is its warm-up.
_WARM_UPS: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "temperature": 0},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
    "/classify": {"input": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2},
}
# Of a vector's length. Rounding stays far below it, and lost weights go far beyond it.
_TOLERANCE = 0.1

Output = str | list[float] | None  # A greedy completion; an embedding or scores; or neither.


class Probe(NamedTuple):
    path: str
    output: Output


class Control:
    """On aiohttp, as four of these calls are in every switch. The caller sets the deadlines."""

    def __init__(self, session: aiohttp.ClientSession, url: str, secret: str) -> None:
        self._session = session
        self._url = url
        self._headers = {SECRET_HEADER: secret}

    async def warm_up(self, model: str) -> Probe | None:
        """Return what answered, or None for a kind of model that we cannot exercise.

        The port listens before the engine exists, so this also waits for it, without polling.
        """
        for path, fields in _WARM_UPS.items():
            status, body = await self._post(path, {"model": model, **fields})
            if status == 200:
                return Probe(path, _output(body))
            if status >= 500 and status != 501:
                raise _bad_answer(path, status, body)
        return None

    async def check(self, model: str, probe: Probe) -> None:
        """Fail unless the output is still what it was at the start."""
        if probe.output is not None:
            status, body = await self._post(probe.path, {"model": model, **_WARM_UPS[probe.path]})
            if status != 200:
                raise _bad_answer(probe.path, status, body)
            if not _is_same(probe.output, output := _output(body)):
                change = f"It went from {probe.output!r:.80} to {output!r:.80}."
                raise FmaError("engine_failed", "the sleep has changed its output", detail=change)

    async def close(self, tickets: int) -> None:
        await self.command("/fma/gate/close", {"tickets": tickets})

    async def load(self, after: int, hold_s: float) -> dict[str, int]:
        return await self.command("/fma/gate/load", {"after": after, "hold_s": hold_s})

    async def open(self) -> None:
        await self.command("/fma/gate/open")

    async def drain(self, tickets: int, grace_s: float, timeout_s: float) -> int:
        """Return how many requests were cut off."""
        order = {"tickets": tickets, "grace_s": grace_s, "timeout_s": timeout_s}
        return int((await self.command("/fma/gate/drain", order))["cut_off"])

    async def in_flight(self) -> int:
        return int((await self.command("/fma/gate"))["in_flight"])

    async def get(self, path: str) -> tuple[int, str]:
        async with self._session.get(self._url + path, headers=self._headers) as reply:
            return reply.status, (await reply.read())[:300].decode(errors="replace")

    async def command(self, path: str, fields: object = None) -> dict[str, Any]:
        status, body = await self._post(path, fields)
        if status != 200:
            raise _bad_answer(path, status, body)
        return dict(json.loads(body or b"{}"))  # Older releases of vLLM send no body.

    async def _post(self, path: str, fields: object) -> tuple[int, bytes]:
        async with self._session.post(
            self._url + path, json=fields, headers=self._headers
        ) as reply:
            return reply.status, await reply.read()


def _output(body: bytes) -> Output:
    try:
        match json.loads(body):
            case {"choices": [{"text": str(text)}]}:
                return text
            case {"data": [{"embedding": list(numbers)} | {"probs": list(numbers)}]}:
                return list(map(float, numbers))
            case {"results": [{"relevance_score": score}]}:
                return [float(score)]
    except (ValueError, TypeError):
        pass
    return None


def _is_same(was: Output, now: Output) -> bool:
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return math.dist(was, now) <= _TOLERANCE * max(1, math.hypot(*was))
    return was == now


def _bad_answer(path: str, status: int, body: bytes) -> FmaError:
    text = body[:300].decode(errors="replace")
    return FmaError("engine_failed", f"{path} answered {status}", detail=text)
