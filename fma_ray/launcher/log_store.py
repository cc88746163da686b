"""This module keeps the logs of each model's engines and downloads, which `fma logs` reads.

The latest few logs of a model outlive their processes, so that a failure can still be looked into.
An engine that several models share has one log for each, which gets its output while it serves that
model.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from pathlib import Path

from fma_ray import masking
from fma_ray.config import ModelConfig
from fma_ray.processes.log import ProcessLog
from fma_ray.protocol.launcher import LogChunk
from fma_ray.protocol.revision import Revision

_ENDED_LOGS_PER_MODEL = 3
_UNSAFE_IN_FILE_NAME = re.compile(r"[^A-Za-z0-9.-]+")
_MAX_MODEL_LENGTH_IN_FILE_NAME = 60


def secrets_of(model: ModelConfig, env: Mapping[str, str]) -> set[str]:
    """Return what to mask in the output of the model's processes, which may print settings."""
    words = [model.model, model.health, *model.command, *model.args]
    return masking.secrets_in({**env, **model.env}, words)


class LogStore:
    """The logs of one launcher. `env` is what its processes inherit, and may hold secrets."""

    def __init__(self, directory: Path, env: Mapping[str, str]) -> None:
        self._directory = directory
        self._env = env
        # Both are by model. The ids of ended logs are in the order in which their processes ended.
        self._logs: defaultdict[str, dict[str, ProcessLog]] = defaultdict(dict)
        self._ended_ids: defaultdict[str, list[str]] = defaultdict(list)

    def create(self, revision: Revision, log_id: str) -> ProcessLog:
        """Return a new log for an engine or a download. Its file is fma-MODEL-ID.log."""
        model = revision.name
        # An id can come back, because a requester's engine is tried again under the same one.
        if log_id in self._ended_ids[model]:
            self._ended_ids[model].remove(log_id)
        safe_name = _UNSAFE_IN_FILE_NAME.sub("_", model)[:_MAX_MODEL_LENGTH_IN_FILE_NAME]
        path = self._directory / f"fma-{safe_name}-{log_id}.log"
        log = ProcessLog(path, secrets_of(revision.config, self._env))
        self._logs[model][log_id] = log
        return log

    def open(self, revision: Revision, engine_id: str) -> ProcessLog:
        """Return the model's log for a running engine, and create it if it has none."""
        log = self._logs[revision.name].get(engine_id)
        if log is None:
            return self.create(revision, engine_id)
        # The log may be that of an earlier revision of the model.
        log.add_secrets(*secrets_of(revision.config, self._env))
        return log

    def mark_engine_ended(self, engine_id: str) -> None:
        """Record that an engine is gone, for every model that it has served."""
        for model in list(self._logs):
            self.mark_ended(model, engine_id)

    def mark_ended(self, model: str, log_id: str) -> None:
        """Record that a log's process is gone, and delete the model's oldest such log if need be.

        An empty log is deleted at once, so that it does not displace one with content.
        """
        logs = self._logs[model]
        ended_ids = self._ended_ids[model]
        if log_id not in logs or log_id in ended_ids:
            return
        if logs[log_id].end_offset == 0:
            logs.pop(log_id).delete_files()
            return
        ended_ids.append(log_id)
        if len(ended_ids) > _ENDED_LOGS_PER_MODEL:
            logs.pop(ended_ids.pop(0)).delete_files()

    def keep_only(self, models: Set[str]) -> None:
        """Delete the logs of all other models."""
        for model in self._logs.keys() - models:
            self._ended_ids.pop(model, None)
            for log in self._logs.pop(model).values():
                log.delete_files()

    def read(self, model: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        """Return each of the model's logs from its entry in `offsets`, or else from its start."""
        return [
            LogChunk(log=log_id, text=log.text(offsets.get(log_id, 0)), next_offset=log.end_offset)
            for log_id, log in self._logs.get(model, {}).items()
        ]
