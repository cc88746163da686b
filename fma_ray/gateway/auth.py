"""This module decides which credential opens which routes.

An inference key never administers, because `apply` can run any program on the GPU nodes. The rules
for web pages are in origins.py.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from fma_ray import asgi
from fma_ray.errors import FmaError
from fma_ray.gateway import origins
from fma_ray.keys import (
    ADMIN_KEY,
    ANONYMOUS,
    API_KEY,
    LOCAL_TOKEN,
    NO_KEYS,
    KeySet,
    Principal,
    digest,
)

API_KEY_VARIABLE = "FMA_API_KEY"
ADMIN_KEY_VARIABLE = "FMA_ADMIN_KEY"


@dataclass(frozen=True)
class Access:
    """The credentials that a server starts with, and the checks against those and the named keys.

    It holds only digests, because Ray stores an application's arguments where others can read them.
    """

    api_key_sha256: str | None = None
    admin_key_sha256: str | None = None
    # The server may listen beyond loopback with no key, and be called by any host name.
    insecure: bool = False
    local_token_sha256: str | None = None
    # Beyond loopback, all administration needs a credential, even if the server has no key.
    on_loopback: bool = True
    # The server starts with named keys, so it needs a key whatever the controller says later.
    named_keys: bool = False

    @classmethod
    def from_env(
        cls,
        env: Mapping[str, str],
        insecure: bool = False,
        *,
        local_token: str | None = None,
        on_loopback: bool = True,
        named_keys: bool = False,
    ) -> Self:
        """Return the access rules for the keys that are set in `env`."""
        return cls(
            api_key_sha256=_digest_of_secret(env.get(API_KEY_VARIABLE)),
            admin_key_sha256=_digest_of_secret(env.get(ADMIN_KEY_VARIABLE)),
            insecure=insecure,
            local_token_sha256=_digest_of_secret(local_token),
            on_loopback=on_loopback,
            named_keys=named_keys,
        )

    @property
    def may_be_public(self) -> bool:
        """Whether the server may listen beyond loopback."""
        return self.requires_key() or self.insecure

    def requires_key(self, keys: KeySet = NO_KEYS) -> bool:
        return keys.required or self.named_keys or self.api_key_sha256 is not None

    def identify(self, headers: asgi.Headers, keys: KeySet = NO_KEYS) -> Principal | None:
        """Return whose credential the request carries, or None if it has no valid one.

        The look-up is by digest, so its timing tells nothing about any key.
        """
        found = None
        bearer = asgi.header(headers, b"authorization").partition(b" ")[2].strip()
        # Either header may hold the key, since a reverse proxy may use Authorization for its login.
        for sent in filter(None, (bearer, asgi.header(headers, b"x-api-key"))):
            principal = self._principal_of(digest(sent), keys)
            if principal and principal.is_admin:
                return principal
            found = found or principal
        return found

    def allows_origin(
        self, headers: asgi.Headers, cors_origins: Collection[str], keys: KeySet = NO_KEYS
    ) -> bool:
        """Return whether the web page that sent a request may call the inference routes."""
        if self.requires_key(keys) or self.identify(headers, keys):
            return True  # A page can do nothing without a key, so its origin does not matter.
        if origins.is_same_origin(headers) and self._trusts_host(headers):
            return True
        return origins.is_allowed(asgi.header(headers, b"origin"), cors_origins)

    def check_inference(self, headers: asgi.Headers, keys: KeySet = NO_KEYS) -> Principal:
        """Return who sent the request, or raise an error. Every credential opens inference."""
        if principal := self.identify(headers, keys):
            return principal
        if not self.requires_key(keys):
            return ANONYMOUS
        if keys.required or self.named_keys:
            message = "The key is missing, wrong or revoked. Send your key as a bearer token."
        else:
            message = (
                f"The key is missing or wrong. Send the server's {API_KEY_VARIABLE} as a bearer "
                "token."
            )
        raise FmaError("invalid_api_key", message)

    def check_administration(
        self,
        headers: asgi.Headers,
        keys: KeySet = NO_KEYS,
        *,
        is_apply: bool = False,
        is_for_keys: bool = False,
    ) -> Principal:
        """Return who sent the request, or raise an error unless it may use the admin API.

        A server on loopback with no keys needs no credential, except for `apply` and the keys.
        """
        if asgi.header(headers, b"origin") and not origins.is_same_origin(headers):
            raise FmaError("forbidden", "Pages of other sites may not administer this server.")
        principal = self.identify(headers, keys)
        if principal and principal.is_admin:
            return principal
        advice = self._admin_advice(keys)
        if principal:
            raise FmaError("forbidden", f"That key is for inference only. {advice}")
        if (
            self.requires_key(keys)
            or self.admin_key_sha256
            or keys.by_digest
            or not self.on_loopback
        ):
            raise FmaError("invalid_api_key", f"The admin credential is missing or wrong. {advice}")
        if is_apply:
            message = f"`apply` can run programs, so it is never open. {advice}"
            raise FmaError("invalid_api_key", message)
        if is_for_keys:
            raise FmaError("invalid_api_key", f"Only an administrator may manage keys. {advice}")
        if not self._trusts_host(headers):
            message = "Without a key, this server is administered only by its address or localhost."
            raise FmaError("forbidden", message)
        return ANONYMOUS

    def _principal_of(self, sha256: str, keys: KeySet) -> Principal | None:
        if sha256 == self.admin_key_sha256:
            return ADMIN_KEY
        if sha256 == self.local_token_sha256:
            return LOCAL_TOKEN
        if named := keys.by_digest.get(sha256):
            return named.principal
        return API_KEY if sha256 == self.api_key_sha256 else None

    def _trusts_host(self, headers: asgi.Headers) -> bool:
        return self.insecure or origins.is_called_by_address(headers)

    def _admin_advice(self, keys: KeySet) -> str:
        """Return the sentences that tell a refused client how to become an administrator."""
        if keys.required or keys.by_digest:
            advice = (
                f"This server has keys, so send its {ADMIN_KEY_VARIABLE}, or a key that was made "
                "with `fma keys create --admin`, as a bearer token."
            )
        elif self.admin_key_sha256:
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
    return digest(secret.encode(errors="replace")) if secret else None
