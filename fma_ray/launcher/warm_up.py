"""This module sends a new engine its first request, and repeats that request after a wake.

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
class WarmUpResult:
    """The path on which an engine accepted a warm-up request, and what it answered."""

    path: str
    output: _Output


async def warm_up(client: EngineHttpClient, model: str) -> WarmUpResult | None:
    """Try each kind of request until one succeeds. Return None if the model accepts none of them.

    The launcher opens the engine's port before the engine exists, so the first request also waits
    for the engine to load, and nothing has to poll.
    """
    for path, fields in _REQUEST_BY_PATH.items():
        status, body = await client.post(path, {"model": model, **fields})
        if status == HTTPStatus.OK:
            return WarmUpResult(path=path, output=_parse_output(body))
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.NOT_IMPLEMENTED:
            raise bad_status_error(path, status, body)
    return None


class OutputCheck:
    """Repeats one engine's warm-up request after a sleep that may have changed its output."""

    def __init__(self, client: EngineHttpClient, model: str) -> None:
        self.expected: WarmUpResult | None = None  # It stays None if there was no warm-up.
        self.is_due = False
        self._client = client
        self._model = model

    async def run(self) -> None:
        """Make the check if it is due. Raise FmaError unless the output is still the same."""
        if self.is_due and self.expected and self.expected.output is not None:
            await _compare_output(self._client, self._model, self.expected)
        self.is_due = False


async def _compare_output(client: EngineHttpClient, model: str, expected: WarmUpResult) -> None:
    fields = _REQUEST_BY_PATH[expected.path]
    status, body = await client.post(expected.path, {"model": model, **fields})
    if status != HTTPStatus.OK:
        raise bad_status_error(expected.path, status, body)
    output = _parse_output(body)
    if not _is_same(expected.output, output):
        raise FmaError(
            "engine_failed",
            "the sleep has changed its output",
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
