"""Counts a request's tokens from the `usage` that its response states.

This is for a server that fma-ray cannot look into: a model's command, or a user's own `Engine`. It
reads the shapes of OpenAI's APIs and of Anthropic's. A value of any other shape counts as unknown.
"""

import json
from collections.abc import Callable
from typing import Any

from fma_ray import asgi
from fma_ray.engines.gate import UsageMeter
from fma_ray.protocol.usage_report import MAX_TOKENS

_USAGE_KEY = b'"usage"'
_DATA_PREFIX = b"data:"
_DONE = b"[DONE]"
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


def as_count(value: object) -> int | None:
    """Return `value` if it can be a number of tokens."""
    return value if type(value) is int and 0 <= value < MAX_TOKENS else None


def tokens_in(usage: object) -> tuple[int | None, int | None]:
    """Return the prompt and completion tokens that a `usage` object states."""
    if not isinstance(usage, dict):
        return None, None
    prompt = as_count(usage.get("prompt_tokens", usage.get("input_tokens")))
    completion = as_count(usage.get("completion_tokens", usage.get("output_tokens")))
    if prompt is not None and "prompt_tokens" not in usage:  # Anthropic counts these apart.
        prompt += as_count(usage.get("cache_read_input_tokens")) or 0
        prompt += as_count(usage.get("cache_creation_input_tokens")) or 0
    if completion is None and prompt and (total := as_count(usage.get("total_tokens"))):
        completion = as_count(total - prompt)
    if not (prompt or completion):  # A server that does not count may still fill in zeros.
        return None, None
    return prompt, completion


def count_body(meter: UsageMeter, body: bytes) -> None:
    """Count the tokens that the body of a plain response states."""
    start = body.rfind(_USAGE_KEY)
    if start < 0:
        return
    # `usage` usually follows the answer, which then need not be parsed. If this key is inside
    # another object, the first text is not JSON.
    document = _parse(b"{" + body[start:]) or _parse(body)
    meter.prompt_tokens, meter.completion_tokens = tokens_in(document.get("usage"))


def data_of(line: bytes) -> bytes:
    """Return the data in a line of a stream, or b"" if it has none."""
    return line.removeprefix(_DATA_PREFIX).strip() if line.startswith(_DATA_PREFIX) else b""


def first_choice(event: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an event's choice, which are none if it has no choice."""
    choices = event.get("choices")
    return _as_object(choices[0]) if choices and isinstance(choices, list) else {}


class StreamCounter:
    """Counts the tokens that a stream's events state.

    Most servers state them only at the end. Until then, each event with output counts as one
    token, which is the least that it holds. So a stream that is cut short is counted too.
    """

    def __init__(self, meter: UsageMeter, decode: Callable[[bytes], Any] = json.loads) -> None:
        self._meter = meter
        self._decode = decode  # An engine that is sure to have a faster parser gives it.
        self._stated_completion: int | None = None
        self._output_events = 0

    def read(self, data: bytes) -> dict[str, Any]:
        """Count an event's data. Return its fields, which are none unless it is a JSON object."""
        if data == _DONE:
            self.finish()
        if not (event := _parse(data, self._decode)):
            return event
        self._output_events += _has_output(event)
        # The events of Anthropic's Messages API and of OpenAI's Responses API may nest it.
        nested = event.get("message") or event.get("response")
        self.state(*tokens_in(event.get("usage") or _as_object(nested).get("usage")))
        return event

    def state(self, prompt_tokens: int | None, completion_tokens: int | None) -> None:
        """Take the counts that the server has stated for the request so far."""
        meter = self._meter
        if prompt_tokens is not None:
            meter.prompt_tokens = max(prompt_tokens, meter.prompt_tokens or 0)
        if completion_tokens is not None:
            self._stated_completion = completion_tokens
        if self._output_events or self._stated_completion is not None:
            meter.completion_tokens = max(self._output_events, self._stated_completion or 0)

    def finish(self) -> None:
        """Note that the stream is complete. Only what the server has stated then stands."""
        self._meter.completion_tokens = self._stated_completion


class CountingSend:
    """A wrapper for `send` that counts what a response states, and changes none of it."""

    def __init__(self, send: asgi.Send, meter: UsageMeter) -> None:
        self._send = send
        self._meter = meter
        self._counter: StreamCounter | None = None
        self._head: asgi.Message | None = None
        self._cut_line = b""

    async def __call__(self, message: asgi.Message) -> None:
        if message["type"] == "http.response.start":
            headers = list(message.get("headers", ()))
            message = {**message, "headers": headers}
            if not asgi.header(headers, b"content-type").startswith(asgi.EVENT_STREAM):
                self._head = message  # The gate puts the counts in it, so it waits for the body.
                return
            self._counter = StreamCounter(self._meter)
        elif self._counter:
            *lines, self._cut_line = (self._cut_line + message.get("body", b"")).split(b"\n")
            for data in filter(None, map(data_of, lines)):
                self._counter.read(data)
            if not message.get("more_body"):
                self._counter.finish()
        elif head := self._head:
            self._head = None
            count_body(self._meter, bytes(message.get("body", b"")))
            await self._send(head)
        await self._send(message)


def _parse(text: bytes, decode: Callable[[bytes], Any] = json.loads) -> dict[str, Any]:
    try:
        return _as_object(decode(text))
    except (ValueError, RecursionError):
        return {}


def _as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _has_output(event: dict[str, Any]) -> bool:
    """Return whether an event has text, reasoning or a piece of a tool call."""
    if not (choice := first_choice(event)):
        return str(event.get("type")).endswith(("content_block_delta", ".delta"))
    return bool(choice.get("text")) or any(map(_as_object(choice.get("delta")).get, _OUTPUT_FIELDS))
