"""The bridge's connection to the controller: desired states go out, and observed states come back.

Each message holds the whole state, so a lost message or a restart on either side costs only a
resend. The desired states are numbered by a rising *generation*, and each observed state names the
last generation that the controller has received.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from fma_ray.config.declared import DeclaredModel
from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import (
    BridgeApi,
    DesiredState,
    Duality,
    LeaseDeadlines,
    ObservedState,
    ReservationRequested,
)
from fma_ray.protocol.engine import DiscoveredEngine
from fma_ray.status import NodeStatus
from fma_ray.tasks import until

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 1
# When the bridge has sent nothing for `_IDLE_AFTER_S`, no requester is waiting for the observed
# state. That state is then needed only for the providers' labels, so it is polled less often.
_IDLE_AFTER_S = 5.0
_IDLE_POLL_INTERVAL_S = 0.2
# Each message holds every item, so messages are spaced in proportion to their size. That way n
# changes cost time in proportion to n rather than n².
_SPACING_S_PER_ITEM = 5e-4
# This is more messages than one requester needs, so a lone requester is never held up.
_BURST_MESSAGES = 10


class ControllerClient:
    """Keeps the controller up to date with the desired state, and polls it for the observed state.

    The public attributes make up the desired state. Change them, and then call `send`.
    """

    def __init__(self, controller: BridgeApi, on_observed: Callable[[ObservedState], None]) -> None:
        self.models: dict[str, DeclaredModel] | None = None  # Replace it rather than mutate it.
        self.leading: bool | None = None
        self.reservations: dict[str, ReservationRequested] = {}  # By requester UID.
        self.external_engines: dict[str, DiscoveredEngine] = {}  # By engine id.
        self.engines_to_stop: dict[str, str] = {}  # By the pair or provider that wants the stop.
        self.dualities: dict[str, Duality] = {}  # By requester UID.
        self.cordoned_nodes: set[str] = set()
        self.notes: list[str] = []
        self.node_statuses: Callable[[], list[NodeStatus]] = list  # It is called for each send.
        self._controller = controller
        self._on_observed = on_observed
        self._generation = time.time_ns()  # Starting from the clock makes it rise across restarts.
        self._sent_models: dict[str, DeclaredModel] | None = None
        self._sent_at_s = 0.0
        self._send_due = asyncio.Event()
        self._deadlines: LeaseDeadlines | None = None
        self._renewal_due = asyncio.Event()
        self._poll_wakeup = asyncio.Event()

    @property
    def next_generation(self) -> int:
        """The first generation whose observed state will reflect every change made so far."""
        return self._generation + 1

    def send(self) -> None:
        """Have the desired state sent soon. Calls that come before then count as one."""
        self._send_due.set()

    def send_renewal(self, deadlines: LeaseDeadlines) -> None:
        """Have the controller told of the Lease's deadlines, if they are new."""
        if deadlines != self._deadlines:
            self._deadlines = deadlines
            self._renewal_due.set()

    async def run(self) -> None:
        """Send and poll until cancelled."""
        await asyncio.gather(
            self._send_renewals(), self._send_desired_states(), self._poll_observed_states()
        )

    async def _send_renewals(self) -> None:
        while True:
            await self._renewal_due.wait()
            self._renewal_due.clear()
            if self._deadlines:
                with suppress(FmaError):  # The next renewal follows within seconds.
                    await self._controller.lease_renewed(self._deadlines)

    async def _send_desired_states(self) -> None:
        limiter = _RateLimiter()
        while True:
            await self._send_due.wait()
            self._send_due.clear()
            self._generation += 1
            desired = self._desired_state()
            self._sent_models = self.models
            self._sent_at_s = time.monotonic()
            self._poll_wakeup.set()
            try:
                await self._controller.set_desired_state(desired)
            except FmaError as error:
                logger.warning("The bridge cannot reach the controller, and will retry: %s", error)
                self._resend_with_models()
                await asyncio.sleep(_RETRY_INTERVAL_S)
            await limiter.wait(len(self.reservations))

    def _desired_state(self) -> DesiredState:
        return DesiredState(
            generation=self._generation,
            models=None if self.models is self._sent_models else self.models,
            leading=self.leading,
            reservations=list(self.reservations.values()),
            external_engines=list(self.external_engines.values()),
            engines_to_stop=list(self.engines_to_stop.values()),
            cordoned_nodes=frozenset(self.cordoned_nodes),
            notes=self.notes,
            nodes=self.node_statuses(),
            dualities=list(self.dualities.values()),
        )

    async def _poll_observed_states(self) -> None:
        limiter = _RateLimiter()
        version = 0
        last_event = time.time_ns() // 1000  # This skips the events from before the bridge started.
        while True:
            try:
                observed = await self._controller.observe(version, last_event)
            except FmaError:
                await asyncio.sleep(_RETRY_INTERVAL_S)
                continue
            # Each controller counts versions up from a random number, so a jump means a restart.
            if not 0 < observed.version - version < 2**32:
                self._renewal_due.set()
                self._resend_with_models()
            version = observed.version
            if observed.events:
                last_event = observed.events[-1].number
            self._on_observed(observed)
            self._poll_wakeup.clear()
            if time.monotonic() > self._sent_at_s + _IDLE_AFTER_S:
                await until(self._poll_wakeup, self._poll_wakeup.is_set, _IDLE_POLL_INTERVAL_S)
            await limiter.wait(len(observed.engines))

    def _resend_with_models(self) -> None:
        self._sent_models = None
        self.send()


class _RateLimiter:
    """Spaces messages by their size, and lets a short burst through without waiting."""

    def __init__(self) -> None:
        self._busy_until_s = 0.0

    async def wait(self, item_count: int) -> None:
        """Account for a message with `item_count` items, and return when the next may go."""
        now_s = time.monotonic()
        spacing_s = item_count * _SPACING_S_PER_ITEM
        self._busy_until_s = max(self._busy_until_s, now_s) + spacing_s
        await asyncio.sleep(max(0.0, self._busy_until_s - _BURST_MESSAGES * spacing_s - now_s))
