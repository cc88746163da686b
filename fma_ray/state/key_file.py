"""A key file has the digests and the limits of named keys, for a server that is given its keys.

Under the Helm chart, it is in a Secret. `fma keys --file` edits it, and people may do so too.
"""

import os
from pathlib import Path
from typing import Annotated

import msgspec
import yaml

from fma_ray.config.yaml_document import Document, DocumentError, decode
from fma_ray.errors import FmaError
from fma_ray.keys import KeySet, KeySettings, StoredKey

_MAX_BYTES = 4 * 2**20
_HEADING = "# The digests and limits of fma-ray's keys. Edit it with `fma keys ... --file`.\n"


class _Entry(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
    models: list[str] | None = None
    rpm: int | None = None
    tpm: int | None = None
    admin: bool = False
    created: Annotated[float, msgspec.Meta(ge=0, le=10**10)] | None = None


def read(path: Path) -> KeySet:
    """Return the file's keys, or raise an error that says what is wrong."""
    try:
        with path.open("rb") as file:
            keys, problems = parse(file.read(_MAX_BYTES + 1))
    except OSError as error:
        problems = [f"{error.strerror}."]
    except FmaError as error:
        problems = [error.message]
    if problems:
        raise FmaError("invalid_config", f"The key file {path} cannot be used. {problems[0]}")
    return KeySet.of(keys)


def parse(content: bytes) -> tuple[list[StoredKey], list[str]]:
    """Return the valid keys, and a sentence for each entry that is left out. None has a digest.

    Raise an error if the content is no mapping at all.
    """
    by_digest: dict[str, StoredKey] = {}
    problems = []
    for name, settings in _entries(content).items():
        try:
            key = _stored_key(name, settings)
        except (msgspec.ValidationError, FmaError) as error:
            problems.append(f"Key {name!r}: {str(error).rstrip('.')}.")
            continue
        if (first := by_digest.setdefault(key.sha256, key)) is not key:
            problems.append(f"Key {name!r} has the same digest as {first.name!r}.")
    return list(by_digest.values()), problems


def write(path: Path, keys: KeySet) -> None:
    """Replace the file in one step, so that no reader sees half of it."""
    entries = {key.name: msgspec.to_builtins(_entry(key)) for key in keys.by_digest.values()}
    text = _HEADING + yaml.safe_dump(entries, allow_unicode=True, sort_keys=False)
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.touch(mode=target.stat().st_mode & 0o777 if target.exists() else 0o600)
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        message = f"The key file {path} cannot be written. {error.strerror}."
        raise FmaError("unavailable", message) from None


def _entries(content: bytes) -> dict[str, object]:
    if len(content) > _MAX_BYTES:
        raise FmaError("invalid_config", f"It is over {_MAX_BYTES >> 20} MiB.")
    try:
        document = Document.parse(decode(content)).data
    except DocumentError as error:
        raise FmaError("invalid_config", f"Line {error.line}: {error}.") from None
    if not isinstance(document, dict | None):
        raise FmaError("invalid_config", "It should map each key's name to its settings.")
    return document or {}


def _stored_key(name: str, fields: object) -> StoredKey:
    entry = msgspec.convert(fields, _Entry, strict=False)
    # Deleting the last item of `models` leaves it null, which must not come to mean every model.
    if isinstance(fields, dict) and (empty := [key for key in fields if fields[key] is None]):
        raise FmaError("invalid_config", f"`{empty[0]}` is empty. Fill it in, or leave it out.")
    settings = KeySettings(
        name=name, models=entry.models, rpm=entry.rpm, tpm=entry.tpm, admin=entry.admin
    )
    return settings.to_stored(entry.sha256.lower(), entry.created)


def _entry(key: StoredKey) -> _Entry:
    info = key.info()
    return _Entry(
        sha256=key.sha256,
        models=info.models,
        rpm=info.rpm,
        tpm=info.tpm,
        admin=info.admin,
        created=info.created and round(info.created),
    )
