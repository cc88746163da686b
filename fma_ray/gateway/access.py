"""Who may call the gateway."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass

from fma_ray import asgi
from fma_ray.errors import FmaError

API_KEY_VARIABLE = "FMA_API_KEY"
ADMIN_KEY_VARIABLE = "FMA_ADMIN_KEY"
_ADDRESS = re.compile(rb"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?", re.I)


@dataclass(frozen=True)
class Access:
    """It holds only digests, because Ray keeps an application's arguments where others may look."""

    api_key_sha256: str | None = None
    admin_key_sha256: str | None = None
    insecure: bool = False  # It may listen beyond loopback with no key, under any host name.

    @classmethod
    def from_env(cls, env: Mapping[str, str], insecure: bool = False) -> "Access":
        keys = (env.get(name, "").strip() for name in (API_KEY_VARIABLE, ADMIN_KEY_VARIABLE))
        api, admin = (_digest(key.encode(errors="replace")) if key else None for key in keys)
        return cls(api, admin, insecure)

    @property
    def may_be_public(self) -> bool:
        return bool(self.api_key_sha256) or self.insecure

    def check_inference(self, headers: asgi.Headers) -> None:
        if self.api_key_sha256 and not _has(headers, self.api_key_sha256, self.admin_key_sha256):
            raise _wrong_key(API_KEY_VARIABLE)

    def check_administration(self, headers: asgi.Headers) -> None:
        key = self.admin_key_sha256 or self.api_key_sha256
        if key and not _has(headers, key):
            if _has(headers, self.api_key_sha256):
                message = f"That key is for inference. Administration takes {ADMIN_KEY_VARIABLE}."
                raise FmaError("forbidden", message)
            raise _wrong_key(ADMIN_KEY_VARIABLE if self.admin_key_sha256 else API_KEY_VARIABLE)
        # Any site can point its own name at this machine, and its page is then "our own".
        origin, host = asgi.header(headers, b"origin"), asgi.header(headers, b"host")
        if not (key or self.insecure or _ADDRESS.fullmatch(host)):
            message = "Without a key, this server is administered only by its address or localhost."
            raise FmaError("forbidden", message)
        # A browser lets any page post to loopback. No page can forge either of these headers.
        same_origin = asgi.header(headers, b"sec-fetch-site") == b"same-origin"
        if origin and not (same_origin or origin.partition(b"://")[2] == host):
            raise FmaError("forbidden", "Pages of other sites may not administer this server.")


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _has(headers: asgi.Headers, *digests: str | None) -> bool:
    bearer = asgi.header(headers, b"authorization").partition(b" ")[2].strip()
    given = _digest(bearer or asgi.header(headers, b"x-api-key"))
    return any(digest and hmac.compare_digest(given, digest) for digest in digests)


def _wrong_key(variable: str) -> FmaError:
    message = f"The key is missing or wrong. Send the server's {variable} as a bearer token."
    return FmaError("invalid_api_key", message)
