"""This module decides which credential opens which routes.

An inference key never administers, because `apply` can run any program on the GPU nodes. The rules
for web pages are in origins.py.
"""

import hashlib
import hmac
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import origins

API_KEY_VARIABLE = "FMA_API_KEY"
ADMIN_KEY_VARIABLE = "FMA_ADMIN_KEY"


@dataclass(frozen=True)
class Access:
    """A server's credentials, and the checks of a request against them.

    It holds only digests, because Ray stores an application's arguments where others can read them.
    """

    api_key_sha256: str | None = None
    admin_key_sha256: str | None = None
    # The server may listen beyond loopback with no key, and be called by any host name.
    insecure: bool = False
    local_token_sha256: str | None = None
    # Beyond loopback, all administration needs a credential, even if the server has no key.
    on_loopback: bool = True

    @classmethod
    def from_env(
        cls,
        env: Mapping[str, str],
        insecure: bool = False,
        *,
        local_token: str | None = None,
        on_loopback: bool = True,
    ) -> Self:
        """Return the access rules for the keys that are set in `env`."""
        return cls(
            api_key_sha256=_digest_of_secret(env.get(API_KEY_VARIABLE)),
            admin_key_sha256=_digest_of_secret(env.get(ADMIN_KEY_VARIABLE)),
            insecure=insecure,
            local_token_sha256=_digest_of_secret(local_token),
            on_loopback=on_loopback,
        )

    @property
    def may_be_public(self) -> bool:
        """Whether the server may listen beyond loopback."""
        return bool(self.api_key_sha256) or self.insecure

    def allows_origin(self, headers: asgi.Headers, cors_origins: Collection[str]) -> bool:
        """Return whether the web page that sent a request may call the inference routes."""
        if self.api_key_sha256 or self._is_administrator(headers):
            return True  # A page can do nothing without the key, so its origin does not matter.
        if origins.is_same_origin(headers) and self._trusts_host(headers):
            return True
        return origins.is_allowed(asgi.header(headers, b"origin"), cors_origins)

    def check_inference(self, headers: asgi.Headers) -> None:
        """Raise an error unless the request may use inference. Every credential opens that."""
        if not self.api_key_sha256:
            return
        digests = (self.api_key_sha256, self.admin_key_sha256, self.local_token_sha256)
        if not _carries_key(headers, *digests):
            message = (
                f"The key is missing or wrong. Send the server's {API_KEY_VARIABLE} as a bearer "
                "token."
            )
            raise FmaError("invalid_api_key", message)

    def check_administration(self, headers: asgi.Headers, *, is_apply: bool = False) -> None:
        """Raise an error unless the request may use the admin API.

        A server on loopback with no keys needs no credential, except for `apply`.
        """
        if asgi.header(headers, b"origin") and not origins.is_same_origin(headers):
            raise FmaError("forbidden", "Pages of other sites may not administer this server.")
        if self._is_administrator(headers):
            return
        if _carries_key(headers, self.api_key_sha256):
            raise FmaError("forbidden", f"That key is for inference only. {self._admin_advice()}")
        if self.api_key_sha256 or self.admin_key_sha256 or not self.on_loopback:
            message = f"The admin credential is missing or wrong. {self._admin_advice()}"
            raise FmaError("invalid_api_key", message)
        if is_apply:
            message = f"`apply` can run programs, so it is never open. {self._admin_advice()}"
            raise FmaError("invalid_api_key", message)
        if not self._trusts_host(headers):
            message = "Without a key, this server is administered only by its address or localhost."
            raise FmaError("forbidden", message)

    def _is_administrator(self, headers: asgi.Headers) -> bool:
        return _carries_key(headers, self.admin_key_sha256, self.local_token_sha256)

    def _trusts_host(self, headers: asgi.Headers) -> bool:
        return self.insecure or origins.is_called_by_address(headers)

    def _admin_advice(self) -> str:
        """Return the sentences that tell a refused client how to become an administrator."""
        if self.admin_key_sha256:
            advice = f"Send the server's {ADMIN_KEY_VARIABLE} as a bearer token."
        else:
            advice = f"Start the server with {ADMIN_KEY_VARIABLE}, and send that as a bearer token."
        if self.local_token_sha256:
            advice += (
                " Or use the local admin token, which `fma` and `Client` send by themselves for "
                "the user who runs the server."
            )
        return advice


def _digest_of_secret(secret: str | None) -> str | None:
    secret = (secret or "").strip()
    return _digest(secret.encode(errors="replace")) if secret else None


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _carries_key(headers: asgi.Headers, *digests: str | None) -> bool:
    """Return whether the request carries a key that has one of these digests."""
    bearer = asgi.header(headers, b"authorization").partition(b" ")[2].strip()
    # Either header may hold the key, since a reverse proxy may use Authorization for its own login.
    given = [_digest(key) for key in (bearer, asgi.header(headers, b"x-api-key")) if key]
    return any(hmac.compare_digest(sent, known) for sent in given for known in digests if known)
