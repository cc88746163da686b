"""These rules decide which of a preset's defaults a request gets, and under which field.

The inference routes spell some settings differently, and the torch engine refuses a field that its
route does not have. So one preset can serve every route only if its defaults are adapted to each.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

# The keys that lead to a value in a body, such as ("chat_template_kwargs", "enable_thinking").
FieldPath = tuple[str, ...]

_RESPONSES = "/v1/responses"
_MESSAGES = "/v1/messages"
_COHERE = "/cohere/v2/chat"
_AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
_CHAT = ("/v1/chat/completions", "/v1/chat/completions/batch", _RESPONSES, _MESSAGES, _COHERE)
_GENERATING = frozenset({*_CHAT, *_AUDIO, "/v1/completions"})

# Each of these settings has its usual field first, and then the routes that name it otherwise.
_SPELLINGS: dict[FieldPath, dict[str, FieldPath]] = {
    ("max_tokens",): {
        _RESPONSES: ("max_output_tokens",),
        **dict.fromkeys(_AUDIO, ("max_completion_tokens",)),
    },
    ("stop",): dict.fromkeys((_MESSAGES, _COHERE), ("stop_sequences",)),
    ("top_p",): {_COHERE: ("p",)},
    ("top_k",): {_COHERE: ("k",)},
    ("reasoning_effort",): {_RESPONSES: ("reasoning", "effort")},
}
_USUAL_FIELD = {other: usual for usual, others in _SPELLINGS.items() for other in others.values()}

_OUTPUT_FORMATS = (("response_format",), ("structured_outputs",), ("text", "format"))
_THINKING_LEVELS = (("reasoning_effort",), ("reasoning", "effort"), ("thinking",))
# A default is left out if the request has one of these other fields, which it would contradict.
_RIVALS: dict[FieldPath, tuple[FieldPath, ...]] = {
    **dict.fromkeys(_OUTPUT_FORMATS, _OUTPUT_FORMATS),
    **dict.fromkeys(
        (*_THINKING_LEVELS, ("chat_template_kwargs", "enable_thinking")), _THINKING_LEVELS
    ),
}
# These objects are one value each. A mixture of two JSON schemas would be neither of them.
_NOT_MERGED = frozenset({*_OUTPUT_FORMATS, ("thinking",), ("tool_choice",)})

_ONLY_FOR_GENERATION = frozenset(
    """
    bad_words frequency_penalty ignore_eos logit_bias logprobs max_tokens min_p min_tokens n
    presence_penalty repetition_penalty response_format seed stop stop_token_ids structured_outputs
    temperature top_k top_logprobs top_p
    """.split()  # noqa: SIM905
)
_ONLY_FOR_CHAT = frozenset(
    """
    chat_template chat_template_kwargs parallel_tool_calls reasoning reasoning_effort thinking
    tool_choice tools
    """.split()  # noqa: SIM905
)


class Request(Protocol):
    """What the rules need to know about a request's body. A null counts as absent."""

    def has(self, path: FieldPath) -> bool: ...
    def is_true(self, key: str) -> bool: ...


def defaults_for(
    preset: Mapping[str, object], route: str, request: Request
) -> dict[FieldPath, object]:
    """Return the values to add to a request on `route`, each under its field there."""
    additions = {}
    for written, value in _leaves(preset):
        usual = _USUAL_FIELD.get(written, written)
        spellings = _SPELLINGS.get(usual, {})
        deciding_fields = {usual, *spellings.values(), *_RIVALS.get(usual, ())}
        if _suits(usual[0], route, request) and not any(map(request.has, deciding_fields)):
            additions[spellings.get(route, usual)] = value
    return additions


def _leaves(
    values: Mapping[str, object], parent: FieldPath = ()
) -> Iterator[tuple[FieldPath, object]]:
    """Yield each value that is merged as a whole, with its path."""
    for key, value in values.items():
        path = (*parent, key)
        if isinstance(value, dict) and value and path not in _NOT_MERGED:
            yield from _leaves(value, path)
        else:
            yield path, value


def _suits(key: str, route: str, request: Request) -> bool:
    if key in _ONLY_FOR_GENERATION:
        return route in _GENERATING
    if key in _ONLY_FOR_CHAT:  # Routes such as /tokenize take either a chat or plain text.
        return route in _CHAT or request.has(("messages",))
    if key == "stream_options":  # vLLM refuses it in a request that does not stream.
        return request.is_true("stream")
    return True
