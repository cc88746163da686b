"""This is where the controller notices a dead gateway: its heartbeats stop.

A gateway sends a heartbeat every second. When a gateway dies, its clients' connections are lost,
but Ray does not cancel the calls that it had open. Without this check, its queued requests would
still wake models and preempt others, for clients that have gone.
"""

from collections.abc import Callable

from fma_ray.tasks import HeartbeatTimer, Tasks

GATEWAY_TIMEOUT_S = 10


class HeartbeatMonitor:
    """Calls `on_dead` with a gateway's id after GATEWAY_TIMEOUT_S without a heartbeat from it.

    A gateway that had only stalled is watched again from its next heartbeat.
    """

    def __init__(self, on_dead: Callable[[str], None], tasks: Tasks) -> None:
        self._on_dead = on_dead
        self._tasks = tasks
        self._timers: dict[str, HeartbeatTimer] = {}  # By gateway.

    def record_heartbeat(self, gateway: str) -> None:
        if gateway not in self._timers:
            self._timers[gateway] = HeartbeatTimer()
            self._tasks.spawn(self._watch(gateway))
        self._timers[gateway].reset()

    async def _watch(self, gateway: str) -> None:
        await self._timers[gateway].wait_expired(GATEWAY_TIMEOUT_S)
        del self._timers[gateway]
        self._on_dead(gateway)
