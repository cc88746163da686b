"""Two other ways to share GPUs, simulated. Models are dealt out evenly, and stay on their GPU.

They pay the same costs as the scheduler does, begin preloaded as it does, and evict by LRU.
"""

from collections import deque
from collections.abc import Callable, Sequence

from fma_ray.simulation.simulator import Hardware
from fma_ray.simulation.workload import Request


class Gpu:
    def __init__(self, models: Sequence[str], hardware: Hardware, sleepers: int) -> None:
        self._hardware, self._room = hardware, sleepers + 1
        self._resident = list(reversed(models[: self._room]))  # Least recently used first.
        self.awake: str | None = None
        self.ready_at_s = 0.0
        self.idle_at_s = 0.0

    def switch_to(self, request: Request) -> None:
        """Once the awake model's requests have ended."""
        costs = self._hardware
        cost_s = costs.sleep_s if self.awake else 0.0
        if request.model in self._resident:
            self._resident.remove(request.model)
            cost_s += costs.wake_s
        else:
            cost_s += costs.start_s
        self._resident = [*self._resident, request.model][-self._room :]
        self.awake, self.ready_at_s = request.model, max(self.idle_at_s, request.at_s) + cost_s

    def serve(self, request: Request) -> float:
        """Return its wait."""
        begins_s = max(self.ready_at_s, request.at_s)
        self.idle_at_s = max(self.idle_at_s, begins_s + request.duration_s)
        return begins_s - request.at_s


def arrival_order(gpu: Gpu, requests: Sequence[Request]) -> list[float]:
    """No request passes another. Neighbours in the queue for one model run together."""
    waits = []
    for request in requests:
        if request.model != gpu.awake:
            gpu.switch_to(request)
        waits.append(gpu.serve(request))
    return waits


def until_idle(gpu: Gpu, requests: Sequence[Request]) -> list[float]:
    """The awake model keeps the GPU until it is idle. Then the oldest waiter's model has it."""
    coming, waits = deque(requests), []
    queues: dict[str, list[Request]] = {}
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
    rule: Callable[[Gpu, Sequence[Request]], list[float]],
    models: Sequence[str],
    requests: Sequence[Request],
    hardware: Hardware,
    sleepers: int,
) -> list[float]:
    waits = []
    for index in range(hardware.gpus):
        own = models[index :: hardware.gpus]
        waits += rule(Gpu(own, hardware, sleepers), [r for r in requests if r.model in own])
    return sorted(waits)
