"""Reads the keys from the Helm chart's Secret, which the kubelet keeps current in a directory.

The Secret has up to three entries: `api-key`, `admin-key`, and the named keys in `keys.yaml`. A
mistake in one of them never affects another, and never lets a request in without a key.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fma_ray.config.diff import abridged
from fma_ray.errors import FmaError
from fma_ray.keys import ADMIN_KEY, API_KEY, KeySet, StoredKey, digest
from fma_ray.state import key_file
from fma_ray.state.directory import STATE_DIR_VARIABLE

logger = logging.getLogger(__name__)

# The chart sets these on the head. The second is its value `keys.insecure`.
KEYS_DIR_VARIABLE = "FMA_KEYS_DIR"
INSECURE_VARIABLE = "FMA_KEYS_INSECURE"
NAMED_KEYS_ENTRY = "keys.yaml"
POLL_S = 0.5
_API_KEY_ENTRY = "api-key"
_ADMIN_KEY_ENTRY = "admin-key"
# During a `helm rollback`, the chart's hooks keep each key in a second entry, which then counts.
KEPT_ENTRIES = {entry: f"{entry}.kept" for entry in (_API_KEY_ENTRY, _ADMIN_KEY_ENTRY)}
_LAST_VALID_FILE = "last-keys.yaml"


@dataclass(frozen=True, kw_only=True)
class _Reading:
    keys: KeySet
    named: list[StoredKey]
    problems: list[str]


class KeySecret:
    """The KeyStore under the chart. `notes` says what is wrong with the Secret.

    The named keys' digests are copied to `state_directory`. That way, a controller which starts
    while `keys.yaml` is not even YAML still has the last valid ones.
    """

    def __init__(self, directory: Path, state_directory: Path, *, insecure: bool) -> None:
        self._directory = directory
        self._last_valid_file = state_directory / _LAST_VALID_FILE
        self._insecure = insecure
        self._named: list[StoredKey] | None = None
        self.notes: Sequence[str] = ()

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> Self | None:
        """Return the Secret that the head's variables name, or None if they name none."""
        if KEYS_DIR_VARIABLE not in env:
            return None
        insecure = env.get(INSECURE_VARIABLE) == "true"
        return cls(Path(env[KEYS_DIR_VARIABLE]), Path(env[STATE_DIR_VARIABLE]), insecure=insecure)

    async def watch(self) -> AsyncIterator[KeySet]:
        """Yield the keys, and again whenever the Secret changes."""
        seen = None
        while True:
            entries = await asyncio.to_thread(self._read_entries)
            if entries != seen:
                seen = entries
                yield await asyncio.to_thread(self._take, entries)
            await asyncio.sleep(POLL_S)

    async def add(self, key: StoredKey) -> None:
        raise _owned_by_secret("create")

    async def remove(self, name: str) -> None:
        raise _owned_by_secret("revoke")

    def _read_entries(self) -> dict[str, bytes]:
        """Return the entries of one version of the Secret, though the kubelet may swap it."""
        try:
            earlier, entries = None, _entries_in(self._directory)
            while entries != earlier:
                earlier, entries = entries, _entries_in(self._directory)
        except OSError as error:
            message = f"The keys' Secret cannot be read at {error.filename}: {error.strerror}."
            self.notes = [message]
            raise FmaError("unavailable", message) from None
        return entries

    def _take(self, entries: Mapping[str, bytes]) -> KeySet:
        if self._named is None:
            self._named = []
            with suppress(FmaError):
                self._named = list(key_file.read(self._last_valid_file).by_digest.values())
        reading = _interpret(entries, self._named, insecure=self._insecure)
        self.notes = abridged(
            [f"In the keys' Secret, {each}" for each in reading.problems], "mistake"
        )
        for note in self.notes:  # Without a valid admin key, nobody can read the status.
            logger.warning("%s", note)
        if reading.named != self._named:
            self._named = reading.named
            self._keep_copy(reading.named)
        logger.info("The keys' Secret was read. Named keys: %d.", len(reading.named))
        return reading.keys

    def _keep_copy(self, named: list[StoredKey]) -> None:
        with suppress(OSError, FmaError):  # A full disk must not hold up a revocation.
            self._last_valid_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # If the write fails, no copy is better than one that has a revoked key.
            self._last_valid_file.unlink(missing_ok=True)
            key_file.write(self._last_valid_file, KeySet.of(named))


