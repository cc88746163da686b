"""The loop that runs the jobs of all requests together, one step at a time, and pauses them.

Jobs join and leave between two steps. A step runs in the network's thread, and all else on the
event loop, so nothing here needs a lock.

A pause interrupts the step before its next layer, and frees the KV cache: all that a paused request
keeps is its tokens, which are prefilled again after the resume. Keeping the cache in host memory
would be faster, but it would take gigabytes that the `host_memory` budget has not planned for, in a
sleeper that cannot be evicted.
"""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

import torch

from fma_ray.engines.gate import LAUNCHER_CALL, current_request
from fma_ray.engines.torch.network import Network
from fma_ray.engines.torch.steps import Chunk, Job, JobT, Step
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import QUEUED_HEADER
from fma_ray.protocol.engine_load import EngineLoad

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Runner(Protocol[JobT]):
    """Plans and computes the steps of one kind of model. Its calls never overlap."""

    cache_tokens: int | None  # What its KV cache holds, or None if it keeps none.

    def has_room(self, submitted: Sequence[JobT], job: JobT) -> bool:
        """Return whether a request whose `submitted` jobs are unfinished may add another.

        This keeps a request with many jobs from holding up the requests that come after it.
        """

    def plan(self, jobs: Sequence[JobT]) -> Step[JobT]:
        """Return the next step for `jobs`, which are oldest first."""

    def compute(self, module: Any, chunks: Sequence[Chunk[JobT]]) -> list[Any]:
        """Return each job's result: None if it has none yet, or an exception if it has failed.

        If this raises, no job has changed, and the step may be repeated for some of them.
        """

    def release(self, job: JobT) -> None:
        """Free what the job has on the device. If it runs again, it begins at its first token."""


class _PausedError(Exception):
    """A step was interrupted by a pause."""


class Submission(Generic[JobT]):
    """One request's jobs, and the results that it has yet to take."""

    def __init__(self, jobs: Iterable[JobT], runner: Runner[JobT]) -> None:
        self.request = current_request()
        self.submitted: list[JobT] = []  # Those whose last result has not been taken.
        self._runner = runner
        self._jobs = iter(jobs)
        self._next_job = next(self._jobs, None)
        self._results: asyncio.Queue[tuple[JobT, Any, bool]] = asyncio.Queue()
        self._submitted_at_s = time.monotonic()
        self._queued_s = 0.0
        self._has_left_queue = asyncio.Event()

    async def queued_header(self) -> tuple[bytes, bytes]:
        """Wait for the first step or a pause, and return the header that says how long it took."""
        await self._has_left_queue.wait()
        return QUEUED_HEADER.encode(), b"%d" % (self._queued_s * 1000)

    def finish(self, job: JobT) -> None:
        """End a job, whose further results are dropped."""
        job.is_done = True
        if job in self.submitted:
            self.submitted.remove(job)

    def take_new_jobs(self) -> Iterator[JobT]:
        """Yield the jobs for which the request now has room."""
        while job := self._next_job:
            if self.submitted and not self._runner.has_room(self.submitted, job):
                return
            self.submitted.append(job)
            self._next_job = next(self._jobs, None)
            yield job

    def leave_queue(self) -> None:
        if not self._has_left_queue.is_set():
            self._queued_s = time.monotonic() - self._submitted_at_s
            self._has_left_queue.set()

    def deliver(self, job: JobT, result: Any) -> None:
        self.request.advance()
        self._results.put_nowait((job, result, job.is_done))

    async def next_result(self) -> tuple[JobT, Any]:
        """Return the next result of a submitted job, or raise its error."""
        while True:
            job, result, is_last = await self._results.get()
            if job not in self.submitted:
                continue
            if isinstance(result, FmaError):
                raise result
            if is_last:
                self.finish(job)
            return job, result


