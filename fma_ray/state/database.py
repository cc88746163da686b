"""The SQLite file in which the applied models and the keys' digests are stored.

The models are a single row of JSON. SQLite is used because a write to it either happens whole or
leaves the file as it was, even if the process is killed.

The first key raises the file's format from 1 to 2, and it stays there. A release that knows no keys
then refuses the file, where it would otherwise serve without asking for one.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from pydantic import BaseModel, ValidationError

from fma_ray.config import ModelConfig
from fma_ray.errors import FmaError
from fma_ray.keys import NO_KEYS, KeySet, StoredKey
from fma_ray.protocol.adapters import PinsByModel
from fma_ray.protocol.revision import WeightsId

FILE_NAME = "state.db"
FORMAT_VERSION = 2
_FORMAT_WITHOUT_KEYS = 1


class AppliedState(BaseModel):
    """The stored row. Its field names are a stored format, in which `source` is the config file."""

    # The file that was given to `fma serve`, or None if models were named in its place.
    source: Path | None
    # A digest of what that file says, taken when `models` last changed.
    source_digest: str
    # A digest of the models that `fma serve` was last given, with their variables expanded.
    served_digest: str
    # The models that the server is to run.
    models: dict[str, ModelConfig]
    # Whether an apply has made `models` different from the file's.
    differs_from_source: bool = False
    # The names of the models that are nevertheless the same as in the file.
    as_in_source: list[str] = []
    # The exact weights of each model, as far as they are known.
    weights: dict[str, WeightsId] = {}
    # Likewise for each model's adapters.
    adapters: PinsByModel = {}


class StateTransaction:
    """Reads and writes the database within one transaction. `transaction` makes one."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def read(self) -> AppliedState | None:
        """Return the stored state, or None if nothing has been written yet."""
        row = self._connection.execute("SELECT record FROM applied").fetchone()
        return AppliedState.model_validate_json(row[0]) if row else None

    def write(self, state: AppliedState) -> None:
        """Replace the stored state."""
        # Defaults are left out, so that a later release's defaults apply, as they would to a file.
        text = state.model_dump_json(exclude_defaults=True)
        self._connection.execute("INSERT OR REPLACE INTO applied VALUES (1, ?)", [text])

    def read_keys(self) -> KeySet:
        if _format_of(self._connection) == _FORMAT_WITHOUT_KEYS:
            return NO_KEYS
        rows = self._connection.execute("SELECT record FROM keys")
        return KeySet.of(msgspec.json.decode(record, type=StoredKey) for [record] in rows)

    def add_key(self, key: StoredKey) -> None:
        """Store a key, in place of any of the same name."""
        self._prepare_for_keys()
        record = msgspec.json.encode(key).decode()
        self._connection.execute("INSERT OR REPLACE INTO keys VALUES (?, ?)", [key.name, record])

    def remove_key(self, name: str) -> None:
        self._prepare_for_keys()
        self._connection.execute("DELETE FROM keys WHERE name = ?", [name])

    def _prepare_for_keys(self) -> None:
        if _format_of(self._connection) == _FORMAT_WITHOUT_KEYS:
            self._connection.execute("CREATE TABLE keys (name TEXT PRIMARY KEY, record TEXT)")
            self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@contextmanager
def transaction(state_directory: Path) -> Iterator[StateTransaction]:
    """Open or create the database, and commit when the block ends without an exception.

    Raise FmaError if it cannot be written, is damaged, or has a later release's format.
    """
    path = state_directory / FILE_NAME
    try:
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)  # The models' `env` may hold tokens.
        with closing(sqlite3.connect(path, isolation_level=None)) as connection, connection:
            connection.execute("PRAGMA secure_delete = ON")  # Old tokens are overwritten too.
            connection.execute("BEGIN IMMEDIATE")
            _prepare(connection, path)
            yield StateTransaction(connection)
    except (OSError, sqlite3.OperationalError) as error:
        raise FmaError("unavailable", f"The state cannot be saved in {path}: {error}.") from None
    except (sqlite3.DatabaseError, ValidationError, msgspec.DecodeError):
        message = (
            f"{path} is damaged. Restore it, or move it away to start from the config file and "
            "with no named keys."
        )
        raise FmaError("unavailable", message) from None


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    """Check the format's version, and create the table if the database is new."""
    version = _format_of(connection)
    if version > FORMAT_VERSION:
        raise FmaError(
            "unavailable",
            f"{path} has format {version}, but this release reads none above {FORMAT_VERSION}. "
            "Upgrade fma-ray, or pass another --state-dir.",
        )
    if version < _FORMAT_WITHOUT_KEYS:
        connection.execute("CREATE TABLE IF NOT EXISTS applied (id PRIMARY KEY, record TEXT)")
        connection.execute(f"PRAGMA user_version = {_FORMAT_WITHOUT_KEYS}")


def _format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
