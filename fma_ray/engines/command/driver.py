"""The command engine's driver half, which runs in the launcher."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import EngineClient, EngineDriver, EngineInfo
from fma_ray.protocol.engine_http import IS_SLEEPING_PATH

# The engine begins its own lines in the log with these.
EXITED_PREFIX = "[fma] The server has ended: it "
WAITING_PREFIX = "[fma] Waiting for the server: "


class CommandDriver(EngineDriver):
    """The driver for a server that runs as a child process, and so is stopped to make room.

    Nothing is known about what a user's command does with a model's files, so its kind and its size
    are unknown. A subclass for one particular server may know both.
    """

    can_sleep = False
    failures: Mapping[str, str] = {
        r"(?i)out of memory|Cannot allocate memory": "its server ran out of memory",
        r"error while loading shared libraries": "a library that its server needs is not installed",
        r"(?m)^ModuleNotFoundError": "a Python package that its server needs is not installed",
    }

    def weight_bytes(self, directory: Path, args: Sequence[str]) -> int:
        return 0  # The server may quantise the weights, or keep some of them in host memory.

    def why_no_swap(self, directory: Path, args: Sequence[str]) -> str | None:
        return "its server cannot replace its weights"

    def why_no_adapters(self, args: Sequence[str]) -> str | None:
        return "fma-ray cannot load adapters into its server"

    def explain_failure(self, log: str) -> str | None:
        how_it_ended = _last_line(EXITED_PREFIX, log)
        if how_it_ended is None:
            return None
        cause = f"its server {how_it_ended} before it was healthy"
        if how_it_ended == "exited with code 0":
            return f"{cause}. The command has to keep running in the foreground"
        return super().explain_failure(log) or cause

    def explain_timeout(self, log: str) -> str | None:
        problem = _last_line(WAITING_PREFIX, log)
        return problem and f"its server is not healthy: {problem}"

    def has_metrics(self, args: Sequence[str]) -> bool:
        # With this flag llama-server goes to sleep by itself, and a scrape could wake it.
        return not any(word.startswith("--sleep-idle-seconds") for word in args)

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        # The engine accepts its first connection once its server is healthy, so this waits for it.
        await client.get(IS_SLEEPING_PATH)
        return EngineInfo()


def _last_line(prefix: str, log: str) -> str | None:
    """Return the rest of the last line that begins with `prefix`, without its full stop."""
    found = re.findall(rf"^{re.escape(prefix)}(.+)\.$", log, re.MULTILINE)
    return found[-1] if found else None
