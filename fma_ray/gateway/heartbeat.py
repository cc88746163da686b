"""Each gateway sends the controller a heartbeat every second, so that both sides notice failures.

A connection to a node that has frozen or lost power stays open and silent, so a broken connection
is not a signal to rely on. Instead:

- The response lists the engines that have died, and the gateway aborts its requests to them.
- If responses stop, the gateway aborts the requests that are queued at the controller.
- If heartbeats stop, the controller takes the gateway for dead and cancels its queued requests.

The heartbeat also carries the gateway's request metrics.
"""

import asyncio
import secrets
from contextlib import suppress

from fma_ray.errors import FmaError
from fma_ray.gateway.inflight import CONTROLLER, InFlightTracker
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.request_metrics import RequestMetrics
from fma_ray.tasks import HeartbeatTimer

CONTROLLER_TIMEOUT_S = 60
_INTERVAL_S = 1.0


class Heartbeat:
    """Sends one gateway's heartbeats, and aborts requests whose upstream is dead."""

    def __init__(self, routing_api: RoutingApi, in_flight: InFlightTracker) -> None:
        self.gateway_id = secrets.token_hex(4)
        self.metrics = RequestMetrics()  # What has been served since the last heartbeat.
        self._routing_api = routing_api
        self._in_flight = in_flight
        self._controller_timer = HeartbeatTimer()

    async def run(self) -> None:
        """Send heartbeats and watch for their responses, until cancelled."""
        await asyncio.gather(self._send_periodically(), self._watch_controller())

    async def send(self) -> None:
        """Send one heartbeat, and abort the requests to the engines that it reports dead."""
        metrics = self.metrics
        self.metrics = RequestMetrics()
        engines = self._in_flight.engines
        dead_engines = await self._routing_api.heartbeat(self.gateway_id, metrics, engines)
        self._in_flight.abort(dead_engines)
        self._controller_timer.reset()

    async def _send_periodically(self) -> None:
        while True:
            with suppress(FmaError):
                await self.send()
            await asyncio.sleep(_INTERVAL_S)

    async def _watch_controller(self) -> None:
        while True:
            await self._controller_timer.wait_expired(CONTROLLER_TIMEOUT_S)
            self._in_flight.abort([CONTROLLER])
