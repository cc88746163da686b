"""Named keys, and who a request comes from."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Principal:
    """Whoever sent a request, and what they may do. None stands for no limit."""

    name: str | None = None  # The key's name, or None if the server needed no key and got none.
    is_admin: bool = False
    models: frozenset[str] | None = None  # The names that it may ask for.
    rpm: int | None = None  # Requests a minute.
    tpm: int | None = None  # Tokens a minute, of prompts and answers together.


ANONYMOUS = Principal()


@dataclass(frozen=True, kw_only=True)
class StoredKey:
    """All that the server keeps of a key. The key itself is never stored."""

    sha256: str
    principal: Principal
    created: float | None = None  # Unix time.
