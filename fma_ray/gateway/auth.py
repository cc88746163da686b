"""Which credential opens which routes.

An inference key never administers, because `apply` can run any program on the GPU nodes. The rules
for web pages are in origins.py.
"""

import hashlib
import hmac
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import origins

API_KEY_VARIABLE = "FMA_API_KEY"
ADMIN_KEY_VARIABLE = "FMA_ADMIN_KEY"


@dataclass(frozen=True)
class Access:
    """A server's credentials, and the checks of a request against them.

    It holds only digests, because Ray keeps an application's arguments where others may look.
    """

    api_key_sha256: str | None = None
    admin_key_sha256: str | None = None
    insecure: bool = False  # It may listen beyond loopback with no key, under any host name.
    local_token_sha256: str | None = None
    on_loopback: bool = True  # If not, all administration needs a credential, even with no key.

    @classmethod
    def from_env(
        cls,
        env: Mapping[str, str],
        insecure: bool = False,
        *,
        local_token: str | None = None,
        on_loopback: bool = True,
    ) -> "Access":
        return cls(
            api_key_sha256=_digest_of_secret(env.get(API_KEY_VARIABLE)),
            admin_key_sha256=_digest_of_secret(env.get(ADMIN_KEY_VARIABLE)),
            insecure=insecure,
            local_token_sha256=_digest_of_secret(local_token),
            on_loopback=on_loopback,
        )

    @property
    def may_be_public(self) -> bool:
        return bool(self.api_key_sha256) or self.insecure

    def allows_origin(self, headers: asgi.Headers, cors_origins: Collection[str]) -> bool:
        """Return whether the web page that sent a request may call the inference routes."""
        if self.api_key_sha256 or self._is_administrator(headers):
            return True  # The key is the guard.
        if origins.is_same_origin(headers) and self._trusts_host(headers):
            return True
        return origins.is_allowed(asgi.header(headers, b"origin"), cors_origins)

    def check_inference(self, headers: asgi.Headers) -> None:
        if self.api_key_sha256 and not _has(
            headers, self.api_key_sha256, self.admin_key_sha256, self.local_token_sha256
        ):
            message = (
                f"The key is missing or wrong. Send the server's {API_KEY_VARIABLE} as a bearer "
                "token."
            )
            raise FmaError("invalid_api_key", message)

    def check_administration(self, headers: asgi.Headers, *, is_apply: bool = False) -> None:
        if asgi.header(headers, b"origin") and not origins.is_same_origin(headers):
            raise FmaError("forbidden", "Pages of other sites may not administer this server.")
        if self._is_administrator(headers):
            return
        if _has(headers, self.api_key_sha256):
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
        return _has(headers, self.admin_key_sha256, self.local_token_sha256)

    def _trusts_host(self, headers: asgi.Headers) -> bool:
        return self.insecure or origins.is_called_by_address(headers)

    def _admin_advice(self) -> str:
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


def _has(headers: asgi.Headers, *digests: str | None) -> bool:
    bearer = asgi.header(headers, b"authorization").partition(b" ")[2].strip()
    # Either may be the key: a reverse proxy can use `authorization` for a login of its own.
    given = [_digest(key) for key in (bearer, asgi.header(headers, b"x-api-key")) if key]
    return any(hmac.compare_digest(one, known) for one in given for known in digests if known)
