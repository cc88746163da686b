"""A gateway's report to the controller, once a second. Each learns from it who has gone.

A connection to a node that has frozen or lost its power stays open, and says nothing for ever.
"""

import asyncio
import secrets
from contextlib import suppress

from fma_ray.errors import FmaError
from fma_ray.gateway.flights import CONTROLLER, Flights
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.request_metrics import RequestMetrics
from fma_ray.tasks import HeartbeatTimer

CONTROLLER_SILENCE_S = 60
_INTERVAL_S = 1.0


class Pulse:
    def __init__(self, control: RoutingApi) -> None:
        self.id = secrets.token_hex(4)
        self.usage = RequestMetrics()
        self.flights = Flights()
        self._control = control
        self._silence = HeartbeatTimer()

    async def run(self) -> None:
        await asyncio.gather(self._keep_reporting(), self._watch_controller())

    async def report(self) -> None:
        usage, self.usage = self.usage, RequestMetrics()
        self.flights.give_up(await self._control.heartbeat(self.id, usage, self.flights.engines))
        self._silence.reset()

    async def _keep_reporting(self) -> None:
        while True:
            with suppress(FmaError):
                await self.report()
            await asyncio.sleep(_INTERVAL_S)

    async def _watch_controller(self) -> None:
        while True:
            await self._silence.wait_expired(CONTROLLER_SILENCE_S)
            self.flights.give_up([CONTROLLER])
