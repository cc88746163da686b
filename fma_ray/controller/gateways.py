"""The gateways that report. One that falls silent has taken its clients along."""

from collections.abc import Callable

from fma_ray.tasks import Silence, Tasks

SILENCE_S = 10


class Gateways:
    def __init__(self, tasks: Tasks, on_loss: Callable[[str], None]) -> None:
        self._tasks, self._on_loss = tasks, on_loss
        self._silences: dict[str, Silence] = {}

    def heard(self, gateway: str) -> None:
        if gateway not in self._silences:
            self._silences[gateway] = Silence()
            self._tasks.spawn(self._watch(gateway))
        self._silences[gateway].end()

    async def _watch(self, gateway: str) -> None:
        await self._silences[gateway].lasts(SILENCE_S)
        del self._silences[gateway]
        self._on_loss(gateway)
