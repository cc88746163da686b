"""Changes the model's name in the bodies of requests and replies.

A server knows its model by one name, which is often a path. Clients know it by the config's names.
A body that cannot be parsed is left as it is, so that its reader gives the error.
"""

import re

import msgspec

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
# The events of Anthropic's Messages API and of OpenAI's Responses API have the name inside these.
_NESTING_FIELDS = ("message", "response")
_FORM_FIELD = re.compile(
    rb'(\r\ncontent-disposition: *form-data; *name="?model"?\r\n(?:[^\r\n]+\r\n)*\r\n)[^\r\n]*',
    re.IGNORECASE,
)
_DATA_LINE = re.compile(rb"^(data: ?)(\{[^\r\n]*)", re.MULTILINE)


def in_json(body: bytes, name: str) -> bytes:
    """Return a JSON object with `name` as its `model`, if it has that field."""
    try:
        fields = _FIELDS.decode(body)
    except (ValueError, RecursionError):
        return body
    if "model" in fields:
        encoded = msgspec.Raw(msgspec.json.encode(name))
        return body if fields["model"] == encoded else _with(fields, "model", encoded)
    for key in _NESTING_FIELDS:
        if key in fields:
            return _with(fields, key, msgspec.Raw(in_json(bytes(fields[key]), name)))
    return body


def in_form(body: bytes, name: str) -> bytes:
    """Return a multipart form with `name` in its field `model`."""
    return _FORM_FIELD.sub(lambda field: field[1] + name.encode(), body, count=1)


class EventRenamer:
    """Puts `name` in each event of a stream, whose chunks may end anywhere."""

    def __init__(self, name: str) -> None:
        self.rest = b""  # A line whose end has not arrived.
        self._name = name

    def feed(self, chunk: bytes) -> bytes:
        """Return the lines that `chunk` completes."""
        lines, line_break, self.rest = (self.rest + chunk).rpartition(b"\n")
        return _DATA_LINE.sub(self._rename, lines) + line_break

    def _rename(self, line: re.Match[bytes]) -> bytes:
        return line[1] + in_json(line[2], self._name)


def _with(fields: dict[str, msgspec.Raw], key: str, value: msgspec.Raw) -> bytes:
    return msgspec.json.encode(fields | {key: value})
