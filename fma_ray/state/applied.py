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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from fma_ray.cli_flags import flag_value
from fma_ray.config import Config, ModelConfig, load
from fma_ray.config.changes import with_absolute_paths
from fma_ray.engines.registry import driver_for
from fma_ray.errors import FmaError
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.protocol.revision import Revision, WeightsId
from fma_ray.state.directory import private

FORMAT_VERSION = 1
DATABASE = "state.db"


class Record(BaseModel):
    source: Path | None  # The served file, unless the models were named on the command line.
    source_digest: str  # Of its bytes, when `models` last changed.
    served_digest: str  # Of the models that it gave at the last start, with its variables expanded.
    models: dict[str, ModelConfig]
    differs_from_source: bool = False  # Whether an apply has left `models` other than the file's.
    as_in_source: list[str] = []  # The models that were the file's all the same.
    weights: dict[str, WeightsId] = {}


@dataclass(frozen=True, kw_only=True)
class Resumed:
    config: Config
    weights: dict[str, WeightsId]  # Those that stay as they were.
    notes: list[str]  # For the person who starts the server.


def resume(directory: Path, served: Config, source: Path | None) -> Resumed:
    """Choose between the file's models and the applied ones, and record the choice."""
    record = Record(
        source=source,
        source_digest=_file_digest(source),
        served_digest=_digest(served.models),
        models=served.models,
    )
    files, notes = LocalFiles(source.parent if source else Path.cwd(), os.environ), []
    with _transaction(directory) as database:
        last = _read(database) or record
        if last.differs_from_source and _is_unchanged(last, record):
            # Those are read anew, so that they get their variables' present values.
            anew = {name: m for name, m in served.models.items() if name in last.as_in_source}
            _set_models(record, last.models | anew, served.models)
            notes += [_resumed_note(source)] if record.differs_from_source else []
        elif last.differs_from_source and _digest(last.models) != record.served_digest:
            copy = _set_aside(directory, served.model_copy(update={"models": last.models}))
            notes.append(_set_aside_note(source, copy))
        for name, was in last.weights.items():
            if (model := record.models.get(name)) and _source(model) == _source(last.models[name]):
                kept, note = _resume_weights(Revision(name=name, config=model), was, files)
                record.weights |= {name: kept} if kept else {}
                notes += filter(None, [note])
        _write(database, record)
    config = served.model_copy(update={"models": record.models})
    return Resumed(config=config, weights=record.weights, notes=notes)


def save(directory: Path, models: dict[str, ModelConfig], weights: dict[str, WeightsId]) -> None:
    with _transaction(directory) as database:
        # If the directory was emptied meanwhile, the next start sets these models aside.
        blank = Record(source=None, source_digest="", served_digest="", models={})
        record = _read(database) or blank
        if _digest(models) != _digest(record.models):
            record.source_digest = _file_digest(record.source)
            _set_models(record, models, _models_in(record.source))
        record.weights = weights
        _write(database, record)


def _set_models(
    record: Record, models: dict[str, ModelConfig], in_source: Mapping[str, ModelConfig]
) -> None:
    record.models = models
    record.differs_from_source = models != in_source
    record.as_in_source = [name for name, model in models.items() if model == in_source.get(name)]


def _models_in(source: Path | None) -> dict[str, ModelConfig]:
    """Return none if the file cannot be read now. Then all that was applied is kept as it is."""
    with suppress(FmaError):
        if source and source.is_file():
            return with_absolute_paths(load(source), source.parent).models
    return {}


def _is_unchanged(last: Record, fresh: Record) -> bool:
    """Compare the files. Models from a pipe or the command line have none, so compare those."""
    if fresh.source_digest:
        return last.source_digest == fresh.source_digest
    return last.served_digest == fresh.served_digest


def _source(model: ModelConfig) -> tuple[object, ...]:
    """Return the settings that say which files it loads."""
    named = driver_for(model.engine).input_paths(model.args)
    return model.model, flag_value(model.args, "--revision"), named


def _resume_weights(
    revision: Revision, was: WeightsId, files: LocalFiles
) -> tuple[WeightsId | None, str]:
    """Return the weights to keep, if they can still be loaded, and what to tell the operator."""
    name, now = revision.name, WeightsId()
    with suppress(OSError):
        now = files.identify(revision.config)
    try:
        kept = files.find(revision, was)
    except FmaError:
        changed = f"The files of {name} have changed. The new ones are served."
        return None, changed if now.contents else ""
    if now.copies == kept.copies:
        return was.with_copies_of(kept), ""
    moved = f"The link to {name} has moved. It keeps its earlier weights until an `fma apply`."
    return was.with_copies_of(kept), moved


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
