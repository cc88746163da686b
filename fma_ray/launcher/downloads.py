"""Getting weights onto the node, in a process of their own, so that a stall can be ended."""

import asyncio
from contextlib import aclosing
from typing import NamedTuple

from fma_ray.engines.jobs import own_error
from fma_ray.errors import FmaError, log_hint
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes.log import Log
from fma_ray.processes.zygote import Call, ZygoteError
from fma_ray.protocol.revision import Revision, RevisionKey
from fma_ray.units import format_seconds


class Download(NamedTuple):
    location: str
    commit: str  # Empty unless it came from the hub.


class Downloads:
    def __init__(self, zygotes: ZygotePool) -> None:
        self._zygotes = zygotes
        self.progress: dict[RevisionKey, tuple[int, int]] = {}

    async def fetch(
        self, revision: Revision, source: str, commit: str, recipe: RuntimeSpec, log: Log
    ) -> Download:
        """Get `source`, at `commit` if one is given. It may not stall for start_timeout."""
        key, timeout_s = revision.key, revision.config.start_timeout
        arguments = {"model": source, "args": revision.config.args, "commit": commit}
        job = Call("fma_ray.engines.jobs:fetch", {"engine": recipe.import_path, **arguments})
        self.progress[key] = (0, 0)
        try:
            async with (
                asyncio.timeout(timeout_s) as deadline,
                aclosing(self._zygotes.reports(recipe, job, log)) as reports,
            ):
                async for report in reports:
                    if "location" in report:
                        return Download(report["location"], report["commit"])
                    if (progress := tuple(report["progress"])) != self.progress[key]:
                        self.progress[key] = progress
                        deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
            cause, detail = own_error(log.read()[0]) or "Its download failed.", log.postmortem()
        except TimeoutError:
            cause, detail = f"Its download made no progress for {format_seconds(timeout_s)}.", ""
        except ZygoteError as error:
            cause, detail = "Its engine's Python does not run.", str(error)
        finally:
            del self.progress[key]
        hint = f" {log_hint(revision.name)}" if detail else ""
        message = f"{revision.name} cannot start. {cause}{hint}"
        raise FmaError("engine_start_failed", message, detail=detail)
