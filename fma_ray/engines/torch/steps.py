"""Decides which jobs run, and which of their tokens the next step computes.

A *job* is one choice to generate or one input to pool. A *step* is one pass through the network,
for many jobs at once. These are pure functions of the jobs, which are always given oldest first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fma_ray.protocol.profile import CacheShape

DEFAULT_MAX_SEQUENCES = 32
_DEFAULT_CACHE_TOKENS = 16384  # For a cache of no given size, unless the context is longer.
# No stream gets a token during a step, so a long prefill is divided among steps of this size.
STEP_TOKENS = {"cpu": 512, "cuda": 2048}
# Attention reads a copy of its sequences' cache, so one call takes no more of them than this.
ATTENDED_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much an engine works on at a time."""

    context_length: int
    sequences: int  # The choices that are being generated.
    cache_tokens: int  # Their prompts and outputs together. It is at least `context_length`.
    step_tokens: int


def fit_limits(
    shape: CacheShape,
    cache_bytes: int | None,
    *,
    context: int,
    is_length_fixed: bool,
    sequences: int,
    step_tokens: int,
) -> Limits:
    """Lower the context and the sequences to what a KV cache of `cache_bytes` holds.

    One whole context comes first. If the size of the cache or of a token is unknown, the cache
    gets a default number of tokens.
    """
    tokens = _DEFAULT_CACHE_TOKENS
    if cache_bytes and shape.state_bytes:
        spare_bytes = cache_bytes - shape.bytes_per_token * context
        sequences = min(sequences, max(1, spare_bytes // shape.state_bytes))
    if cache_bytes and shape.bytes_per_token:
        tokens = max(1, (cache_bytes - sequences * shape.state_bytes) // shape.bytes_per_token)
        context = context if is_length_fixed else min(context, tokens)
    return Limits(
        context_length=context,
        sequences=sequences,
        cache_tokens=max(tokens, context),
        step_tokens=step_tokens,
    )


@dataclass(eq=False, kw_only=True)
class Job:
    """The tokens of one choice or input. It refers to nothing on the device."""

    index: int  # Among the jobs of its request.
    tokens: list[int]
    adapter: Any = None  # A `LoadedAdapter`, or None for the model itself.
    computed: int = 0  # How many of the tokens are in the KV cache.
    last_turn: int = 0  # The number of the last step that it could be in, or 0 before its first.
    is_done: bool = False


JobT = TypeVar("JobT", bound=Job)


@dataclass(frozen=True)
class Chunk(Generic[JobT]):
    """The tokens of one job that a step computes, from `start` up to `end`."""

    job: JobT
    start: int
    end: int

    @property
    def tokens(self) -> list[int]:
        return self.job.tokens[self.start : self.end]

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_last(self) -> bool:
        """Whether the step reaches the job's newest token, and so gives it a result."""
        return self.end == len(self.job.tokens)


@dataclass(frozen=True, kw_only=True)
class Step(Generic[JobT]):
    """What to compute next."""

    running: Sequence[JobT]  # Every other job waits, and loses any KV cache that it has.
    turn: Sequence[JobT]  # The running jobs whose turn it is. They have the same adapter.
    chunks: Sequence[Chunk[JobT]]  # For those of them that fit in the step.


def plan_packed(jobs: Sequence[JobT], limits: Limits) -> Step[JobT]:
    """Plan a step that gives each choice its next token, and fills up with pieces of prompts.

    The adapters take turns, since each has a network of its own.
    """
    running = _admit(jobs, limits)
    adapter = _longest_waiting(running).adapter
    turn = [job for job in running if job.adapter is adapter]
    room = limits.step_tokens
    chunks = []
    for job in sorted(turn, key=lambda job: len(job.tokens) - job.computed > 1):
        if size := min(room, len(job.tokens) - job.computed):
            chunks.append(Chunk(job, job.computed, job.computed + size))
            room -= size
    return Step(running=running, turn=turn, chunks=chunks)


def plan_single(jobs: Sequence[JobT], limits: Limits) -> Step[JobT]:
    """Plan a step for one choice, with all of its prompt. The running choices take turns."""
    running = _admit(jobs, limits)
    job = _longest_waiting(running)
    return Step(running=running, turn=[job], chunks=[Chunk(job, job.computed, len(job.tokens))])


def plan_padded(jobs: Sequence[JobT], step_tokens: int) -> Step[JobT]:
    """Plan a step for the oldest input, and for others that can be padded to one length with it.

    An input joins only if the step then stays within `step_tokens`, and is at most a third padding.
    """
    batch = [jobs[0]]
    width = total = len(jobs[0].tokens)
    for job in jobs[1:]:
        size = len(job.tokens)
        padded = max(width, size) * (len(batch) + 1)
        if job.adapter is jobs[0].adapter and padded <= min(step_tokens, 1.5 * (total + size)):
            batch.append(job)
            width, total = max(width, size), total + size
    chunks = [Chunk(job, 0, len(job.tokens)) for job in batch]
    return Step(running=batch, turn=batch, chunks=chunks)


def find_shared_prefix(chunk: Chunk[JobT], cached: Mapping[Job, int]) -> tuple[Job, int]:
    """Return the job that can spare `chunk` the most work, and the end of the tokens they share.

    `cached` says how many tokens each job has in the KV cache. Requests often begin with the same
    system prompt, and the choices of one request share all of theirs. The chunk's last token is
    never included, since the step needs its logits. If there is nothing to share, the end is the
    chunk's start.
    """
    job = chunk.job
    source: Job = job
    end = chunk.start
    for other, length in cached.items() if chunk.size > 1 else ():
        if other.adapter is job.adapter and other.tokens[:end] == job.tokens[:end]:
            limit = min(length, chunk.end - 1)
            differing = (i for i in range(end, limit) if other.tokens[i] != job.tokens[i])
            if (shared := next(differing, limit)) > end:
                source, end = other, shared
    return source, end


def _admit(jobs: Sequence[JobT], limits: Limits) -> Sequence[JobT]:
    """Return the oldest choices whose tokens fit in the KV cache together.

    Nothing is reserved for tokens to come, because most requests may fill the whole context and few
    do. When the choices outgrow the cache, the newest is preempted, and is prefilled again later.
    """
    total = 0
    for count, job in enumerate(jobs[: limits.sequences]):
        total += len(job.tokens)
        if count and total > limits.cache_tokens:
            return jobs[:count]
    return jobs[: limits.sequences]


def _longest_waiting(jobs: Sequence[JobT]) -> JobT:
    return min(jobs, key=lambda job: job.last_turn)
