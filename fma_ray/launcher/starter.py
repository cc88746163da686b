"""This module starts engines, and repeats a start that another process on the GPU has disturbed.

An engine such as vLLM sizes its KV cache by measuring the GPU's free memory. If an awake neighbour
takes or frees memory just then, the engine fails, or takes more than its share. Neither is the
model's fault, so the start is repeated before the scheduler hears of any failure.
"""

import asyncio
from contextlib import AsyncExitStack, suppress

import aiohttp

from fma_ray.capacity.policies import capacity_of
from fma_ray.config.schema import Budgets
from fma_ray.errors import FmaError
from fma_ray.launcher.adapter_sender import AdaptersOf
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.engine_plan import EnginePlan
from fma_ray.launcher.engine_table import EngineTable
from fma_ray.launcher.fetcher import Fetcher
from fma_ray.launcher.locks import OperationLocks
from fma_ray.launcher.log_store import LogStore
from fma_ray.launcher.memory.sizing import KvCacheSizer
from fma_ray.launcher.profiling import may_release_devices
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.launcher.stats import StatsFeed
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes.log import ProcessLog
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.revision import Revision
from fma_ray.protocol.shares import Device, Share

_RETRY_DELAYS_S = (0.5, 2.0)  # There is one retry for each delay.


class EngineStarter:
    """Starts the engines of one launcher, which listen on `address`."""

    def __init__(
        self,
        *,
        engines: EngineTable,
        locks: OperationLocks,
        stats: StatsFeed,
        fetcher: Fetcher,
        sizer: KvCacheSizer,
        runtimes: RuntimeResolver,
        zygotes: ZygotePool,
        logs: LogStore,
        adapters_of: AdaptersOf,
        budgets: Budgets,
        session: aiohttp.ClientSession,
        address: str,
    ) -> None:
        self._engines = engines
        self._locks = locks
        self._stats = stats
        self._fetcher = fetcher
        self._sizer = sizer
        self._runtimes = runtimes
        self._zygotes = zygotes
        self._logs = logs
        self._adapters_of = adapters_of
        self._budgets = budgets
        self._session = session
        self._address = address

    async def start(
        self, engine_id: str, revision: Revision, devices: list[Device], share: Share
    ) -> tuple[EngineHandle, StartKind]:
        """Start an engine of a revision that has been fetched. A failure leaves no process."""
        plan = self._plan(engine_id, revision, devices, share)
        async with self._locks.hold_engine(engine_id):
            return await self._start(plan)

    async def _start(self, plan: EnginePlan) -> tuple[EngineHandle, StartKind]:
        log = self._logs.create(plan.revision, plan.engine_id)
        engine = self._add_engine(plan, log)
        delays_s = list(_RETRY_DELAYS_S)
        try:
            async with self._locks.hold_starts(plan.devices), AsyncExitStack() as devices_held:
                await devices_held.enter_async_context(self._locks.hold_devices(plan.devices))
                async with self._fetcher.verifying_files(plan.revision, plan.fetched):
                    while True:
                        log_offset = log.end_offset
                        try:
                            start_kind = await self._attempt(engine, log_offset, devices_held)
                            break
                        except FmaError:
                            if not (delays_s and _is_worth_retrying(engine, log.text(log_offset))):
                                raise
                        log.note("Another process changed its GPU memory meanwhile. Trying again.")
                        # The next attempt is added before the wait, so that a stop can abort it.
                        engine = self._add_engine(plan, log)
                        await asyncio.sleep(delays_s.pop(0))
        except BaseException:
            self._sizer.record_failure(engine.id)
            await self._engines.end(engine)
            raise
        self._sizer.record_start(
            plan, log.text(log_offset), neighbours_changed=engine.memory.neighbours_changed
        )
        self._engines.watch(engine)
        return engine, start_kind

    async def _attempt(
        self, engine: EngineHandle, log_offset: int, devices_held: AsyncExitStack
    ) -> StartKind:
        """Start the engine once, and release its devices as early as that is safe."""

        async def release_devices() -> None:
            with suppress(FmaError):  # NVML cannot read a GPU, which the start itself reports.
                if await may_release_devices(engine, log_offset, self._engines.all()):
                    engine.has_released_devices = True
                    await devices_held.aclose()
                    self._stats.publish_profiled(engine.id)

        releasing = asyncio.create_task(release_devices())
        try:
            return await engine.start(self._zygotes, self._sizer)
        finally:
            releasing.cancel()

    def _plan(
        self, engine_id: str, revision: Revision, devices: list[Device], share: Share
    ) -> EnginePlan:
        # An engine's devices are all of one kind, so the first stands for them all.
        return EnginePlan(
            engine_id=engine_id,
            revision=revision,
            fetched=self._fetcher.get(revision),
            driver=self._runtimes.driver(revision.config),
            runtime=self._runtimes.for_model(revision.config, devices[0]),
            devices=devices,
            share=share,
            share_bytes=capacity_of(devices[0], self._budgets).share_bytes(share),
        )

    def _add_engine(self, plan: EnginePlan, log: ProcessLog) -> EngineHandle:
        engine = EngineHandle(plan, log, self._session, self._address, self._adapters_of)
        self._engines.add(engine)
        return engine


def _is_worth_retrying(engine: EngineHandle, log_text: str) -> bool:
    """Return whether a start that is still wanted failed because of another process on its GPU."""
    # Without its devices, a second attempt could not profile undisturbed.
    if engine.is_start_aborted or engine.has_released_devices:
        return False
    return engine.memory.took_neighbours_memory or engine.plan.driver.was_disturbed(log_text)
