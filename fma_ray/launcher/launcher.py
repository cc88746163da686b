"""The launcher: it does what the controller says, and holds the truth about its engines."""

import asyncio
import secrets
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp

from fma_ray.capacity.policies import capacity_of
from fma_ray.config import Config, ModelConfig
from fma_ray.errors import FmaError
from fma_ray.launcher import node
from fma_ray.launcher.checks import run_checks
from fma_ray.launcher.downloads import Downloads
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.fetcher import Fetcher
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.launcher.logs import Logs, secrets_of
from fma_ray.launcher.readings import Readings
from fma_ray.launcher.runtime import RuntimeResolver, RuntimeSpec
from fma_ray.launcher.scale import read_gpus
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes.log import Log
from fma_ray.protocol.engine import EngineState, EngineStats, StartKind, WakeDeferred
from fma_ray.protocol.engine_http import KEEP_ALIVE_S
from fma_ray.protocol.launcher import (
    EngineExit,
    FileInspection,
    LauncherDetails,
    LauncherInventory,
    LogChunk,
    ModelCheck,
    ModelCheckResult,
    NodeInfo,
)
from fma_ray.protocol.memory import SleeperMemory, Tier
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId
from fma_ray.protocol.routing import Route
from fma_ray.protocol.shares import Device, Share
from fma_ray.tasks import Tasks, until

WEIGH_INTERVAL_S = 30.0
# Before each repeat of a start that an awake neighbour has disturbed.
_RETRY_PAUSES_S = (0.5, 2.0)


@dataclass(frozen=True, kw_only=True)
class EngineSummary:
    """Which model an engine serves, in which state and on which devices."""

    model: str
    state: EngineState
    devices: tuple[Device, ...]


