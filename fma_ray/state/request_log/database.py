"""The schema of `requests.db`, and how that file is opened."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fma_ray.errors import FmaError

FILE_NAME = "requests.db"
SCHEMA_VERSION = 1

# The rows that a client can make at no cost, since they never reach an engine. 499 is no refusal.
IS_REFUSAL = "start IS NULL AND status BETWEEN 400 AND 498"

_COUNTS = """
    requests INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    uncounted INTEGER NOT NULL DEFAULT 0,
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    completion_tokens INTEGER NOT NULL DEFAULT 0,
    prompts_counted INTEGER NOT NULL DEFAULT 0,
    completions_counted INTEGER NOT NULL DEFAULT 0,
    gpu_ms INTEGER NOT NULL DEFAULT 0"""

SCHEMA = f"""
BEGIN;
CREATE TABLE requests (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    time REAL NOT NULL,
    key TEXT,
    model TEXT,
    name TEXT,
    route TEXT NOT NULL,
    stream INTEGER NOT NULL,
    status INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    error TEXT,
    start TEXT,
    engine TEXT,
    wait_ms INTEGER NOT NULL,
    waits_ms TEXT NOT NULL,  -- A JSON object.
    waited_for TEXT,
    paused_ms INTEGER,
    first_token_ms INTEGER,
    total_ms INTEGER NOT NULL,
    prompt_tokens INTEGER,
    completion_tokens INTEGER
);
CREATE INDEX requests_by_id ON requests (id);
CREATE INDEX requests_by_time ON requests (time);
CREATE INDEX requests_by_key ON requests (key, number, model, name);
CREATE INDEX requests_by_model ON requests (model, number, name);
CREATE INDEX refusals ON requests (number) WHERE {IS_REFUSAL};

-- All that a key or a model has ever used. The name is empty for the requests that had none.
CREATE TABLE totals (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    last_snapshot INTEGER NOT NULL DEFAULT 0,{_COUNTS},
    UNIQUE (kind, name)
);
-- What a total stood at when a minute began, for the minutes in which it grew.
CREATE TABLE snapshots (
    total INTEGER NOT NULL,
    time INTEGER NOT NULL,{_COUNTS},
    PRIMARY KEY (total, time)
) WITHOUT ROWID;

-- How far each job has come: a sender's batches, the JSON lines, and the thinning of snapshots.
CREATE TABLE progress (job TEXT PRIMARY KEY, done INTEGER NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


def connect(path: Path) -> sqlite3.Connection:
    """Open or create the database. Raise FmaError if a later release wrote it, and leave it be."""
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its other files the same mode.
    with ExitStack() as on_error:
        connection = sqlite3.connect(path, isolation_level=None)
        on_error.callback(connection.close)
        version = pragma(connection, "user_version")
        if version > SCHEMA_VERSION:
            raise FmaError(
                "unavailable",
                f"The request log {path} has schema version {version}, but this release reads only "
                f"version {SCHEMA_VERSION}. Upgrade fma-ray, or move the file away.",
            )
        if version == 0:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.executescript(SCHEMA)
        connection.execute("PRAGMA journal_mode = WAL")  # A restored copy may not have this mode.
        pragma(connection, "user_version")  # The first read in that mode creates its files.
        # A gateway forgets what is acknowledged, so a commit has to survive a power cut.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA temp_store = MEMORY")  # So it needs no other directory.
        # With many keys, a batch changes a page for each, and these limits hold a few such batches.
        connection.execute("PRAGMA cache_size = -16384")  # In KiB.
        connection.execute("PRAGMA wal_autocheckpoint = 8192")  # In pages of 4 KiB.
        connection.execute(f"PRAGMA journal_size_limit = {48 * 2**20}")
        on_error.pop_all()
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Commit what the block does, or none of it if it raises."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def progress(connection: sqlite3.Connection, job: str) -> int:
    """Return how far `job` has come, which is 0 at first."""
    row = connection.execute("SELECT done FROM progress WHERE job = ?", [job]).fetchone()
    return int(row[0]) if row else 0


def set_progress(connection: sqlite3.Connection, job: str, done: int) -> None:
    """Record that `job` has come as far as `done`."""
    connection.execute("REPLACE INTO progress VALUES (?, ?)", [job, done])
