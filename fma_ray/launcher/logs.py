"""The logs of each model's latest engines and downloads. They outlive the processes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

from fma_ray.engines.flags import flag_name, flag_value
from fma_ray.launcher.messages import LogChunk
from fma_ray.processes.log import Log

_KEPT_PER_MODEL = 3
_SECRET_NAME = re.compile(r"(token|key|secret|password)$", re.I)
_LEAST_SECRET_LENGTH = 8


def secrets_in(env: Mapping[str, str], args: Sequence[str]) -> list[str]:
    """An engine may print its settings, and the end of its log is in errors that clients get."""
    flags = {name: flag_value(args, name) or "" for name in map(flag_name, args) if name}
    found = (value for name, value in {**env, **flags}.items() if _SECRET_NAME.search(name))
    return [value for value in found if len(value) >= _LEAST_SECRET_LENGTH]


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_model: defaultdict[str, dict[str, Log]] = defaultdict(dict)

    def new(self, model: str, log_id: str, hidden: Iterable[str]) -> Log:
        logs = self._by_model[model]
        if len(logs) >= _KEPT_PER_MODEL:
            logs.pop(next(iter(logs))).delete()
        label = re.sub(r"[^A-Za-z0-9.-]+", "_", model)[:60]
        logs[log_id] = Log(self._folder / f"fma-{label}-{log_id}.log", hidden)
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
