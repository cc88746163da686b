"""This module decodes the JSON body of a call to the admin API."""

from typing import TypeVar

import msgspec

from fma_ray.errors import FmaError

T = TypeVar("T")


def decode(body: bytes, expected: type[T], fields: str) -> T:
    """Return the body as an `expected`, or raise an error that names the `fields` it needs."""
    try:
        return msgspec.json.decode(body, type=expected)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"The body should be JSON, with {fields}: {error}."
        raise FmaError("invalid_request", message) from None
