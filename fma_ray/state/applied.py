"""The models that a server was last given, kept so that a restart resumes them.

They are one row in SQLite, so that a write either happens whole or leaves the row as it was.
"""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from fma_ray.config import Config, ModelConfig
from fma_ray.engines.flags import flag_value
from fma_ray.engines.registry import driver_for
from fma_ray.errors import FmaError
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.launcher.revision import WeightsId
from fma_ray.state.directory import private

FORMAT_VERSION = 1
DATABASE = "state.db"


class Record(BaseModel):
    source: Path | None  # The served file, unless the models were named on the command line.
    source_digest: str  # Of its bytes, when `models` last changed.
    served_digest: str  # Of the models that it gave at the last start, with its variables expanded.
    models: dict[str, ModelConfig]
    weights: dict[str, WeightsId] = {}


@dataclass(frozen=True, kw_only=True)
class Resumed:
    config: Config
    weights: dict[str, WeightsId]  # Those that stay as they were: each model's hub commit.
    notes: list[str]  # For the person who starts the server.


def resume(directory: Path, served: Config, source: Path | None) -> Resumed:
    """Choose between the file's models and the applied ones, and record the choice."""
    fresh = Record(
        source=source,
        source_digest=_file_digest(source),
        served_digest=_digest(served.models),
        models=served.models,
    )
    base = source.parent if source else Path.cwd()
    with _transaction(directory) as database:
        last = _read(database) or fresh
        models, notes = served.models, []
        if _digest(last.models) not in (last.served_digest, fresh.served_digest):
            if _is_unchanged(last, fresh):
                models = last.models
                notes = [_resumed_note(source)]
            else:
                copy = _set_aside(directory, served.model_copy(update={"models": last.models}))
                notes = [_set_aside_note(source, copy)]
        weights = {}
        for name, was in last.weights.items():
            if name in models and _source(models[name]) == _source(last.models[name]):
                now = replace(_files_now(models[name], base), commit=was.commit)
                if was.commit and not now.differs_from(was):
                    weights[name] = was
                elif now.contents and now.differs_from(was):
                    notes.append(f"The files of {name} have changed. The new ones are served.")
        _write(database, fresh.model_copy(update={"models": models, "weights": weights}))
    config = served.model_copy(update={"models": models})
    return Resumed(config=config, weights=weights, notes=notes)


def save(directory: Path, models: dict[str, ModelConfig], weights: dict[str, WeightsId]) -> None:
    with _transaction(directory) as database:
        # If the directory was emptied meanwhile, the next start sets these models aside.
        blank = Record(source=None, source_digest="", served_digest="", models={})
        record = _read(database) or blank
        if _digest(models) != _digest(record.models):
            record.source_digest = _file_digest(record.source)
        record.models, record.weights = models, weights
        _write(database, record)


def _is_unchanged(last: Record, fresh: Record) -> bool:
    """Compare the files. Models from a pipe or the command line have none, so compare those."""
    if fresh.source_digest:
        return last.source_digest == fresh.source_digest
    return last.served_digest == fresh.served_digest


def _source(model: ModelConfig) -> tuple[object, ...]:
    """Return the settings that say which files it loads."""
    named = driver_for(model.engine).input_paths(model.args)
    return model.model, flag_value(model.args, "--revision"), named


def _files_now(model: ModelConfig, base: Path) -> WeightsId:
    with suppress(OSError):
        return LocalFiles(base, os.environ).identify(model)
    return WeightsId()


@contextmanager
def _transaction(directory: Path) -> Iterator[sqlite3.Connection]:
    path = directory / DATABASE
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)  # The models' `env` may hold tokens.
        with closing(sqlite3.connect(path, isolation_level=None)) as database, database:
            database.execute("PRAGMA secure_delete = ON")
            database.execute("BEGIN IMMEDIATE")
            [version] = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                found = f"{path} has format {version}, and this release reads {FORMAT_VERSION}."
                raise FmaError("unavailable", f"{found} Upgrade fma-ray, or use --state-dir.")
            database.execute("CREATE TABLE IF NOT EXISTS applied (id PRIMARY KEY, record TEXT)")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield database
    except (OSError, sqlite3.OperationalError) as error:
        raise FmaError("unavailable", f"The state cannot be saved in {path}: {error}.") from None
    except (sqlite3.DatabaseError, ValidationError):
        message = f"{path} is damaged. Restore it, or move it away to start from the config file."
        raise FmaError("unavailable", message) from None


def _read(database: sqlite3.Connection) -> Record | None:
    row = database.execute("SELECT record FROM applied").fetchone()
    return Record.model_validate_json(row[0]) if row else None


def _write(database: sqlite3.Connection, record: Record) -> None:
    # Without defaults, so that a later release's defaults apply, as they would to a file.
    text = record.model_dump_json(exclude_defaults=True)
    database.execute("INSERT OR REPLACE INTO applied VALUES (1, ?)", [text])


def _digest(models: Mapping[str, ModelConfig]) -> str:
    written = {name: m.model_dump(mode="json", exclude_defaults=True) for name, m in models.items()}
    return hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path | None) -> str:
    with suppress(OSError):
        # A pipe, as from `fma serve <(...)`, cannot be read twice.
        return hashlib.sha256(path.read_bytes()).hexdigest() if path and path.is_file() else ""
    return ""


def _set_aside(directory: Path, config: Config) -> Path:
    text = yaml.safe_dump(_literal(config.model_dump(exclude_defaults=True)), sort_keys=False)
    digest = hashlib.sha256(text.encode()).hexdigest()[:6]
    path = directory / f"applied-{time.strftime('%Y%m%d')}-{digest}.yaml"
    with open(path, "w", opener=private) as file:
        file.write(text)
    return path


def _literal(value: Any) -> Any:
    """Keep what looks like a variable from being expanded when the file is read."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("${", "$${") if isinstance(value, str) else value


def _resumed_note(source: Path | None) -> str:
    back = f" To go back to the file's, run: fma apply {source}" if source else ""
    return f"Resuming the models of the last `fma apply`.{back}"


def _set_aside_note(source: Path | None, copy: Path) -> str:
    changed = f"{source or 'The list of models'} has changed since the last `fma apply`"
    return f"{changed}, so it is served. The applied config is kept in {copy}"