class Launcher:
    """Create it inside a running event loop.

    Engines listen on `address`, inherit `env`, and find relative paths from `directory`.
    """

    def __init__(
        self,
        config: Config,
        devices: list[Device],
        *,
        address: str,
        env: Mapping[str, str],
        log_folder: Path,
        directory: Path | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._notes = notes
        self._devices = {device.id: device for device in devices}
        self._address = address
        self._site = NodeInfo.from_env(env)
        self._budgets = config.budgets
        self._machine = node.describe(devices)
        self._image_folder = node.image_folder(env)
        self._free_disk_bytes = node.free_disk_bytes(self._image_folder)
        self._recipes = RuntimeResolver(config.engines, devices, self._machine, env, directory)
        self._zygotes = ZygotePool(log_folder / f"fma-{secrets.token_hex(3)}")
        self._downloads = Downloads(self._zygotes)
        self._logs, self._env = Logs(log_folder), env
        self._files = LocalFiles(directory or Path.cwd(), env)
        self._fetcher = Fetcher(
            self._files, self._downloads, self._recipes, self._machine, self._budgets
        )
        self._engines: dict[str, EngineHandle] = {}
        # The controller orders one operation per device, but a new one may not know of the last.
        self._locks = {device: asyncio.Lock() for device in devices}
        # By model. Its engines store their weights in turn, so that the second finds the first's.
        self._storing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._readings = Readings()
        self._exits: deque[EngineExit] = deque(maxlen=1000)
        self._culprits: deque[tuple[str, str]] = deque(maxlen=1000)  # An engine, and a request.
        self._exited = asyncio.Event()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S / 2),
            timeout=aiohttp.ClientTimeout(),
        )
        self._tasks = Tasks()
        self._tasks.spawn(self._weigh_sleepers())

    async def configure(self, revisions: Sequence[Revision]) -> None:
        """Load the zygotes that these need, and let go of what only others did."""
        kinds = {device.name: device for device in self._devices.values()}.values()
        recipes = (self._recipes.for_model(r.config, d) for d in kinds for r in revisions)
        self._zygotes.keep_only(list(dict.fromkeys(recipes)))
        current = {revision.key: revision.config for revision in revisions}
        self._fetcher.keep_only(current)
        for engine in self._engines.values():
            engine.hang_timeout_s = current.get(engine.revision.key, engine.config).hang_timeout
        self._logs.keep_only({r.name for r in revisions} | {e.name for e in self._engines.values()})

    async def inventory(self) -> LauncherInventory:
        """List the engines, once the operations under way have ended."""
        async with self._holding(self._locks):
            for storing in list(self._storing.values()):
                async with storing:
                    pass
            held = [(engine.route, engine.as_found()) for engine in self._engines.values()]
        return LauncherInventory(
            devices=list(self._devices.values()),
            engines=held,
            exits_so_far=self._exit_count,
            host_memory_bytes=self._machine.memory_bytes,
            node_info=self._site,
            free_disk_bytes=self._free_disk_bytes,
            weights={engine.revision.key: engine.weights for engine in self._engines.values()},
        )

    async def inspect(self, models: Mapping[str, ModelConfig]) -> dict[str, FileInspection]:
        """Describe these models' files as they are on this node now."""

        def inspect_all() -> dict[str, FileInspection]:
            return {n: self._files.inspect(m, self._recipes.driver(m)) for n, m in models.items()}

        return await asyncio.to_thread(inspect_all)

    async def check(self, checks: Mapping[str, ModelCheck]) -> dict[str, ModelCheckResult]:
        return await run_checks(checks, self._any_recipe, self._zygotes)

    async def fetch(self, revision: Revision, wanted: WeightsId | None) -> tuple[WeightsId, int]:
        """Get the weights that `wanted` names, or else the latest.

        Return which they are, and the least that they take on GPUs, or 0.
        """
        log_id = f"download-{secrets.token_hex(3)}"
        recipe, log = self._any_recipe(revision.config), self._new_log(revision, log_id)
        try:
            fetched = await self._fetcher.fetch(revision, wanted, recipe, log)
        finally:
            self._logs.end(revision.name, log_id)
        return fetched.weights, fetched.sizing.weight_bytes

    async def cancel_fetch(self, key: RevisionKey) -> None:
        self._fetcher.abandon(key)

    async def start(
        self, engine_id: str, revision: Revision, device_ids: Sequence[str], share: Share
    ) -> tuple[Route, StartKind, SleeperMemory]:
        """Start a fetched model. Return its route, `warm` or `cold`, and its memory as foreseen."""
        devices, model = [self._devices[device_id] for device_id in device_ids], revision.config
        fetched, log = self._fetcher.get(revision), self._new_log(revision, engine_id)
        recipe, driver = self._recipes.for_model(model, devices[0]), self._recipes.driver(model)
        sizing = fetched.sizing
        describe = partial(sizing.describe, engine_id, share)
        share_bytes = capacity_of(devices[0], self._budgets).share_bytes(share)

        def register() -> EngineHandle:
            place = (share, devices, log, self._session, self._address)
            handle = EngineHandle(engine_id, revision, fetched.weights, driver, *place)
            self._engines[engine_id] = handle
            return handle

        engine, pauses_s = register(), list(_RETRY_PAUSES_S)
        try:
            # Held throughout, so that no inventory sees it half done.
            async with self._holding(devices), self._fetcher.loading(revision, fetched):
                while True:
                    _, log_offset = log.read()
                    try:
                        how = await engine.start(
                            self._zygotes, recipe, describe, sizing.weight_bytes, share_bytes
                        )
                        break
                    except FmaError:
                        disturbed = driver.was_disturbed(log.read(log_offset)[0])
                        disturbed |= engine.scale.took_neighbours_memory(share_bytes)
                        if engine.aborted or not (disturbed and pauses_s):
                            raise
                    log.note("A neighbour's memory changed while it was measured. Trying again.")
                    engine = register()
                    await asyncio.sleep(pauses_s.pop(0))
        except BaseException:
            sizing.forget(engine_id)
            await self._remove(engine)
            raise
        sizing.learn(engine_id, log.read(log_offset)[0], disturbed=engine.scale.neighbours_changed)
        self._tasks.spawn(self._watch(engine))
        return engine.route, how, engine.scale.memory

    async def close_gate(self, engine_id: str, tickets: int) -> None:
        await self._engine(engine_id).close_gate(tickets)

    async def reopen(self, engine_id: str) -> None:
        await self._engine(engine_id).reopen()

    async def sleep(
        self, engine_id: str, tickets: int, grace_s: float, timeout_s: float, tier: Tier
    ) -> SleeperMemory:
        """Drain and sleep. `tier` is for its image, if it has yet to make one."""
        engine = self._engine(engine_id)
        async with self._holding(engine.devices):
            if engine.state is not EngineState.ASLEEP:
                await engine.drain(tickets, grace_s, timeout_s)
                if engine.scale.image and engine.scale.image.tier is Tier.DEVICE:
                    await self._store(engine, tier)
                await engine.sleep()
        self._readings.amend(engine_id, memory=engine.scale.memory)
        return engine.scale.memory

    async def move_image(self, engine_id: str, tier: Tier) -> SleeperMemory:
        """Move a sleeper's image. That touches no GPU memory, so it holds no device."""
        engine = self._engine(engine_id)
        await self._store(engine, tier)
        return engine.scale.memory

    async def wake(self, engine_id: str) -> WakeDeferred | None:
        """Wake it, unless other sleepers on its GPUs have changed or too little memory is free."""
        engine = self._engine(engine_id)
        async with self._holding(engine.devices):
            free = await read_gpus(engine.devices)
            changed = [e for e in self._sleepers() if e.scale.weigh_sleeper(free)] if free else []
            for sleeper in changed:
                self._readings.update(sleeper.route.engine, memory=sleeper.scale.memory)
            grown = {sleeper.route.engine: sleeper.scale.memory for sleeper in changed}
            if grown.keys() - {engine_id}:
                return WakeDeferred(engine_id, grown)
            if engine.state is EngineState.ASLEEP:
                if lacking_bytes := engine.scale.lacking_bytes(free):
                    return WakeDeferred(engine_id, grown, lacking_bytes)
                await engine.wake()
        return None

    async def stop(self, engine_id: str, tickets: int, grace_s: float, timeout_s: float) -> None:
        if not (engine := self._engines.get(engine_id)):
            return
        engine.abort_start()
        async with self._holding(engine.devices):
            if engine.state in (EngineState.AWAKE, EngineState.DRAINING):
                with suppress(FmaError):
                    await engine.drain(tickets, grace_s, timeout_s)
            await self._remove(engine)

    async def stats(self, after: int) -> tuple[int, list[EngineStats]]:
        """Wait a while for engines' figures to change. Return them, and what to pass next time."""
        return await self._readings.after(after)

    async def exits(self, after: int) -> list[EngineExit]:
        """Wait for engines to end by themselves."""
        await until(self._exited, lambda: self._exit_count > after)
        return [entry for entry in self._exits if entry.number > after]

    async def crashing_request(self, engine_id: str) -> str | None:
        """Return the id of the request that the engine crashed on, if it has done so."""
        if engine := self._engines.get(engine_id):
            await engine.await_answer_or_end()
            return (
                engine.crashing_request()
                if engine.process and engine.process.ended.done()
                else None
            )
        return dict(self._culprits).get(engine_id)

    async def details(self) -> LauncherDetails:
        engines = dict(self._engines)
        found = await asyncio.gather(*(engine.detail() for engine in engines.values()))
        by_id = dict(zip(engines, found, strict=True))
        fallbacks = dict.fromkeys(note for engine in engines.values() for note in engine.notes)
        notes = [*self._notes, *self._zygotes.notes, *fallbacks]
        downloads = {name: progress for (name, _), progress in self._downloads.progress.items()}
        return LauncherDetails(by_id, downloads, notes)

    def engine_summaries(self) -> list[EngineSummary]:
        """List the engines as they are at this moment, without asking them anything."""
        return [
            EngineSummary(model=engine.name, state=engine.state, devices=tuple(engine.devices))
            for engine in self._engines.values()
        ]

    async def logs(self, name: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        return self._logs.read(name, offsets)

    async def close(self) -> None:
        """End every process now, without draining."""
        for engine in self._engines.values():
            engine.abort_start()
        await asyncio.gather(*map(self._remove, list(self._engines.values())))
        await self._zygotes.close()
        await self._tasks.cancel()
        await self._session.close()

    @property
    def _exit_count(self) -> int:
        return self._exits[-1].number if self._exits else 0

    def _engine(self, engine_id: str) -> EngineHandle:
        if engine_id not in self._engines:
            raise FmaError("engine_failed", f"The engine {engine_id} has ended.")
        return self._engines[engine_id]

    def _any_recipe(self, model: ModelConfig) -> RuntimeSpec:
        """For work that uses no device."""
        return self._recipes.for_model(model, next(iter(self._devices.values())))

    async def _store(self, engine: EngineHandle, tier: Tier) -> None:
        async with self._storing[engine.name]:
            await engine.store(tier, self._image_folder)

    def _new_log(self, revision: Revision, log_id: str) -> Log:
        return self._logs.new(revision.name, log_id, secrets_of(revision.config, self._env))

    def _sleepers(self) -> list[EngineHandle]:
        return [engine for engine in self._engines.values() if engine.state is EngineState.ASLEEP]

    @asynccontextmanager
    async def _holding(self, devices: Iterable[Device]) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            for device in sorted(devices, key=lambda device: device.id):  # One order: no deadlock.
                await held.enter_async_context(self._locks[device])
            yield

    async def _remove(self, engine: EngineHandle) -> None:
        await engine.end()
        if self._engines.get(engine.route.engine) is engine:
            del self._engines[engine.route.engine]
            self._logs.end(engine.name, engine.route.engine)

    async def _watch(self, engine: EngineHandle) -> None:
        assert engine.process is not None
        engine_id = engine.route.engine
        following = self._tasks.spawn(engine.follow_load(partial(self._readings.update, engine_id)))
        guarding = self._tasks.spawn(engine.guard())
        ending = await asyncio.shield(engine.process.ended)
        following.cancel()
        guarding.cancel()
        self._engines.pop(engine_id, None)
        self._readings.forget(engine_id)
        if crashing_request := engine.crashing_request():
            self._culprits.append((engine_id, crashing_request))
        if not engine.expected_to_end:
            error = engine.failure("engine_failed", engine.verdict or ending)
            number = self._exit_count + 1
            self._exits.append(
                EngineExit(
                    number=number, engine=engine_id, error=error, by_request=bool(crashing_request)
                )
            )
            self._exited.set()
        self._logs.end(engine.name, engine_id)

    async def _weigh_sleepers(self) -> None:
        """A sleeper that leaks would otherwise be noticed only at its device's next wake."""
        while True:
            await asyncio.sleep(WEIGH_INTERVAL_S)
            for engine in self._sleepers():
                assert engine.process is not None
                await engine.scale.weigh_on_host(engine.process)
                if not any(self._locks[device].locked() for device in engine.devices):
                    with suppress(FmaError):
                        async with self._holding(engine.devices):
                            if engine.state is EngineState.ASLEEP:
                                engine.scale.weigh_sleeper(await read_gpus(engine.devices))
                if engine.route.engine in self._engines:
                    self._readings.update(engine.route.engine, memory=engine.scale.memory)
