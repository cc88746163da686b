"""Counts a request's tokens as vLLM's own `usage` does, whether or not its client asks for that.

`progress.py` counts them here as they pass through vLLM's output processor, so the counts are known
at any moment. Where vLLM has worked out a `usage` at the end, that replaces them. The two differ
for a beam search, and for the audio of a transcription.
"""

from collections.abc import Sequence
from typing import Any

from fma_ray import asgi
from fma_ray.engines.gate import UsageMeter

_BEAM_STEP = "-beam-"


def count_prompt(meter: UsageMeter, engine_request: Any, choice: int) -> None:
    """Count the prompt of an `EngineCoreRequest`, unless it repeats one that has been counted."""
    if choice > 0 or (meter.prompt_tokens is not None and _is_beam_step(engine_request)):
        return
    prompt = engine_request.prompt_token_ids
    meter.add(prompt_tokens=len(engine_request.prompt_embeds if prompt is None else prompt))


def count_queue_time(meter: UsageMeter, events: Sequence[Any]) -> None:
    """Take the time in vLLM's queue from the `EngineCoreEvent`s of a request's first output."""
    if meter.queued_ms is None:
        first_s = {event.type.name: event.timestamp for event in reversed(events)}
        if "QUEUED" in first_s and "SCHEDULED" in first_s:
            queued_ms = round((first_s["SCHEDULED"] - first_s["QUEUED"]) * 1000)
            meter.queued_ms = max(0, queued_ms - meter.paused.elapsed_ms())


def take_final_usage(meter: UsageMeter, scope: asgi.Scope) -> None:
    """Take the `usage` that vLLM leaves for middleware, if it has. Call this before each send."""
    metadata = scope["state"].get("request_metadata")
    if metadata and (usage := metadata.final_usage_info):
        meter.prompt_tokens = usage.prompt_tokens
        meter.completion_tokens = usage.completion_tokens


def _is_beam_step(engine_request: Any) -> bool:
    """Return whether this is a step of a beam search, which sends its prompt for each token."""
    sampling = engine_request.sampling_params
    return bool(sampling and not sampling.detokenize and _BEAM_STEP in engine_request.request_id)
