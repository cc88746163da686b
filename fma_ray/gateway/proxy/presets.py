"""This module writes a preset's defaults into a request's body, which is JSON or a form.

The request's own values are never parsed and written again, so each keeps its exact bytes.
`protocol/preset_rules.py` decides what is added.
"""

import asyncio
import json
from typing import Any

import msgspec
from python_multipart.multipart import parse_options_header

from fma_ray.errors import FmaError
from fma_ray.gateway import model_field
from fma_ray.protocol.preset_rules import FieldPath, defaults_for
from fma_ray.protocol.routing import Target

_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NULL = msgspec.Raw(b"null")
_TRUE = msgspec.Raw(b"true")


async def apply(target: Target, route: str, body: bytes, content_type: bytes) -> bytes:
    """Return the body with the target's defaults, and with a `model` that its engine knows."""
    if model_field.is_form(content_type):  # A large form is slow to parse.
        return await asyncio.to_thread(lambda: _fill(_Form(body, content_type), target, route))
    return _fill(_JsonBody(body), target, route)


def _fill(request: "_JsonBody | _Form", target: Target, route: str) -> bytes:
    for path, value in defaults_for(target.preset or {}, route, request).items():
        request.put(path, value)
    request.put(("model",), target.served_name)
    return request.encode()


class _JsonBody:
    """A JSON object whose values stay raw. A nested one is split into keys only when needed."""

    def __init__(self, body: bytes) -> None:
        self._fields = _split_object(body)

    def has(self, path: FieldPath) -> bool:
        fields = self._fields
        for key in path[:-1]:
            if fields.get(key, _NULL) == _NULL:
                return False
            nested = _nested_object(fields, key)
            if nested is None:  # The request's value stays, so there is nowhere to add a default.
                return True
            fields = nested
        return bool(fields.get(path[-1], _NULL) != _NULL)

    def is_true(self, key: str) -> bool:
        return bool(self._fields.get(key) == _TRUE)

    def put(self, path: FieldPath, value: object) -> None:
        """Set `model`, or a field for which `has` has returned false."""
        fields = self._fields
        for key in path[:-1]:
            if not isinstance(fields.get(key), dict):
                fields[key] = {}
            fields = fields[key]
        fields[path[-1]] = msgspec.Raw(msgspec.json.encode(value))

    def encode(self) -> bytes:
        return msgspec.json.encode(self._fields)


def _nested_object(fields: dict[str, Any], key: str) -> dict[str, Any] | None:
    """Split the raw object under `key` in place, and return it. Any other value gives None."""
    if isinstance(fields[key], msgspec.Raw) and memoryview(fields[key])[0] == ord("{"):
        fields[key] = _split_object(fields[key])
    return fields[key] if isinstance(fields[key], dict) else None


def _split_object(text: bytes | msgspec.Raw) -> dict[str, Any]:
    try:
        return _decode_object(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FmaError("invalid_request", f"The body is not valid JSON: {error}.") from None


class _Form:
    """A multipart form, to whose end fields are added. Of repeated ones, engines take the last."""

    def __init__(self, body: bytes, content_type: bytes) -> None:
        parts = model_field.parse_form(body, content_type)
        self._names = {(part.field_name or b"").removesuffix(b"[]") for part in parts}
        self._delimiter = b"\r\n--" + parse_options_header(content_type)[1][b"boundary"]
        before_end, end, _ = body.rpartition(self._delimiter + b"--")
        if not end:
            raise FmaError("invalid_request", "The form lacks its closing boundary.")
        self._pieces = [before_end]

    def has(self, path: FieldPath) -> bool:
        return path[0].encode() in self._names

    def is_true(self, key: str) -> bool:
        return False  # Only `stream_options` depends on this, and a form cannot hold an object.

    def put(self, path: FieldPath, value: object) -> None:
        """Add a field, or one for each item of a list. A form cannot hold an object or a null."""
        name = f"{path[0]}[]" if isinstance(value, list) else path[0]
        for item in value if isinstance(value, list) else [value]:
            if len(path) == 1 and isinstance(item, str | int | float):
                text = item if isinstance(item, str) else json.dumps(item)
                part = f"\r\nContent-Disposition: form-data; name={json.dumps(name)}\r\n\r\n{text}"
                self._pieces += [self._delimiter, part.encode()]

    def encode(self) -> bytes:
        return b"".join([*self._pieces, self._delimiter, b"--\r\n"])
