"""Who may call the gateway."""

import hashlib
import hmac
import re

from fma_ray import asgi
from fma_ray.errors import FmaError

_ADDRESS = re.compile(rb"(localhost|[0-9.]+|\[[0-9a-fA-F:.]+\])(:[0-9]+)?")


def key_digest(key: bytes) -> str:
    """Gateways get only this, because Ray's dashboard shows an application's arguments."""
    return hashlib.sha256(key).hexdigest()


def check_key(headers: asgi.Headers, digest: str) -> None:
    bearer = asgi.header(headers, b"authorization").partition(b" ")[2].strip()
    if not hmac.compare_digest(key_digest(bearer or asgi.header(headers, b"x-api-key")), digest):
        message = (
            "The API key is missing or wrong. Send the server's FMA_API_KEY as a bearer token."
        )
        raise FmaError("invalid_api_key", message)


def check_origin(headers: asgi.Headers, *, has_key: bool) -> None:
    """A browser lets any site's page post to loopback, and any site can point its name there."""
    origin, host = asgi.header(headers, b"origin"), asgi.header(headers, b"host")
    own_page = origin.partition(b"://")[2] == host and (has_key or _ADDRESS.fullmatch(host))
    if origin and not own_page:
        raise FmaError("forbidden", "Pages of other sites may not administer this server.")
