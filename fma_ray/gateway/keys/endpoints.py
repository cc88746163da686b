"""These handlers serve /fma/v1/keys. A new key is made here, so only its digest travels in Ray."""

import msgspec

from fma_ray.gateway import admin_body
from fma_ray.gateway.keys.cache import KeyCache
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.keys import KeySettings
from fma_ray.protocol.gateway import AdminApi
from fma_ray.units import format_names

KEYS_PATH = "/fma/v1/keys"
REVOKE_PATH = "/fma/v1/keys/revoke"

_MAX_NAMED = 5
_FIRST_KEY_NOTE = (
    "This is the server's first named key, so every request now needs a key. For the user who runs "
    "the server, `fma` goes on working. The status page asks for an admin key, or for the local "
    "admin token in the file that `fma serve` named at its start."
)


class _RevokeRequest(msgspec.Struct, forbid_unknown_fields=True):
    name: str


class KeyEndpoints:
    """Lists, creates and revokes named keys. A change holds in this gateway when it is answered."""

    def __init__(self, admin_api: AdminApi, key_cache: KeyCache, route_cache: RouteCache) -> None:
        self._admin_api = admin_api
        self._key_cache = key_cache
        self._route_cache = route_cache

    async def listing(self) -> object:
        return {"keys": msgspec.to_builtins(await self._admin_api.list_keys())}

    async def create(self, body: bytes) -> object:
        fields = "`name` and optionally `models`, `rpm`, `tpm` and `admin`"
        settings = admin_body.decode(body, KeySettings, fields)
        key, stored = settings.generate()
        is_first = await self._admin_api.add_key(stored)
        await self._key_cache.wait_until(lambda keys: stored.sha256 in keys.by_digest)
        notes = [_FIRST_KEY_NOTE] if is_first else []
        catalog = self._route_cache.catalog
        if unknown := [repr(name) for name in settings.models or () if name not in catalog]:
            names = format_names(unknown, _MAX_NAMED)
            notes.append(f"The server does not serve {names}. Once it does, the key may use that.")
        return msgspec.to_builtins(stored.as_new(key, notes))

    async def revoke(self, body: bytes) -> object:
        name = admin_body.decode(body, _RevokeRequest, "`name`").name
        await self._admin_api.revoke_key(name)
        await self._key_cache.wait_until(lambda keys: name not in keys.names)
        return {"name": name, "revoked": True}
