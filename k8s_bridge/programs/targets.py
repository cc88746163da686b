"""Turns a request for an adapter or a preset into one that the engine understands.

The gateway does this for its own requests. A provider has a simpler version, for JSON only, because
its image lacks the gateway's libraries.
"""

import json
from collections.abc import Mapping
from typing import Any

from fma_ray.protocol.preset_rules import FieldPath, defaults_for
from fma_ray.protocol.routing import Target


def resolve(targets: Mapping[str, Target], route: str, body: bytes) -> tuple[str | None, bytes]:
    """Return the adapter that the engine has to be told of, if any, and the body to send it.

    A body that names none of `targets` is left for the engine to serve or refuse.
    """
    try:
        fields = json.loads(body)
        target = targets[fields["model"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None, body
    if target.preset is not None:
        request = _JsonBody(fields)
        for path, value in defaults_for(target.preset, route, request).items():
            request.put(path, value)
        body = json.dumps(fields | {"model": target.served_name}).encode()
    return None if target.from_flag else target.adapter, body


class _JsonBody:
    """A parsed body, as the rules for presets see it."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def has(self, path: FieldPath) -> bool:
        value: Any = self._fields
        for key in path:
            if not isinstance(value, dict):  # No default can go inside the request's own value.
                break
            value = value.get(key)
        return value is not None

    def is_true(self, key: str) -> bool:
        return self._fields.get(key) is True

    def put(self, path: FieldPath, value: object) -> None:
        fields = self._fields
        for key in path[:-1]:
            fields[key] = fields.get(key) or {}
            fields = fields[key]
        fields[path[-1]] = value