class Batcher(Generic[JobT]):
    """Runs a network's steps for as long as there are jobs. It is also the engine's `Pauser`."""

    def __init__(self, network: Network, runner: Runner[JobT]) -> None:
        self._network = network
        self._runner = runner
        self._jobs: dict[JobT, Submission[JobT]] = {}  # Oldest first.
        self._on_device: dict[Job, ExitStack] = {}  # Closing a job's stack frees what it has there.
        self._step_numbers = count(1)
        self._task: asyncio.Task[None] | None = None
        self._is_paused = False
        self._is_pausing = threading.Event()
        network.before_layer = self._interrupt_if_pausing

    @contextmanager
    def submit(self, jobs: Iterable[JobT]) -> Iterator[Submission[JobT]]:
        """Run the current request's jobs. Leaving the context ends those that are unfinished."""
        submission = Submission(jobs, self._runner)
        submission.request.allow_pause()
        try:
            self._add_jobs(submission)
            yield submission
        finally:
            for job in submission.submitted:
                job.is_done = True
                self._jobs.pop(job, None)

    async def results(self, submission: Submission[JobT]) -> AsyncIterator[tuple[JobT, Any]]:
        """Yield each result with its job. A client that reads none gets no further jobs."""
        while submission.submitted:
            yield await submission.next_result()
            self._add_jobs(submission)

    async def run_when_idle(self, function: Callable[[], T]) -> T:
        """Wait until no step is using the network, and then run `function` in a thread.

        A drained gate is not enough: a cancelled request may be in its last step.
        """
        await self._wait_idle()
        return await asyncio.to_thread(function)

    def load(self) -> EngineLoad:
        """Count the requests that run and that wait, and the part of the KV cache that they use."""
        jobs = {job: owner for job, owner in self._jobs.items() if not job.is_done}
        on_device = [job for job in jobs if job in self._on_device]
        running = {jobs[job] for job in on_device}
        size = self._runner.cache_tokens
        return EngineLoad(
            running=len(running),
            waiting=len(set(jobs.values()) - running),
            cache_usage=sum(job.computed for job in on_device) / size if size else None,
        )

    async def pause(self) -> None:
        self._is_paused = True
        self._is_pausing.set()
        await self._wait_idle()
        self._is_pausing.clear()
        self._start()

    async def resume(self) -> None:
        self._is_paused = False
        self._start()

    def _add_jobs(self, submission: Submission[JobT]) -> None:
        for job in submission.take_new_jobs():
            self._jobs[job] = submission
            self._start()

    def _start(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _wait_idle(self) -> None:
        if self._task:
            await asyncio.shield(self._task)

    async def _run(self) -> None:
        while jobs := self._runnable_jobs():
            step = self._runner.plan(jobs)
            self._release_all_but(step.running)
            self._report_waits(step)
            number = next(self._step_numbers)
            for job in step.turn:
                job.last_turn = number
            await self._run_step(step.chunks)
        self._release_all_but(())
        for paused in self._jobs.values():
            paused.leave_queue()  # A stream has to begin, so that the gate can keep it alive.

    def _runnable_jobs(self) -> list[JobT]:
        self._jobs = {job: owner for job, owner in self._jobs.items() if not job.is_done}
        if self._is_pausing.is_set():
            return []
        # The launcher checks the output after a wake, before the resume.
        return [
            job
            for job, owner in self._jobs.items()
            if not self._is_paused or owner.request is LAUNCHER_CALL
        ]

    def _release_all_but(self, running: Sequence[JobT]) -> None:
        for job in self._on_device.keys() - set(running):
            self._on_device.pop(job).close()

    def _report_waits(self, step: Step[JobT]) -> None:
        for chunk in step.chunks:
            self._jobs[chunk.job].leave_queue()
        if not self._is_paused:
            for waiting in set(self._jobs.values()) - {self._jobs[job] for job in step.running}:
                waiting.request.mark_queued()

    async def _run_step(self, chunks: Sequence[Chunk[JobT]]) -> None:
        """Compute a step and deliver its results. If it fails, each job is tried by itself."""
        results = await asyncio.wrap_future(self._network.thread.submit(self._compute, chunks))
        if results is None:
            return
        if isinstance(results, FmaError) and len(chunks) > 1:
            for chunk in chunks:
                await self._run_step([chunk])
            return
        for index, chunk in enumerate(chunks):
            result = results if isinstance(results, FmaError) else results[index]
            chunk.job.is_done |= isinstance(result, FmaError)
            if result is not None and chunk.job in self._jobs:
                self._jobs[chunk.job].deliver(chunk.job, result)

    def _compute(self, chunks: Sequence[Chunk[JobT]]) -> list[Any] | FmaError | None:
        """Return the step's results, its error, or None if a pause has interrupted it.

        No exception leaves this thread, because its traceback would keep the step's tensors.
        """
        adapter = chunks[0].job.adapter
        try:
            for chunk in chunks:
                self._put_on_device(chunk.job)
            with torch.inference_mode():
                module = adapter.module if adapter else self._network.module
                results = self._runner.compute(module, chunks)
        except _PausedError:
            return None
        except Exception as error:
            return _failure(error)
        return [_failure(each) if isinstance(each, Exception) else each for each in results]

    def _put_on_device(self, job: JobT) -> None:
        if job not in self._on_device:
            with ExitStack() as stack:
                stack.callback(self._runner.release, job)
                if job.adapter:
                    stack.enter_context(job.adapter.on_device())
                self._on_device[job] = stack.pop_all()

    def _interrupt_if_pausing(self) -> None:
        if self._is_pausing.is_set():
            raise _PausedError


def _failure(error: Exception) -> FmaError:
    logger.error("The model failed on a request.", exc_info=error)
    return FmaError("internal_error", f"The model failed on this request: {error}")
