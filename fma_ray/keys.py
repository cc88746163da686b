"""Named keys, and who a request comes from."""

import hashlib
import secrets
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

import msgspec

from fma_ray.errors import FmaError

# The names of the credentials that are not named keys. Records and metrics show them as keys.
API_KEY_NAME = "FMA_API_KEY"
ADMIN_KEY_NAME = "FMA_ADMIN_KEY"
LOCAL_TOKEN_NAME = "local-admin-token"
BUILT_IN_NAMES = frozenset({API_KEY_NAME, ADMIN_KEY_NAME, LOCAL_TOKEN_NAME})

LIMIT_WINDOW_S = 60.0
MAX_NAME_CHARS = 64
_KEY_PREFIX = "fma-"
_ID_CHARS = 16
_MAX_LIMIT = 10**12


@dataclass(frozen=True, kw_only=True, slots=True)
class Principal:
    """Whoever sent a request, and what they may do. None stands for no limit."""

    name: str | None = None  # The key's name, or None if the server needed no key and got none.
    # What owns a stored response. A later key of the same name has another id.
    id: str = ""
    is_admin: bool = False
    models: frozenset[str] | None = None  # The names that the key was given. See `Catalog`.
    rpm: int | None = None  # Requests a minute.
    tpm: int | None = None  # Tokens a minute, of prompts and answers together.


ANONYMOUS = Principal()
API_KEY = Principal(name=API_KEY_NAME, id=API_KEY_NAME)
ADMIN_KEY = Principal(name=ADMIN_KEY_NAME, id=ADMIN_KEY_NAME, is_admin=True)
LOCAL_TOKEN = Principal(name=LOCAL_TOKEN_NAME, id=LOCAL_TOKEN_NAME, is_admin=True)


class KeySettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A named key's name and limits, as an administrator gives them. Its fields are public."""

    name: str
    models: list[str] | None = None
    rpm: int | None = None
    tpm: int | None = None
    admin: bool = False

    def to_stored(self, sha256: str, created: float | None) -> "StoredKey":
        """Return the key with this digest, or raise an error if none may have these settings."""
        _check_name(self.name)
        if self.models is not None and not (self.models and all(self.models)):
            message = "A key's list of models, or a name in it, is empty."
            raise FmaError("invalid_request", f"{message} Leave the list out to allow every model.")
        for setting, limit in (("rpm", self.rpm), ("tpm", self.tpm)):
            if limit is not None and not 0 < limit <= _MAX_LIMIT:
                message = (
                    f"`{setting}` should be from 1 to {_MAX_LIMIT:,}, or left out for no limit."
                )
                raise FmaError("invalid_request", message)
        if self.admin and (self.models or self.rpm or self.tpm):
            message = "An admin key cannot have limits, because it could make itself another key."
            raise FmaError("invalid_request", message)
        principal = Principal(
            name=self.name,
            id=sha256[:_ID_CHARS],
            is_admin=self.admin,
            models=frozenset(self.models) if self.models else None,
            rpm=self.rpm,
            tpm=self.tpm,
        )
        return StoredKey(sha256=sha256, principal=principal, created=created)

    def generate(self) -> tuple[str, "StoredKey"]:
        """Return a new key with these settings, and what to keep of it."""
        key = _KEY_PREFIX + secrets.token_hex(24)
        return key, self.to_stored(digest(key.encode()), time.time())


class KeyInfo(KeySettings, kw_only=True, forbid_unknown_fields=False):
    """A named key, as it is listed."""

    created: float | None = None  # Unix time.


class NewKey(KeyInfo, kw_only=True):
    """A key that has just been created. This is the only time that `key` is known."""

    key: str
    notes: list[str] = []  # What its creator should know.


@dataclass(frozen=True, kw_only=True, slots=True)
class StoredKey:
    """All that the server keeps of a key. The key itself is never stored."""

    sha256: str = field(repr=False)
    principal: Principal
    created: float | None = None  # Unix time.

    @property
    def name(self) -> str:
        assert self.principal.name
        return self.principal.name

    def info(self) -> KeyInfo:
        principal = self.principal
        return KeyInfo(
            name=self.name,
            models=None if principal.models is None else sorted(principal.models),
            rpm=principal.rpm,
            tpm=principal.tpm,
            admin=principal.is_admin,
            created=self.created,
        )

    def as_new(self, key: str, notes: list[str]) -> NewKey:
        return NewKey(**msgspec.structs.asdict(self.info()), key=key, notes=notes)


