"""Two simpler ways to share GPUs, simulated as baselines for the scheduler.

Models are spread evenly, and each stays on its GPU. The baselines pay the same costs as the
scheduler, begin preloaded as it does, and evict the least recently used sleeper.
"""

from collections import deque
from collections.abc import Callable, Sequence

from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.workload import SimulatedRequest


class BaselineGpu:
    """One simulated GPU, with one awake model and some sleepers."""

    def __init__(self, models: Sequence[str], hardware: SimulatedHardware, sleepers: int) -> None:
        self._hardware, self._room = hardware, sleepers + 1
        self._resident = list(reversed(models[: self._room]))  # Least recently used first.
        self.awake: str | None = None
        self.ready_at_s = 0.0
        self.idle_at_s = 0.0

    def switch_to(self, request: SimulatedRequest) -> None:
        """Switch to the request's model, once the awake model's requests have ended."""
        costs = self._hardware
        cost_s = costs.sleep_s(costs.model_bytes) if self.awake else 0.0
        if request.model in self._resident:
            self._resident.remove(request.model)
            cost_s += costs.wake_s(costs.model_bytes)
        else:
            cost_s += costs.start_s
        self._resident = [*self._resident, request.model][-self._room :]
        self.awake, self.ready_at_s = request.model, max(self.idle_at_s, request.at_s) + cost_s

    def serve(self, request: SimulatedRequest) -> float:
        """Run a request on the awake model, and return how long it waited."""
        begins_s = max(self.ready_at_s, request.at_s)
        self.idle_at_s = max(self.idle_at_s, begins_s + request.duration_s)
        return begins_s - request.at_s


def arrival_order(gpu: BaselineGpu, requests: Sequence[SimulatedRequest]) -> list[float]:
    """Return the waits if no request passes another. Neighbours for one model run together."""
    waits = []
    for request in requests:
        if request.model != gpu.awake:
            gpu.switch_to(request)
        waits.append(gpu.serve(request))
    return waits


def until_idle(gpu: BaselineGpu, requests: Sequence[SimulatedRequest]) -> list[float]:
    """Return the waits if a model keeps the GPU until it is idle. The oldest waiter is next."""
    coming, waits = deque(requests), []
    queues: dict[str, list[SimulatedRequest]] = {}
    while coming or queues:
        if coming and (not queues or coming[0].at_s <= gpu.idle_at_s):
            request = coming.popleft()
            if request.model == gpu.awake:
                waits.append(gpu.serve(request))
            else:
                queues.setdefault(request.model, []).append(request)
        else:
            queue = queues.pop(next(iter(queues)))
            gpu.switch_to(queue[0])
            waits += map(gpu.serve, queue)
    return waits


def waits_under(
    rule: Callable[[BaselineGpu, Sequence[SimulatedRequest]], list[float]],
    models: Sequence[str],
    requests: Sequence[SimulatedRequest],
    hardware: SimulatedHardware,
    sleepers: int,
) -> list[float]:
    """Return the sorted waits of all requests, when each GPU follows `rule`."""
    waits = []
    for index in range(hardware.gpus):
        own = models[index :: hardware.gpus]
        waits += rule(BaselineGpu(own, hardware, sleepers), [r for r in requests if r.model in own])
    return sorted(waits)
