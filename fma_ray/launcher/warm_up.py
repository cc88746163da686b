"""This module sends a newly loaded model its first request, and repeats it after a wake or a swap.

Some weights and caches do not survive a sleep, and the engine does not notice: it just answers
wrongly. Comparing its output with that of the warm-up catches this before any client does.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fma_ray.errors import FmaError
from fma_ray.launcher.engine_client import EngineHttpClient, bad_status_error

# There is one request for each kind of model. The first that an engine accepts is its warm-up.
_REQUEST_BY_PATH: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "temperature": 0},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
    "/classify": {"input": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2},
}
# Two vectors count as equal within this fraction of the first one's length. Rounding errors stay
# far below it, and lost weights go far beyond it.
_VECTOR_TOLERANCE = 0.1

# This is a greedy completion, a vector (an embedding or scores), or None if it cannot be compared.
_Output = str | list[float] | None


@dataclass(frozen=True, kw_only=True)
class _WarmUpResult:
    """The path on which an engine accepted a warm-up request, and what it answered."""

    path: str
    output: _Output


async def _warm_up(client: EngineHttpClient, model: str) -> _WarmUpResult | None:
    """Try each kind of request until one succeeds. Return None if the model accepts none of them.

    The launcher opens the engine's port before the engine exists, so the first request also waits
    for the engine to load, and nothing has to poll.
    """
    for path, fields in _REQUEST_BY_PATH.items():
        status, body = await client.post(path, {"model": model, **fields})
        if status == HTTPStatus.OK:
            return _WarmUpResult(path=path, output=_parse_output(body))
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED:
            raise bad_status_error(path, status, body)
    return None


class OutputCheck:
    """Warms one model up on one engine, and repeats the request if its output may have changed."""

    def __init__(self, client: EngineHttpClient, model: str) -> None:
        self.is_due = False
        self._client = client
        self._model = model
        self._expected: _WarmUpResult | None = None  # It stays None if there was no warm-up.
        self._has_run = False

    @property
    def path(self) -> str | None:
        """The path on which the model accepted its warm-up, if it did on any."""
        return self._expected.path if self._expected else None

    async def warm_up(self) -> bool:
        """Record the model's output, and return whether it accepts any of the requests."""
        self._expected = await _warm_up(self._client, self._model)
        return self._expected is not None

    async def warm_up_like(self, other: "OutputCheck") -> None:
        """Warm up, and raise FmaError unless the model accepts what another of its group did."""
        await self.warm_up()
        if self.path != other.path:
            raise FmaError("engine_failed", "it does not accept the requests that its group does")

    def require_first(self) -> None:
        """Make the check due if it has never run, because the weights are leaving the device."""
        self.is_due = self.is_due or not self._has_run

    async def run(self, after: str = "sleep") -> None:
        """Make the check if it is due. Raise FmaError unless the output is still the same."""
        if not self.is_due:
            return
        if self._expected and self._expected.output is not None:
            await _compare_output(self._client, self._model, self._expected, after)
        self.is_due = False
        self._has_run = True


async def _compare_output(
    client: EngineHttpClient, model: str, expected: _WarmUpResult, after: str
) -> None:
    fields = _REQUEST_BY_PATH[expected.path]
    status, body = await client.post(expected.path, {"model": model, **fields})
    if status != HTTPStatus.OK:
        raise bad_status_error(expected.path, status, body)
    output = _parse_output(body)
    if not _is_same(expected.output, output):
        raise FmaError(
            "engine_failed",
            f"the {after} has changed its output",
            detail=f"The output was {expected.output!r:.80} before, and {output!r:.80} after.",
        )


def _parse_output(body: bytes) -> _Output:
    with suppress(ValueError, TypeError):
        match json.loads(body):
            case {"choices": [{"text": str(text)}]}:
                return text
            case {"data": [{"embedding": list(numbers)} | {"probs": list(numbers)}]}:
                return list(map(float, numbers))
            case {"results": [{"relevance_score": score}]}:
                return [float(score)]
    return None


def _is_same(before: _Output, after: _Output) -> bool:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return math.dist(before, after) <= _VECTOR_TOLERANCE * max(1, math.hypot(*before))
    return before == after
