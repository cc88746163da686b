"""This module downloads a model's weights to the node.

Each download runs in a process of its own, because a process can be ended when it stalls. A
local model has nothing to download, and that process would delay its first request noticeably.
"""

import asyncio
import os
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from fma_ray.config import ModelConfig
from fma_ray.engines.entry_points import reported_error
from fma_ray.errors import FmaError, log_hint
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.model_files import locations
from fma_ray.processes.log import ProcessLog
from fma_ray.processes.zygote import Job, ZygoteError
from fma_ray.protocol.revision import Revision, RevisionKey
from fma_ray.units import format_seconds


@dataclass(frozen=True, kw_only=True)
class DownloadedWeights:
    """Where a download has left the weights."""

    location: str  # A directory; or the model's name, if the engine downloads its own weights.
    commit: str  # It is empty unless the weights are from the hub.


class Downloader:
    """Runs a launcher's downloads, and keeps their progress for the status."""

    def __init__(self, zygotes: ZygotePool) -> None:
        self._zygotes = zygotes
        self._progress: dict[RevisionKey, tuple[int, int]] = {}
        self._working_runtimes: set[RuntimeSpec] = set()  # A download has succeeded in each.

    def progress_by_model(self) -> dict[str, tuple[int, int]]:
        """Return the bytes done and the bytes in all, for each download that is under way."""
        return {model: progress for (model, _), progress in self._progress.items()}

    async def download(
        self, revision: Revision, *, source: str, commit: str, runtime: RuntimeSpec, log: ProcessLog
    ) -> DownloadedWeights:
        """Have the model's engine get `source`, at `commit` unless that is empty.

        A download may take any time, but it fails if it makes no progress for `start_timeout`.
        """
        if await asyncio.to_thread(self._is_needless, revision.config, Path(source), runtime):
            return DownloadedWeights(location=source, commit="")
        arguments = {
            "engine": runtime.import_path,
            "model": source,
            "args": revision.config.args,
            "commit": commit,
        }
        job = Job("fma_ray.engines.entry_points:fetch", arguments)
        try:
            downloaded = await self._run(job, revision, runtime, log)
        except TimeoutError:
            stalled_for = format_seconds(revision.config.start_timeout)
            cause = f"Its download made no progress for {stalled_for} (start_timeout)."
            raise _failure(revision, cause) from None
        except ZygoteError as error:
            raise _failure(revision, "Its engine's Python does not run.", str(error)) from None
        if downloaded is None:
            cause = reported_error(log.text()) or "Its download failed."
            raise _failure(revision, cause, log.error_tail())
        self._working_runtimes.add(runtime)
        return downloaded

    def _is_needless(self, model: ModelConfig, source: Path, runtime: RuntimeSpec) -> bool:
        """Return whether a download would get no file, and find no problem."""
        if model.command:
            return not model.has_weights or (source.is_absolute() and locations.exists(source))
        # For a whole local model, a built-in engine would only check that it is installed.
        is_checked = model.has_built_in_engine and runtime in self._working_runtimes
        return is_checked and _is_local_model(source)

    async def _run(
        self, job: Job, revision: Revision, runtime: RuntimeSpec, log: ProcessLog
    ) -> DownloadedWeights | None:
        """Follow the job's reports. Return None if it ends without reporting a location."""
        timeout_s = revision.config.start_timeout
        # Two downloads share a key if a restarted controller asks for one that still runs.
        last_progress = self._progress[revision.key] = (0, 0)
        # A fresh process would import the module of a user's own engine again, which may be slow.
        prefer_fork = not revision.config.has_built_in_engine
        reports = self._zygotes.run_reporting_job(runtime, job, log, prefer_fork=prefer_fork)
        try:
            async with asyncio.timeout(timeout_s) as deadline, aclosing(reports):
                async for report in reports:
                    if "location" in report:
                        return DownloadedWeights(
                            location=report["location"], commit=report["commit"]
                        )
                    progress = tuple(report["progress"])
                    if progress != last_progress:
                        last_progress = self._progress[revision.key] = progress
                        deadline.reschedule(asyncio.get_running_loop().time() + timeout_s)
        finally:
            self._progress.pop(revision.key, None)
        return None


def _is_local_model(source: Path) -> bool:
    return source.is_absolute() and os.access(source / "config.json", os.R_OK)


def _failure(revision: Revision, cause: str, detail: str = "") -> FmaError:
    message = f"Model '{revision.name}' cannot start. {cause}"
    if detail:
        message += f" {log_hint(revision.name)}"
    return FmaError("engine_start_failed", message, detail=detail)
