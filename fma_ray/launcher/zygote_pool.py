"""This module keeps a launcher's zygotes, one for each runtime spec, and runs jobs in processes.

A fork of a zygote skips the engine's imports, which makes a warm start. Where there is no zygote,
the job runs in a fresh process instead. That is a cold start, and the status says why it happens.
"""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncGenerator, Mapping
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from fma_ray import masking
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.processes.log import ProcessLog
from fma_ray.processes.process_tree import ProcessTree
from fma_ray.processes.zygote import Job, Zygote, ZygoteError
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

# The number of zygotes is limited because a zygote for vLLM holds about a gigabyte of host memory.
MAX_ZYGOTES = 4
_LOAD_TIMEOUT_S = 300


class ZygotePool:
    """The zygotes of one launcher. Each writes its log to `log_prefix`-zygote-N.log."""

    def __init__(self, log_prefix: Path) -> None:
        self._log_prefix = log_prefix
        self._log_numbers = count()
        self._zygotes: dict[RuntimeSpec, Zygote] = {}  # Some of them may still be loading.
        self._why_no_zygote: dict[RuntimeSpec, str] = {}
        self._single_use: set[Zygote] = set()  # Each is the ancestor of one fresh process.
        self._tasks = Tasks()

    @property
    def notes(self) -> list[str]:
        """For the status: why engines start cold, except where the config asks for that."""
        unintended = (runtime for runtime in self._why_no_zygote if runtime.may_fork)
        return list(dict.fromkeys(map(self._cold_start_note, unintended)))

    def keep_only(self, runtimes: list[RuntimeSpec]) -> None:
        """Begin to load a zygote for each of `runtimes`, and end all the others.

        Running engines do not need their zygote. Ending one makes room, so in that case every
        runtime that has no zygote is tried again.
        """
        unneeded = [runtime for runtime in self._zygotes if runtime not in runtimes]
        for runtime in unneeded:
            self._discard(runtime)
        if unneeded:
            self._why_no_zygote.clear()
        for runtime in self._why_no_zygote.keys() - set(runtimes):
            del self._why_no_zygote[runtime]
        for runtime in runtimes:
            self._ensure_loading(runtime)

    async def get(self, runtime: RuntimeSpec, log: ProcessLog) -> Zygote | None:
        """Return the runtime's zygote once it has loaded. If there is none, note why in `log`."""
        self._ensure_loading(runtime)
        zygote = self._zygotes.get(runtime)
        if zygote and not zygote.is_loaded:
            log.note(f"Loading the {runtime.engine} engine's libraries (first start only).")
            await self._wait_until_loaded(runtime, zygote)
        if runtime in self._why_no_zygote:
            log.note(self._cold_start_note(runtime))
        return self._zygotes.get(runtime)

    async def run_fresh(
        self,
        runtime: RuntimeSpec,
        job: Job,
        job_socket: socket.socket,
        log: ProcessLog,
        env: Mapping[str, str] | None = None,
    ) -> ProcessTree:
        """Run `job` in a process that has imported nothing. The arguments are `Zygote.fork`'s."""
        zygote = Zygote(runtime.interpreter, log)
        self._single_use.add(zygote)
        try:
            process = await zygote.fork(job, job_socket, log, env)
        except BaseException:
            await self._close_single_use(zygote)
            raise
        # The zygote stays until the job has ended, so that the supervisor has a parent to reap it.
        process.ended.add_done_callback(lambda _: self._tasks.spawn(self._close_single_use(zygote)))
        return process

    async def run_reporting_job(
        self, runtime: RuntimeSpec, job: Job, log: ProcessLog, *, prefer_fork: bool = False
    ) -> AsyncGenerator[dict[str, Any]]:
        """Run `job`, and yield the lines of JSON that it sends. Closing the generator ends the job.

        The job gets a fresh process, unless `prefer_fork` is set and the zygote has loaded.
        """
        zygote = self._zygotes.get(runtime) if prefer_fork else None
        launchers_end, jobs_end = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=launchers_end)
        with closing(writer):
            with jobs_end:
                if zygote and zygote.is_loaded and zygote.is_running:
                    process = await zygote.fork(job, jobs_end, log)
                else:
                    process = await self.run_fresh(runtime, job, jobs_end, log)
            try:
                async for line in reader:
                    yield json.loads(line)
                how_it_ended = await asyncio.shield(process.ended)
                if not log.tail():
                    log.note(f"The process {how_it_ended}, and printed nothing.")
            finally:
                process.terminate()

    async def close(self) -> None:
        """End every zygote. The jobs that they have forked go on."""
        zygotes = [*self._zygotes.values(), *self._single_use]
        self._zygotes.clear()
        await asyncio.gather(*(zygote.close() for zygote in zygotes))
        await self._tasks.cancel()

    def _ensure_loading(self, runtime: RuntimeSpec) -> None:
        """Begin to load the runtime's zygote, unless it has one or is known not to get one."""
        zygote = self._zygotes.get(runtime)
        if zygote and zygote.is_loaded and not zygote.is_running:  # It has been killed.
            self._discard(runtime)
        if runtime in self._zygotes or runtime in self._why_no_zygote:
            return
        if not runtime.may_fork:
            self._why_no_zygote[runtime] = (
                f"The config sets engines.{runtime.engine}.fork to false."
            )
        elif not runtime.is_small and sum(not r.is_small for r in self._zygotes) >= MAX_ZYGOTES:
            self._give_up(
                runtime,
                f"A launcher keeps libraries loaded for at most {MAX_ZYGOTES} combinations of "
                "engine and `env`, and this one has reached that. Give more models the same `env`.",
            )
        else:
            self._begin_loading(runtime)

    def _begin_loading(self, runtime: RuntimeSpec) -> None:
        path = Path(f"{self._log_prefix}-zygote-{next(self._log_numbers)}.log")
        log = ProcessLog(path, masking.secrets_in(dict(runtime.interpreter.env), args=()))
        preload = Job("fma_ray.engines.entry_points:preload", {"engine": runtime.import_path})
        try:
            zygote = Zygote(runtime.interpreter, log, preload, check_cuda=runtime.on_gpu)
        except ZygoteError as error:
            self._give_up(runtime, str(error))
        else:
            self._zygotes[runtime] = zygote
            self._tasks.spawn(self._wait_until_loaded(runtime, zygote))

    async def _wait_until_loaded(self, runtime: RuntimeSpec, zygote: Zygote) -> None:
        """Wait for the zygote's imports. If they fail or take too long, give up on the runtime."""
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT_S):
                await zygote.ready()
        except ZygoteError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"Loading the engine's libraries took over {_LOAD_TIMEOUT_S} s."
        else:
            return
        # Several tasks may wait for one zygote, and only the first to get here cleans up.
        if self._zygotes.pop(runtime, None):
            self._give_up(runtime, reason)
            await zygote.close()

    def _discard(self, runtime: RuntimeSpec) -> None:
        self._tasks.spawn(self._zygotes.pop(runtime).close())

    async def _close_single_use(self, zygote: Zygote) -> None:
        await zygote.close()
        self._single_use.discard(zygote)

    def _give_up(self, runtime: RuntimeSpec, reason: str) -> None:
        self._why_no_zygote[runtime] = reason
        logger.warning("%s", self._cold_start_note(runtime))

    def _cold_start_note(self, runtime: RuntimeSpec) -> str:
        return (
            f"The {runtime.engine} engine starts cold, as a fresh process that loads its libraries "
            f"each time. {self._why_no_zygote[runtime]}"
        )
