"""The bridge's line to the controller: what it wants goes out, and snapshots come back."""

import asyncio
import logging
import time
from collections.abc import Callable

from fma_ray.config.declared import DeclaredModel
from fma_ray.errors import FmaError
from fma_ray.protocol.bridge import (
    BridgeApi,
    DesiredState,
    Duality,
    ObservedState,
    ReservationRequested,
)
from fma_ray.protocol.engine import DiscoveredEngine
from fma_ray.status import NodeStatus
from fma_ray.tasks import until

logger = logging.getLogger(__name__)

# Snapshots only feed the mirror while no claim is changing, and then they need not keep up.
_CALM_AFTER_S = 5.0
_CALM_INTERVAL_S = 0.2
# Messages hold everything, so they are spaced by their size. Then n changes cost n, and not n².
_SPACING_S_PER_ITEM = 5e-4
_BURST = 10  # More than one requester takes, so that it alone never waits.


class Link:
    """Change the public attributes, then call `send`."""

    def __init__(self, controller: BridgeApi, listener: Callable[[ObservedState], None]) -> None:
        self.models: dict[str, DeclaredModel] | None = None
        self.leading: bool | None = None
        self.reservations: dict[str, ReservationRequested] = {}
        self.external_engines: dict[str, DiscoveredEngine] = {}
        self.engines_to_stop: dict[str, str] = {}  # By the item that wants it.
        self.dualities: dict[str, Duality] = {}
        self.notes: list[str] = []
        self.books: Callable[[], list[NodeStatus]] = list
        self._controller, self._listener = controller, listener
        self._generation = time.time_ns()  # So that it rises across restarts.
        self._sent_models: dict[str, DeclaredModel] | None = None
        self._sent_at_s = 0.0
        self._due = asyncio.Event()
        self._stirred = asyncio.Event()

    @property
    def next_generation(self) -> int:
        """A snapshot of this generation will reflect all that has been changed so far."""
        return self._generation + 1

    def send(self) -> None:
        self._due.set()

    async def run(self) -> None:
        await asyncio.gather(self._declare(), self._observe())

    async def _declare(self) -> None:
        pacer = _Pacer()
        while True:
            await self._due.wait()
            self._due.clear()
            self._generation += 1
            models, self._sent_at_s = self.models, time.monotonic()
            news = None if models is self._sent_models else models
            desired = DesiredState(
                generation=self._generation,
                models=news,
                leading=self.leading,
                reservations=list(self.reservations.values()),
                external_engines=list(self.external_engines.values()),
                engines_to_stop=list(self.engines_to_stop.values()),
                notes=self.notes,
                nodes=self.books(),
                dualities=list(self.dualities.values()),
            )
            self._sent_models = models
            self._stirred.set()
            try:
                await self._controller.set_desired_state(desired)
            except FmaError as error:
                logger.warning("The bridge cannot reach the controller: %s", error)
                self._resend()
                await asyncio.sleep(1)
            await pacer.pause(len(self.reservations))

    async def _observe(self) -> None:
        pacer, version, last_event = _Pacer(), 0, time.time_ns() // 1000
        while True:
            try:
                snapshot = await self._controller.observe(version, last_event)
            except FmaError:
                await asyncio.sleep(1)
                continue
            # Versions count up from a random number, so this tells a controller that is new.
            if not 0 < snapshot.version - version < 2**32:
                self._resend()
            version = snapshot.version
            last_event = snapshot.events[-1].number if snapshot.events else last_event
            self._listener(snapshot)
            self._stirred.clear()
            if time.monotonic() > self._sent_at_s + _CALM_AFTER_S:
                await until(self._stirred, self._stirred.is_set, _CALM_INTERVAL_S)
            await pacer.pause(len(snapshot.engines))

    def _resend(self) -> None:
        self._sent_models = None
        self.send()


class _Pacer:
    def __init__(self) -> None:
        self._paid_until_s = 0.0

    async def pause(self, items: int) -> None:
        now_s, spacing_s = time.monotonic(), items * _SPACING_S_PER_ITEM
        self._paid_until_s = max(self._paid_until_s, now_s) + spacing_s
        await asyncio.sleep(max(0.0, self._paid_until_s - _BURST * spacing_s - now_s))
