"""This module says in one sentence where a request's time went, for `fma requests` and the page."""

from collections.abc import Iterator
from typing import Any

import msgspec

from fma_ray.protocol.request_metrics import RequestOutcome
from fma_ray.protocol.waits import WaitCause
from fma_ray.records.record import RequestRecord
from fma_ray.units import format_seconds, plural

_MIN_SHARE = 0.02  # A smaller part of the whole time is left out.


def explain(record: RequestRecord) -> str:
    """Return how the request ended and what took its time, the longest part first."""
    parts = [*_waits(record), *_work(record)]
    least_ms = max(1, record.total_ms * _MIN_SHARE)
    parts = sorted((part for part in parts if part[0] >= least_ms), key=lambda part: -part[0])
    phrases = [f"{_duration(ms)} {activity}" for ms, activity in parts]
    if not phrases:
        return f"{_ending(record)}."
    if len(phrases) > 1:
        phrases[-1] = f"and {phrases[-1]}"
    return f"{_ending(record)}: {', '.join(phrases)}."


def with_explanation(record: RequestRecord) -> dict[str, Any]:
    """Return the record as JSON's values, with its `explanation`, which is not stored."""
    return {**msgspec.to_builtins(record), "explanation": explain(record)}


def _ending(record: RequestRecord) -> str:
    total = _duration(record.total_ms)
    if record.outcome == RequestOutcome.OK:
        return f"It took {total}"
    if record.outcome == RequestOutcome.CANCELLED:
        return f"Its client left after {total}"
    verb = "failed" if record.outcome == RequestOutcome.FAILED else "was refused"
    code = f" ({record.error})" if record.error else ""
    return f"It {verb} with status {record.status}{code} after {total}"


def _waits(record: RequestRecord) -> Iterator[tuple[int, str]]:
    model, blocker = repr(record.model), record.waited_for
    kind = f" (a {record.start} start)" if record.start in ("warm", "cold") else ""
    activities: dict[str, str] = {
        WaitCause.UPLOAD: "receiving the request from its client",
        WaitCause.DOWNLOAD: f"waiting for the files of {model} to be found or downloaded",
        WaitCause.ROOM: (
            f"waiting for {blocker!r} to make room" if blocker else "waiting for room on a device"
        ),
        WaitCause.DEVICE: "waiting for the cluster to have a device for it",
        WaitCause.WORKER: "waiting for a worker to join the cluster",
        WaitCause.START: f"waiting for an engine of {model} to start{kind}",
        WaitCause.WAKE: f"waiting for {model} to wake",
        WaitCause.RETRY: "on attempts that an engine refused or died in",
        WaitCause.ADAPTER: f"waiting for the adapter of {record.name!r} to download or load",
        WaitCause.ENGINE: "in the engine's queue",
        WaitCause.CONTROLLER: "waiting for the controller to answer",
    }
    for cause, ms in record.waits_ms.items():
        yield ms, activities.get(cause, f"waiting ({cause})")


def _work(record: RequestRecord) -> Iterator[tuple[int, str]]:
    if record.start is None:
        return
    paused_ms = record.paused_ms or 0
    yield paused_ms, "paused while another model used its device"
    working_ms = record.total_ms - record.wait_ms - paused_ms
    prompt, completion = record.prompt_tokens, record.completion_tokens
    for_prompt = f" for a prompt of {plural(prompt, 'token')}" if prompt else ""
    tokens = plural(completion, "token") if completion else "its answer"
    # A pause may have come before or after the first token, so it leaves the two parts unknown.
    if record.stream and record.first_token_ms is not None and not paused_ms:
        yield record.first_token_ms - record.wait_ms, f"until the engine's first token{for_prompt}"
        yield record.total_ms - record.first_token_ms, f"streaming {tokens}"
    elif completion == 0 and record.outcome == RequestOutcome.CANCELLED:
        # vLLM tells how long a request has queued only with its first token.
        yield working_ms, f"in the engine's queue, or until its first token{for_prompt}"
    else:
        activity = f"generating {tokens}" if completion else "in the engine"
        yield working_ms, f"{activity}{for_prompt}"


def _duration(ms: int) -> str:
    return format_seconds(ms / 1000)