@dataclass(frozen=True, kw_only=True)
class KeySet:
    """A server's named keys. Under the Helm chart, its API key and admin key are here too."""

    by_digest: Mapping[str, StoredKey] = field(default_factory=dict, repr=False)
    # Whether requests need a key. It stays true when the last key is revoked.
    required: bool = False

    @classmethod
    def of(cls, keys: Iterable[StoredKey]) -> Self:
        """Return the set for a server that has these keys, and so requires one."""
        return cls(by_digest={key.sha256: key for key in keys}, required=True)

    @property
    def names(self) -> set[str]:
        return {key.name for key in self.by_digest.values()}

    def listing(self) -> list[KeyInfo]:
        named = (key.info() for key in self.by_digest.values() if key.name not in BUILT_IN_NAMES)
        return sorted(named, key=lambda info: info.name)

    def with_key(self, key: StoredKey) -> Self:
        """Return the set with one more key, or raise an error if its name is taken."""
        if key.name in self.names:
            message = f"There is a key {key.name!r} already. Revoke it, or choose another name."
            raise FmaError("key_exists", message)
        return self.of([*self.by_digest.values(), key])

    def without(self, name: str) -> Self:
        """Return the set without the key of this name, or raise an error if it has none."""
        if name in BUILT_IN_NAMES:
            message = f"{name} is not a named key. Change it where the server is given it."
            raise FmaError("key_not_found", message)
        if name not in self.names:
            message = f"There is no key {name[:MAX_NAME_CHARS]!r}. `fma keys list` has the names."
            raise FmaError("key_not_found", message)
        return self.of(key for key in self.by_digest.values() if key.name != name)


NO_KEYS = KeySet()


@dataclass(frozen=True, kw_only=True)
class KeyUpdate:
    """One version of the controller's keys, which gateways follow by long polling.

    It holds only the difference from the keys that the gateway has, because a thousand keys would
    take both sides milliseconds to pickle.
    """

    version: int
    required: bool
    added: Mapping[str, StoredKey] = field(repr=False)  # By digest.
    removed: frozenset[str] | None = field(repr=False)  # Digests. None means all but `added`.

    @classmethod
    def between(cls, known: KeySet | None, keys: KeySet, version: int) -> Self:
        """Return the update that leads to `keys`, from `known` or else from any set."""
        old, new = (known or NO_KEYS).by_digest, keys.by_digest
        return cls(
            version=version,
            required=keys.required,
            added={sha256: key for sha256, key in new.items() if old.get(sha256) is not key},
            removed=frozenset(old.keys() - new.keys()) if known else None,
        )

    def apply(self, known: KeySet) -> KeySet:
        """Return the keys after this update.

        A key stays required, so that a controller that restarts with an emptied state directory
        does not open the server.
        """
        removed = known.by_digest if self.removed is None else self.removed
        kept = {sha256: key for sha256, key in known.by_digest.items() if sha256 not in removed}
        return KeySet(by_digest={**kept, **self.added}, required=self.required or known.required)


@dataclass(kw_only=True)
class KeyUsage:
    """What one gateway has counted towards the keys' rate limits in about a second, by name."""

    requests: dict[str, int] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)
    age_s: float = 0.0  # How long ago the controller received it.


def digest(key: bytes) -> str:
    """Return what is stored in place of a key. Keys are random, so a slow hash adds nothing."""
    return hashlib.sha256(key).hexdigest()


def _check_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_CHARS and name.isprintable() and name == name.strip()):
        message = (
            f"{name[: 2 * MAX_NAME_CHARS]!r} cannot be a key's name. A name has 1 to "
            f"{MAX_NAME_CHARS} printable characters, and no space at either end."
        )
        raise FmaError("invalid_request", message)
    if name in BUILT_IN_NAMES:
        message = f"The name {name} stands for the server's own credential. Choose another."
        raise FmaError("invalid_request", message)
