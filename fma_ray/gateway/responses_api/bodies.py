"""Turns a request to /v1/responses into one for which a server needs no state."""

from typing import TypeVar

import msgspec

from fma_ray.errors import FmaError

_T = TypeVar("_T")
_Fields = dict[str, msgspec.Raw]
# The gate takes care of the first two. vLLM would take the third for the response's id.
_NOT_FOR_SERVER = ("previous_response_id", "background", "request_id")
# The other items of an output are calls that the server made itself, and cannot take as input.
_INPUT_TYPES = frozenset({"message", "reasoning", "function_call", "custom_tool_call"})


class StateFields(msgspec.Struct):
    """The fields of a request that say what is to be stored or continued."""

    previous_response_id: str | None = None
    background: bool | None = None
    store: bool | None = None
    stream: bool | None = None


class _WithInput(msgspec.Struct):
    input: str | list[msgspec.Raw] = []

    def items(self) -> list[object]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return list(self.input)


class _WithOutput(msgspec.Struct):
    output: list[dict[str, object]] | None = None


class _History(msgspec.Struct):
    request: _WithInput
    response: _WithOutput


def state_fields(body: bytes) -> StateFields:
    """Return a request's `StateFields`, or raise an error that says what is wrong with them."""
    fields = _decode(body, StateFields)
    if fields.background and fields.store is False:
        message = "A background response has to be stored. Leave out `store: false`."
        raise FmaError("invalid_request", message)
    return fields


def for_server(body: bytes, *, background: bool, history: bytes | None) -> bytes:
    """Return the body for the engine. `history` is the gate's answer for the previous response."""
    fields = _decode(body, _Fields)
    if fields.keys().isdisjoint(_NOT_FOR_SERVER):
        return body
    changed: dict[str, object] = {k: v for k, v in fields.items() if k not in _NOT_FOR_SERVER}
    if background:  # The first event gives the client its answer, and the others can be replayed.
        changed["stream"] = True
    if history is not None:
        changed["input"] = _conversation(history, body)
    return msgspec.json.encode(changed)


def _conversation(history: bytes, body: bytes) -> list[object]:
    """Return the earlier turns and then the new input. Earlier `instructions` do not carry over."""
    previous, new = _decode(history, _History), _decode(body, _WithInput)
    output = [
        {key: value for key, value in item.items() if value is not None}
        for item in previous.response.output or ()
        if _may_be_input(item)
    ]
    return [*previous.request.items(), *output, *new.items()]


def _may_be_input(item: dict[str, object]) -> bool:
    # vLLM makes a message without content of an empty answer, and fails if it is sent one.
    is_empty_message = item.get("type") == "message" and not item.get("content")
    return item.get("type") in _INPUT_TYPES and not is_empty_message


def _decode(text: bytes, shape: type[_T]) -> _T:
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"The body is not a valid request for a response: {error}."
        raise FmaError("invalid_request", message) from None