def _entries_in(directory: Path) -> dict[str, bytes]:
    """Return the entries that hold keys. Any other YAML entry is listed, but is not read."""
    entries = {}
    for path in directory.iterdir():
        if path.name in (*KEPT_ENTRIES, *KEPT_ENTRIES.values(), NAMED_KEYS_ENTRY):
            with suppress(FileNotFoundError):  # A removed entry's link stays for a moment.
                entries[path.name] = path.read_bytes()
        elif path.suffix.lower() in (".yaml", ".yml"):
            entries[path.name] = b""
    return entries


def _interpret(
    entries: Mapping[str, bytes], last_named: list[StoredKey], *, insecure: bool
) -> _Reading:
    """Work out the keys. `last_named` stand in for a `keys.yaml` that cannot be parsed at all."""
    named, problems = _named_keys(entries, last_named)
    if kept := {entry: entries[aside] for entry, aside in KEPT_ENTRIES.items() if aside in entries}:
        entries = {**entries, **kept}
        problems.append(
            "the keys are set aside for a `helm rollback`, so a change to them has no effect. "
            "If the rollback has failed, run it again, or run `helm upgrade`."
        )
    built_in = {}
    for entry, principal in ((_API_KEY_ENTRY, API_KEY), (_ADMIN_KEY_ENTRY, ADMIN_KEY)):
        if entry not in entries:
            continue
        key = entries[entry].strip()
        if key and key.decode(errors="surrogateescape").isprintable():
            built_in[entry] = [StoredKey(sha256=digest(key), principal=principal)]
        else:
            problems.insert(0, f"{entry} is empty or is not one line of text, so it is not used.")
    # Of two keys that are the same, the later one counts.
    keys = [*built_in.get(_API_KEY_ENTRY, ()), *named, *built_in.get(_ADMIN_KEY_ENTRY, ())]
    required = NAMED_KEYS_ENTRY in entries or not insecure
    if required and not (named or _API_KEY_ENTRY in built_in):
        problems.append(
            f"there is no {_API_KEY_ENTRY} and no named key, so only administrators are served."
        )
    key_set = KeySet(by_digest={key.sha256: key for key in keys}, required=required)
    return _Reading(keys=key_set, named=named, problems=problems)


def _named_keys(
    entries: Mapping[str, bytes], last_named: list[StoredKey]
) -> tuple[list[StoredKey], list[str]]:
    if NAMED_KEYS_ENTRY not in entries:
        misnamed = sorted(entries.keys() - {*KEPT_ENTRIES, *KEPT_ENTRIES.values()})
        advice = f"Named keys belong in the entry {NAMED_KEYS_ENTRY}."
        return [], [f"{entry} is not read. {advice}" for entry in misnamed]
    try:
        named, problems = key_file.parse(entries[NAMED_KEYS_ENTRY])
    except FmaError as error:
        outcome = "the last valid named keys stay" if last_named else "there are no named keys"
        return last_named, [f"{NAMED_KEYS_ENTRY} cannot be used, so {outcome}. {error.message}"]
    prefix = f"{NAMED_KEYS_ENTRY} has a key that is refused until it is corrected."
    return named, [f"{prefix} {problem}" for problem in problems]


def _owned_by_secret(verb: str) -> FmaError:
    message = (
        f"This server's keys come from a Secret. Run `fma keys {verb} NAME --file "
        f"{NAMED_KEYS_ENTRY}`, and put that file in the Secret."
    )
    return FmaError("forbidden", message)
