"""The logs of each model's engines and downloads. The latest outlive their processes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from pathlib import Path

from fma_ray import masking
from fma_ray.config import ModelConfig
from fma_ray.processes.log import Log
from fma_ray.protocol.launcher import LogChunk

_ENDED_KEPT_PER_MODEL = 3


def secrets_of(model: ModelConfig, env: Mapping[str, str]) -> set[str]:
    """Return what to hide in the output of the model's processes, which may print settings."""
    return masking.secrets_in({**env, **model.env}, [model.model, *model.args])


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_model: defaultdict[str, dict[str, Log]] = defaultdict(dict)
        self._ended: defaultdict[str, list[str]] = defaultdict(list)  # In the order of their ends.

    def new(self, model: str, log_id: str, hidden: Iterable[str]) -> Log:
        label = re.sub(r"[^A-Za-z0-9.-]+", "_", model)[:60]
        if log_id in self._ended[model]:  # A requester's engine is tried again under its id.
            self._ended[model].remove(log_id)
        log = Log(self._folder / f"fma-{label}-{log_id}.log", hidden)
        self._by_model[model][log_id] = log
        return log

    def end(self, model: str, log_id: str) -> None:
        """Its process is gone, so it may now make way for later ones."""
        logs, ended = self._by_model[model], self._ended[model]
        if log_id not in logs or log_id in ended:
            return None
        if not logs[log_id].read()[1]:
            return logs.pop(log_id).delete()
        ended.append(log_id)
        if len(ended) > _ENDED_KEPT_PER_MODEL:
            logs.pop(ended.pop(0)).delete()
        return None

    def keep_only(self, models: Set[str]) -> None:
        for model in self._by_model.keys() - models:
            self._ended.pop(model, None)
            for log in self._by_model.pop(model).values():
                log.delete()

    def read(self, model: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        return [
            LogChunk(log_id, *log.read(offsets.get(log_id, 0)))
            for log_id, log in self._by_model.get(model, {}).items()
        ]
