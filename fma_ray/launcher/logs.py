"""The logs of each model's latest engines and downloads. They outlive the processes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from pathlib import Path

from fma_ray.launcher.messages import LogChunk
from fma_ray.processes.log import Log

_KEPT_PER_MODEL = 3


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_model: defaultdict[str, dict[str, Log]] = defaultdict(dict)

    def new(self, model: str, log_id: str) -> Log:
        logs = self._by_model[model]
        if len(logs) >= _KEPT_PER_MODEL:
            logs.pop(next(iter(logs))).delete()
        label = re.sub(r"[^A-Za-z0-9.-]+", "_", model)[:60]
        logs[log_id] = Log(self._folder / f"fma-{label}-{log_id}.log")
        return logs[log_id]

    def keep_only(self, models: Set[str]) -> None:
        for model in self._by_model.keys() - models:
            for log in self._by_model.pop(model).values():
                log.delete()

    def read(self, model: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        return [
            LogChunk(log_id, *log.read(offsets.get(log_id, 0)))
            for log_id, log in self._by_model.get(model, {}).items()
        ]
