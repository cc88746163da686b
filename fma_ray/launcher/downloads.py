"""Getting weights onto the node, in a process of their own, so that a stall can be ended."""

import asyncio
import json
import socket

from fma_ray.config import ModelConfig
from fma_ray.errors import FmaError
from fma_ray.launcher.recipes import Recipe
from fma_ray.launcher.zygotes import Zygotes
from fma_ray.processes.log import Log
from fma_ray.processes.zygote import Call, ZygoteError
from fma_ray.units import format_seconds


class Downloads:
    def __init__(self, zygotes: Zygotes) -> None:
        self._zygotes = zygotes
        self._deadlines: dict[str, asyncio.Timeout] = {}
        self.progress: dict[str, tuple[int, int]] = {}

    async def fetch(self, name: str, config: ModelConfig, recipe: Recipe, log: Log) -> str:
        """Return where the model is. It may take any time, but may not stall for start_timeout."""
        arguments = {"engine": recipe.import_path, "model": config.model, "args": config.args}
        job = Call("fma_ray.engines.jobs:fetch", arguments)
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        self.progress[name] = (0, 0)
        process = None
        try:
            async with asyncio.timeout(config.start_timeout) as deadline:
                self._deadlines[name] = deadline
                with theirs:
                    process = await self._zygotes.run_fresh(recipe, job, theirs, log, {})
                async for line in reader:
                    report = json.loads(line)
                    if "location" in report:
                        return str(report["location"])
                    progress = tuple(report["progress"])
                    if name in self._deadlines and progress != self.progress.get(name):
                        self.progress[name] = progress
                        now = asyncio.get_running_loop().time()
                        deadline.reschedule(now + config.start_timeout)
                ending = await asyncio.shield(process.ended)
                cause = log.postmortem() or f"The download {ending}."
        except TimeoutError:
            stalled = f"The download made no progress for {format_seconds(config.start_timeout)}."
            cause = stalled if name in self._deadlines else "The download was stopped."
        except ZygoteError as error:
            cause = str(error)
        finally:
            self.progress.pop(name, None)
            self._deadlines.pop(name, None)
            writer.close()
            if process:
                process.terminate()
        raise FmaError("engine_start_failed", f"{name} cannot start. {cause}")

    def abandon(self, name: str) -> None:
        if (deadline := self._deadlines.pop(name, None)) and not deadline.expired():
            deadline.reschedule(0)
