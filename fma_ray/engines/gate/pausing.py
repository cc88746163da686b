"""What a server does so that its requests can be paused between tokens.

It gives its gate a `Pauser`, and reports on each request through `current_request()`. The gate does
the rest: it decides whether a pause is possible, keeps the streams alive, and ends stalls. A server
that does neither has its requests drained.
"""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Protocol

from fma_ray.engines.gate.usage import UsageMeter


class Pauser(Protocol):
    """The part of a server that stops and restarts its work on all of its requests.

    The gate calls the two methods alternately, while it is closed and the engine is awake. Between
    them, the engine may store its weights, sleep and wake. If either raises, the engine is ended.
    """

    async def pause(self) -> None:
        """Return once no request uses the device, and none will before `resume`.

        Every request in flight has called `allow_pause`. A paused request must still end when its
        client leaves or its task is cancelled.
        """

    async def resume(self) -> None:
        """Let the requests go on from their last token. All of them may have left meanwhile."""


class RequestProgress:
    """What a server tells the gate about one request. Call the methods on the event loop.

    This base class ignores the reports, and the gate gives each inference request a subclass.
    """

    def __init__(self) -> None:
        self.usage = UsageMeter()  # The server counts the request's tokens in this.

    def allow_pause(self) -> None:
        """Report that the model has been given a prompt of the request, which may now be paused.

        From here on, only `advance` counts as progress, and the bytes that are sent do not.
        """

    def forbid_pause(self) -> None:
        """Report that the request has to be drained, whatever `allow_pause` said or says later."""

    def advance(self) -> None:
        """Report progress that a pause does not undo, such as a token, whether it is sent or not.

        A resumed request is not paused again until it has advanced. Otherwise a prefill that is
        longer than the engine's time slice would be repeated for ever.
        """

    def mark_queued(self) -> None:
        """Report that a resumed request has to wait for others to finish before it can run.

        The next pause then does not wait for it to advance. Report this again after each resume.
        """

    def refusable(self) -> AbstractContextManager[None]:
        """Return a context for a wait that comes before any work on the request, and any response.

        If the gate closes meanwhile, it cancels the request and refuses it, as if it had only just
        arrived. So the wait holds up no switch, and the gateway sends the request again.
        """
        return nullcontext()


# This stands for the launcher's own calls, such as the warm-up. They are never paused.
LAUNCHER_CALL = RequestProgress()

CURRENT_REQUEST = ContextVar("fma_request", default=LAUNCHER_CALL)


def current_request() -> RequestProgress:
    """Return the request that the calling task serves, or that the task which created it did."""
    return CURRENT_REQUEST.get()
