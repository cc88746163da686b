"""The launcher's calls to one engine's gate and control routes."""

import json
from typing import Any

import aiohttp

from fma_ray.engines.gate import SECRET_HEADER
from fma_ray.errors import FmaError

# One for each kind of model; the first that the engine answers is its warm-up.
_WARM_UPS: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "temperature": 0},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
    "/classify": {"input": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2},
}


class Control:
    """On aiohttp, as four of these calls are in every switch. The caller sets the deadlines."""

    def __init__(self, session: aiohttp.ClientSession, url: str, secret: str) -> None:
        self._session = session
        self._url = url
        self._headers = {SECRET_HEADER: secret}

    async def warm_up(self, model: str) -> str | None:
        """Return the route that answered, or None for a kind of model that we cannot exercise.

        The port listens before the engine exists, so this also waits for it, without polling.
        """
        for path, fields in _WARM_UPS.items():
            status, body = await self._post(path, {"model": model, **fields})
            if status == 200:
                return path
            if status >= 500 and status != 501:
                raise _bad_answer(path, status, body)
        return None

    async def open(self) -> None:
        await self._command("/fma/gate/open")

    async def drain(self, tickets: int, grace_s: float, timeout_s: float) -> int:
        """Return how many requests were cut off."""
        order = {"tickets": tickets, "grace_s": grace_s, "timeout_s": timeout_s}
        return int((await self._command("/fma/gate/drain", order))["cut_off"])

    async def in_flight(self) -> int:
        return int((await self._command("/fma/gate"))["in_flight"])

    async def sleep(self) -> None:
        await self._command("/sleep?level=1&mode=wait")  # vLLM's default mode aborts.

    async def wake(self) -> None:
        if (await self._command("/wake_up")).get("status", "awake") != "awake":
            raise FmaError("engine_failed", "it says that it is still asleep")

    async def _command(self, path: str, fields: object = None) -> dict[str, Any]:
        status, body = await self._post(path, fields)
        if status != 200:
            raise _bad_answer(path, status, body)
        return dict(json.loads(body or b"{}"))  # Older releases of vLLM send no body.

    async def _post(self, path: str, fields: object) -> tuple[int, bytes]:
        async with self._session.post(
            self._url + path, json=fields, headers=self._headers
        ) as reply:
            return reply.status, await reply.read()


def _bad_answer(path: str, status: int, body: bytes) -> FmaError:
    text = body[:300].decode(errors="replace")
    return FmaError("engine_failed", f"{path} answered {status}: {text}")
