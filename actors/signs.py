"""What Ray's dashboard says about a launcher's engines.

The dashboard reads an actor's `__repr__` only once. But it shows the actor's log, and the names of
its running tasks. So each engine has a sign: a call that is named for its state, and that stays
open for as long as that is true.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from fma_ray.launcher.engine import EngineHandle
from fma_ray.protocol.shares import Device

logger = logging.getLogger("fma_ray.actors")

# Engines are looked at, rather than heard from, so that a switch does no work for this.
_LOOK_INTERVAL_S = 4.0  # As often as the dashboard asks.


def device_names(devices: Sequence[Device]) -> str:
    return f"{devices[0].kind.upper()} {', '.join(str(device.index) for device in devices)}"


class Signs:
    def __init__(self) -> None:
        self._up: dict[str, asyncio.Event] = {}  # By text. Each is set when it is taken down.

    async def follow(self, engines: Callable[[], Collection[EngineHandle]], method: Any) -> None:
        """`method` is the Ray method of this very actor that calls `hold`."""
        while True:
            await asyncio.sleep(_LOOK_INTERVAL_S)
            # Ray makes a label for its metrics from a task's name, so this has no engine's id.
            texts = {f"{e.name}: {e.state} on {device_names(e.devices)}" for e in engines()}
            if texts == self._up.keys():
                continue
            logger.info("Engines: %s.", "; ".join(sorted(texts)) or "none")
            for text in self._up.keys() - texts:
                self._up.pop(text).set()
            for text in texts - self._up.keys():
                self._up[text] = asyncio.Event()
                method.options(name=text, enable_task_events=True).remote(text)
                await asyncio.sleep(0)  # A switch waits for one of these at most.

    async def hold(self, text: str) -> None:
        if taken_down := self._up.get(text):
            await taken_down.wait()
