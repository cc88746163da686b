"""The rules by which the gate ends a request that has *stalled*.

A switch waits for a request that cannot be paused, and wakes an engine for one that is paused. So a
request that never finishes would keep other models from the device for ever. Time counts towards a
stall only while the request is in a switch's way, and never while it is paused.
"""

from collections.abc import Iterable

from fma_ray.engines.gate.request import GatedRequest
from fma_ray.errors import FmaError
from fma_ray.units import format_seconds

# The gate cannot tell a stall from a prefill, nor from work on a response that is sent in one
# piece. Those get this many times `hang_timeout`, which by default is an OpenAI client's timeout.
_UNSEEN_PROGRESS_FACTOR = 5


def may_be_queued(request: GatedRequest) -> bool:
    """Return whether the request may only be waiting for others, so that their progress counts.

    A server that reports progress may hold a request back at any token, for lack of memory.
    """
    return request.reports_progress or not request.has_advanced


def is_prefilling(requests: Iterable[GatedRequest]) -> bool:
    """Return whether the engine may be busy with a prefill, which can hold up every request."""
    return any(request.reports_progress and not request.has_advanced for request in requests)


def stall_error(
    request: GatedRequest, hang_timeout_s: float, *, is_engine_prefilling: bool
) -> FmaError | None:
    """Return the error with which to end the request, or None if it has not stalled."""
    is_progress_seen = request.has_advanced and not is_engine_prefilling
    silence_limit_s = hang_timeout_s * (1 if is_progress_seen else _UNSEEN_PROGRESS_FACTOR)
    if request.unread_s > hang_timeout_s:
        cause = f"its client read nothing for {format_seconds(hang_timeout_s)}"
    elif request.silent_s > silence_limit_s:
        cause = f"it showed no progress for {format_seconds(silence_limit_s)}"
    else:
        return None
    message = (
        f"The request was ended, because {cause} and its engine had to sleep or stop. "
        "Send it again, or raise the model's hang_timeout."
    )
    return FmaError("request_stalled", message)
