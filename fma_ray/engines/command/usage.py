"""Asks a server for the tokens of its streams, and keeps the answers from clients.

An OpenAI stream has no `usage` unless its request asks for it. So the proxy adds a *question* to
the request, and takes out of the stream what that brings. Servers differ in which questions they
accept, so the proxy tries them from the best down, and remembers the first that works.
"""

import re
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

import msgspec

from fma_ray.engines.gate import UsageMeter
from fma_ray.engines.stated_usage import StreamCounter, as_count, data_of, first_choice

_PATHS = ("/v1/chat/completions", "/v1/completions")  # Other APIs state their usage unasked.
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_COLON = re.compile(rb"\s*:\s*")
_REJECTED = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
# An unknown option makes some servers fail in this way, but so may a passing fault.
_MAYBE_REJECTED = (*_REJECTED, HTTPStatus.INTERNAL_SERVER_ERROR)


class Question(Enum):
    """What the proxy asks a server to add to a stream."""

    TIMINGS = auto()  # llama-server's counts, in every event.
    RUNNING_USAGE = auto()  # `usage` in every event, which vLLM and SGLang can give.
    FINAL_USAGE = auto()  # OpenAI's last event.
    NONE = auto()


_NEXT_BEST = {
    Question.TIMINGS: Question.FINAL_USAGE,
    Question.RUNNING_USAGE: Question.FINAL_USAGE,
    Question.FINAL_USAGE: Question.NONE,
}


class _StreamRequest(msgspec.Struct):
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    timings_per_token: bool | None = None
    n: int | None = None


_OPTIONS = msgspec.json.Decoder(_StreamRequest, strict=False)  # Servers take `"stream": 1` too.


class KnownQuestions:
    """The question that one server accepts on each path, as far as that is known."""

    def __init__(self, *, has_timings: bool) -> None:
        self.accepted: dict[str, Question] = {}  # On any other path, `best` is tried first.
        self.best = Question.TIMINGS if has_timings else Question.RUNNING_USAGE

    def learn_of_timings(self) -> None:
        """Note that the server is llama-server, and forget what it has accepted so far.

        It moves its `timings` into a usage event, so asking for that would cost the client those.
        """
        if self.best is not Question.TIMINGS:
            self.best = Question.TIMINGS
            self.accepted = {}


class UsageExchange:
    """One request's question to the server, and the counts that its stream answers with."""

    def __init__(self, known: KnownQuestions, path: str, body: bytes, meter: UsageMeter) -> None:
        self._known = known
        self._path = path
        self._body = body
        self._request, self._fields = _parse_request(path, body)
        self._accepted = known.accepted  # If that is forgotten, so is what this request learns.
        self._wanted = known.accepted.get(path, known.best)
        self._question = self._unless_client_asks(self._wanted)
        self._is_trial = path not in known.accepted and self._question is not Question.NONE
        self._has_doubts = False
        self._counter = StreamCounter(meter, msgspec.json.decode)
        self._timings = _Timings(choices_per_prompt=max(self._request.n or 1, 1))
        self._has_dropped_line = False

    def request_body(self) -> bytes:
        """Return the request's body, with the question in it."""
        if self._question is Question.NONE:
            return self._body
        added: dict[str, Any] = {"timings_per_token": True}
        if self._question is not Question.TIMINGS:
            options = (self._request.stream_options or {}) | {"include_usage": True}
            if self._question is Question.RUNNING_USAGE:
                options["continuous_usage_stats"] = True
            added = {"stream_options": options}
        return msgspec.json.encode(self._fields | added)

    def must_resend(self, status: int) -> bool:
        """Take the server's status, and return whether to resend with a lesser question."""
        if not self._is_trial:
            return False
        if status in _MAYBE_REJECTED and self._question is not Question.NONE:
            self._has_doubts |= status not in _REJECTED
            self._wanted = _NEXT_BEST[self._wanted]
            self._question = self._unless_client_asks(self._wanted)
            return True
        if status == HTTPStatus.OK and not self._has_doubts:
            self._accepted[self._path] = self._wanted
        return False

    def filter(self, lines: bytes) -> bytes:
        """Count whole lines of the stream, and return them without the answers to the question."""
        return b"".join(map(self._filter_line, lines.splitlines(keepends=True)))

    def finish(self) -> None:
        """Note that the stream is complete."""
        self._counter.finish()

    def _unless_client_asks(self, question: Question) -> Question:
        request = self._request
        if question is Question.TIMINGS:
            is_asked = request.timings_per_token
        else:
            is_asked = (request.stream_options or {}).get("include_usage")
        return question if request.stream and not is_asked else Question.NONE

    def _filter_line(self, line: bytes) -> bytes:
        follows_dropped_line, self._has_dropped_line = self._has_dropped_line, False
        if follows_dropped_line and line.isspace():  # This is the end of that event.
            return b""
        if not (data := data_of(line)):
            return line
        event = self._counter.read(data)
        if self._timings.read(event):
            self._counter.state(*self._timings.totals())
            self._known.learn_of_timings()
        if self._question is Question.TIMINGS:
            if "timings" in event and first_choice(event).get("finish_reason", "") is None:
                return line.replace(data, _without(data, "timings"))
        elif self._question is not Question.NONE and "usage" in event:
            if event["usage"] and not (event.get("choices") or "error" in event):
                self._has_dropped_line = True
                return b""
            return line.replace(data, _without(data, "usage"))
        return line


class _Timings:
    """Adds up llama-server's counts, which it gives for each choice apart."""

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._prompt_tokens: dict[int, int] = {}  # By prompt.
        self._completion_tokens: dict[int, int] = {}  # By choice.
        self._choice = 0  # An event without choices belongs to the one before it.

    def read(self, event: dict[str, Any]) -> bool:
        """Take an event's counts, and return whether it has any."""
        if choice := first_choice(event):
            self._choice = as_count(choice.get("index")) or 0
        timings = event.get("timings")
        if not isinstance(timings, dict):
            return False
        computed, generated = (
            as_count(timings.get("prompt_n")),
            as_count(timings.get("predicted_n")),
        )
        if computed is None or generated is None:
            return False
        cached = as_count(timings.get("cache_n")) or 0
        self._prompt_tokens[self._choice // self._choices_per_prompt] = cached + computed
        self._completion_tokens[self._choice] = generated
        return True

    def totals(self) -> tuple[int, int]:
        return sum(self._prompt_tokens.values()), sum(self._completion_tokens.values())


def _parse_request(path: str, body: bytes) -> tuple[_StreamRequest, dict[str, Any]]:
    """Return a request's options and all of its fields. An invalid one is left for the server."""
    if path in _PATHS:
        with suppress(ValueError, RecursionError):
            return _OPTIONS.decode(body), _FIELDS.decode(body)
    return _StreamRequest(), {}


def _without(data: bytes, key: str) -> bytes:
    """Return a JSON object without its field `key`, and otherwise spelled as it was."""
    name, value = b'"%b"' % key.encode(), bytes(_FIELDS.decode(data)[key])
    start = len(data)
    while (start := data.rfind(name, 0, start)) >= 0:
        colon = _COLON.match(data, start + len(name))
        if colon and data.startswith(value, colon.end()):
            before, after = data[:start].rstrip(), data[colon.end() + len(value) :]
            if before.endswith(b","):
                return before[:-1] + after
            return before + after.lstrip().removeprefix(b",").lstrip()
    return data
