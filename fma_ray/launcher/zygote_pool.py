"""A launcher's zygotes, and the fresh process that stands in when there is none."""

import asyncio
import json
import logging
import socket
from collections.abc import AsyncGenerator, Mapping
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from fma_ray import masking
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.processes.log import Log
from fma_ray.processes.zygote import Call, Process, Zygote, ZygoteError
from fma_ray.tasks import Tasks

logger = logging.getLogger(__name__)

# One for vLLM holds about a gigabyte.
MAX_ZYGOTES = 4
_LOAD_TIMEOUT_S = 300


class ZygotePool:
    def __init__(self, log_prefix: Path) -> None:
        self._log_prefix = log_prefix
        self._loaded: dict[RuntimeSpec, Zygote] = {}
        self._fresh: set[Zygote] = set()
        self._unusable: dict[RuntimeSpec, str] = {}
        self._numbers = count()
        self._tasks = Tasks()

    @property
    def notes(self) -> list[str]:
        notes = (self._announce(recipe) for recipe in self._unusable if recipe.fork)
        return list(dict.fromkeys(notes))

    def keep_only(self, recipes: list[RuntimeSpec]) -> None:
        """Engines go on without their zygote. Those that lacked one get another chance."""
        if unneeded := [recipe for recipe in self._loaded if recipe not in recipes]:
            self._unusable.clear()
        for recipe in unneeded:
            self._tasks.spawn(self._loaded.pop(recipe).close())
        self._unusable = {key: why for key, why in self._unusable.items() if key in recipes}
        for recipe in recipes:
            self._prepare(recipe)

    def _prepare(self, recipe: RuntimeSpec) -> None:
        """Begin to load the zygote for `recipe`, unless it is there already or cannot be."""
        zygote = self._loaded.get(recipe)
        if zygote and zygote.loaded and not zygote.running:
            self._tasks.spawn(self._loaded.pop(recipe).close())
        if recipe in self._loaded or recipe in self._unusable:
            return
        if not recipe.fork:
            self._unusable[recipe] = f"engines.{recipe.engine}.fork is false."
        elif len(self._loaded) >= MAX_ZYGOTES:
            self._give_up(recipe, f"{MAX_ZYGOTES} zygotes already serve other engines or `env`s.")
        else:
            self._load(recipe)

    async def warm(self, recipe: RuntimeSpec, log: Log) -> Zygote | None:
        """Return the loaded zygote; or None, having said why in `log`."""
        self._prepare(recipe)
        if (zygote := self._loaded.get(recipe)) and not zygote.loaded:
            log.note(f"Waiting for the {recipe.engine} zygote to import its modules.")
            await self._await_loading(recipe, zygote)
        if recipe in self._unusable:
            log.note(self._announce(recipe))
        return self._loaded.get(recipe)

    async def run_fresh(
        self, recipe: RuntimeSpec, job: Call, sock: socket.socket, log: Log, env: Mapping[str, str]
    ) -> Process:
        """Run `job` in a process that has imported nothing."""
        zygote = Zygote(recipe.interpreter, log)
        self._fresh.add(zygote)
        try:
            process = await zygote.fork(job, sock, log, env)
        except BaseException:
            await self._retire(zygote)
            raise
        # Only now, so that the keeper has a parent to collect it.
        process.ended.add_done_callback(lambda _: self._tasks.spawn(self._retire(zygote)))
        return process

    async def reports(
        self, recipe: RuntimeSpec, job: Call, log: Log, *, forked: bool = False
    ) -> AsyncGenerator[dict[str, Any]]:
        """Run `job`, and yield the lines of JSON that it sends. Closing this ends its process.

        With `forked`, it runs in a fork of the recipe's zygote if that has loaded.
        """
        zygote = self._loaded.get(recipe) if forked else None
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        with closing(writer):
            with theirs:
                if zygote and zygote.loaded and zygote.running:
                    process = await zygote.fork(job, theirs, log)
                else:
                    process = await self.run_fresh(recipe, job, theirs, log, {})
            try:
                async for line in reader:
                    yield json.loads(line)
                ending = await asyncio.shield(process.ended)
                if not log.tail():
                    log.note(f"Its process {ending}.")
            finally:
                process.terminate()

    async def close(self) -> None:
        zygotes = [*self._loaded.values(), *self._fresh]
        self._loaded.clear()
        await asyncio.gather(*(zygote.close() for zygote in zygotes))
        await self._tasks.cancel()

    def _load(self, recipe: RuntimeSpec) -> None:
        path = Path(f"{self._log_prefix}-zygote-{next(self._numbers)}.log")
        log = Log(path, masking.secrets_in(dict(recipe.interpreter.env), ()))
        preload = Call("fma_ray.engines.jobs:preload", {"engine": recipe.import_path})
        try:
            zygote = Zygote(recipe.interpreter, log, preload, check_cuda=recipe.on_gpu)
        except ZygoteError as error:
            self._give_up(recipe, str(error))
        else:
            self._loaded[recipe] = zygote
            self._tasks.spawn(self._await_loading(recipe, zygote))

    async def _await_loading(self, recipe: RuntimeSpec, zygote: Zygote) -> None:
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT_S):
                await zygote.ready()
        except (ZygoteError, TimeoutError) as error:
            if self._loaded.pop(recipe, None):
                self._give_up(recipe, str(error) or f"Its imports took over {_LOAD_TIMEOUT_S} s.")
                await zygote.close()

    async def _retire(self, zygote: Zygote) -> None:
        await zygote.close()
        self._fresh.discard(zygote)

    def _give_up(self, recipe: RuntimeSpec, reason: str) -> None:
        self._unusable[recipe] = reason
        logger.warning("%s", self._announce(recipe))

    def _announce(self, recipe: RuntimeSpec) -> str:
        reason = self._unusable[recipe]
        return f"Without a zygote, {recipe.engine} starts cold, as a fresh process. {reason}"
