"""This module hashes the prefixes of a request's prompt, by which a conversation is recognised.

A request has several prefixes, because a gateway cannot tell from one request where the part that
it shares with others ends. They end after 256, 512, 1,024... bytes, after each user message, and at
the prompt's end. So each prefix of one turn of a chat is also a prefix of the next turn.

Only the content is hashed, and not its JSON. A client may write the same message as a string in one
turn and as a list of parts in the next, and moves its `cache_control` marks at every turn.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from zlib import crc32

import msgspec

# An engine caches whole blocks of tokens, and a shorter prompt does not fill one.
MIN_PREFIX_BYTES = 64
_FIRST_CUT_BYTES = 256
_MAX_PREFIX_BYTES = 2**18
_MAX_ITEMS = 16  # Of a list of messages, or of a message's parts.
_MAX_FILE_BYTES = 4096  # This much of the end of an image's or a recording's data identifies it.
# The decoder builds an object for every repetition of a key, which can take a second for a large
# body. A real prompt with this many brackets would fill a context of a million tokens.
_MAX_BRACKETS = 200_000
# Claude Code begins its system prompt with this, and changes it for each request. vLLM drops it.
_BILLING_HEADER = "x-anthropic-billing-header"
_ABSENT = msgspec.Raw()
_NULL = msgspec.Raw(b"null")

_Piece = tuple[bytes | memoryview, bool]  # Some of a prompt, and whether a prefix ends after it.


def _first_items(item: Any) -> Any:
    """Return a type that decodes the start of a JSON array, and builds no objects for the rest."""
    fields = [(f"item{index}", item | None, None) for index in range(_MAX_ITEMS)]
    return msgspec.defstruct("FirstItems", fields, array_like=True)


class _Part(msgspec.Struct):
    text: str | None = None
    # The data of a file, in the forms of OpenAI's APIs and of Anthropic's.
    image_url: msgspec.Raw = _ABSENT
    video_url: msgspec.Raw = _ABSENT
    audio_url: msgspec.Raw = _ABSENT
    input_audio: msgspec.Raw = _ABSENT
    source: msgspec.Raw = _ABSENT

    def file(self) -> msgspec.Raw | None:
        """Return the file, if the part has one. Some clients send the fields of all the forms."""
        files = (self.image_url, self.video_url, self.audio_url, self.input_audio, self.source)
        return next((file for file in files if file and file != _NULL), None)


_Parts = _first_items(_Part | str)


class _Message(msgspec.Struct):
    role: str | None = None
    content: str | _Parts | None = None  # type: ignore[valid-type]


_Messages = _first_items(_Message)


class _Request(msgspec.Struct):
    """The fields that every kind of request may have. A subclass has those of the prompt."""

    cache_salt: str | None = None  # vLLM shares no cache between requests that differ in it.
    prompt_cache_key: str | None = None  # OpenAI's field for requests that share a prefix.

    def pieces(self) -> Iterator[_Piece]:
        raise NotImplementedError


class _Chat(_Request):
    system: str | _Parts | None = None  # type: ignore[valid-type]
    messages: _Messages | None = None  # type: ignore[valid-type]

    def pieces(self) -> Iterator[_Piece]:
        yield from _content_pieces(self.system)
        yield from _message_pieces(self.messages)


class _Response(_Request):
    instructions: str | None = None
    input: str | _Messages | None = None  # type: ignore[valid-type]

    def pieces(self) -> Iterator[_Piece]:
        yield from _content_pieces(self.instructions)
        if isinstance(self.input, str):
            yield from _content_pieces(self.input)
        else:
            yield from _message_pieces(self.input)


class _Completion(_Request):
    prompt: msgspec.Raw = _ABSENT  # A text, token ids, or a list of either.

    def pieces(self) -> Iterator[_Piece]:
        yield memoryview(self.prompt)[1:-1], False


# Other routes have no answer to continue, and their inputs seldom begin alike.
_DECODERS: dict[str, Callable[[bytes], _Request]] = {
    "/v1/chat/completions": msgspec.json.Decoder(_Chat).decode,
    "/v1/messages": msgspec.json.Decoder(_Chat).decode,
    "/cohere/v2/chat": msgspec.json.Decoder(_Chat).decode,
    "/v1/responses": msgspec.json.Decoder(_Response).decode,
    "/v1/completions": msgspec.json.Decoder(_Completion).decode,
}


def prefix_hashes(path: str, body: bytes, weights: str) -> list[int]:
    """Return the hashes of a request's prefixes, from the shortest to the longest.

    `weights` names the model or the adapter, since each has a cache of its own. A request that no
    cache would help has no prefixes. Nor has a malformed one, which its engine will refuse.
    """
    decode = _DECODERS.get(path)
    if decode is None or _has_too_many_brackets(body):
        return []
    try:
        request = decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []
    seed = crc32(_encode(request.cache_salt or ""), crc32(weights.encode()))
    hashes = [crc32(_encode(request.prompt_cache_key), seed)] if request.prompt_cache_key else []
    return list(dict.fromkeys([*hashes, *_hash_pieces(request.pieces(), seed)]))


def _has_too_many_brackets(body: bytes) -> bool:
    return len(body) > _MAX_BRACKETS and body.count(b"{") + body.count(b"[") > _MAX_BRACKETS


def _hash_pieces(pieces: Iterable[_Piece], checksum: int) -> Iterator[int]:
    """Yield the running checksum wherever a prefix ends. Two may end at the same place."""
    length, cut = 0, _FIRST_CUT_BYTES
    for piece, ends_prefix in pieces:
        rest = memoryview(piece)
        while length + len(rest) >= cut:
            checksum = crc32(rest[: cut - length], checksum)
            yield checksum
            if cut == _MAX_PREFIX_BYTES:
                return
            rest, length, cut = rest[cut - length :], cut, 2 * cut
        checksum = crc32(rest, checksum)
        length += len(rest)
        if ends_prefix and length >= MIN_PREFIX_BYTES:
            yield checksum
    if length >= MIN_PREFIX_BYTES:
        yield checksum


def _message_pieces(messages: Any) -> Iterator[_Piece]:
    for message in _items(messages):
        yield from _content_pieces(message.content)
        if message.role == "user":
            yield b"", True


def _content_pieces(content: Any) -> Iterator[_Piece]:
    for part in [content] if isinstance(content, str) else _items(content):
        text, file = (part, None) if isinstance(part, str) else (part.text, part.file())
        if file:
            yield memoryview(file)[-_MAX_FILE_BYTES:], False
        elif text and not text.startswith(_BILLING_HEADER):
            yield _encode(text), False


def _items(first_items: msgspec.Struct | None) -> Iterable[Any]:
    return filter(None, msgspec.structs.astuple(first_items)) if first_items else ()


def _encode(text: str) -> bytes:
    return text[:_MAX_PREFIX_BYTES].encode()
