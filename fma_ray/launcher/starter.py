"""This module starts engines, and repeats a start whose failure was not the model's fault.

An engine such as vLLM sizes its KV cache by measuring the GPU's free memory. If an awake neighbour
takes or frees memory just then, the engine fails, or takes more than its share. On a CPU it is told
a size, which rests on an estimate and may be too small. In both cases the start is repeated before
the scheduler hears of any failure. Only the controller can mend a share of a GPU that is too small.
"""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import aiohttp

from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.capacity.policies import capacity_of
from fma_ray.config.schema import Budgets
from fma_ray.errors import FmaError
from fma_ray.launcher import start_results
from fma_ray.launcher.adapter_sender import AdaptersOf
from fma_ray.launcher.engine import EngineHandle
from fma_ray.launcher.engine_plan import EnginePlan
from fma_ray.launcher.engine_table import EngineTable
from fma_ray.launcher.fetcher import Fetcher
from fma_ray.launcher.locks import OperationLocks
from fma_ray.launcher.log_store import LogStore
from fma_ray.launcher.memory.share_fit import ShareFit
from fma_ray.launcher.memory.sizing import KvCacheSizer
from fma_ray.launcher.profiling import may_release_devices
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.launcher.stats import StatsFeed
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes.log import ProcessLog
from fma_ray.protocol.engine import StartKind
from fma_ray.protocol.launcher import EngineStarted
from fma_ray.protocol.profile import ModelProfile, ShareTooSmall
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
        pools: Iterable[DevicePool],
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
        self._pools = {pool.capacity: pool for pool in pools}
        self._session = session
        self._address = address

    async def start(
        self,
        engine_id: str,
        revision: Revision,
        devices: list[Device],
        share: Share,
        planned: ModelProfile | None,
    ) -> EngineStarted | ShareTooSmall:
        """Start an engine of a revision that has been fetched. A failure leaves no process."""
        plan = self._plan(engine_id, revision, devices, share, planned)
        async with self._locks.hold_engine(engine_id):
            return await self._start(plan)

    async def _start(self, plan: EnginePlan) -> EngineStarted | ShareTooSmall:
        log = self._logs.create(plan.revision, plan.engine_id)
        engine = self._add_engine(plan, log)
        delays_s = list(_RETRY_DELAYS_S)
        log_offset = log.end_offset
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
                            retry = delays_s and _plan_retry(engine, log.text(log_offset))
                            if not retry:
                                raise
                        # The next attempt is added before the wait, so that a stop can abort it.
                        engine = self._add_engine(retry, log)
                        await asyncio.sleep(delays_s.pop(0))
        except BaseException as error:
            self._sizer.record_failure(engine.id)
            too_small = start_results.share_too_small(engine, error, log.text(log_offset))
            await self._engines.end(engine)
            if too_small:
                return too_small
            raise
        return self._finish(engine, start_kind, log.text(log_offset))

    def _finish(self, engine: EngineHandle, start_kind: StartKind, log_text: str) -> EngineStarted:
        """Record what the start has measured, and begin to watch the engine."""
        plan, memory = engine.plan, engine.memory
        self._sizer.record_start(plan, log_text, neighbours_changed=memory.neighbours_changed)
        engine.measurement = start_results.measurement(engine, log_text)
        self._engines.watch(engine)
        return EngineStarted(
            route=engine.route,
            start=start_kind,
            memory=memory.sleeper_memory,
            group=engine.group,
            measurement=engine.measurement,
        )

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
            start_kind = await engine.start(self._zygotes, self._sizer)
        finally:
            releasing.cancel()
        if cause := start_results.why_share_is_too_small(engine, engine.log.text(log_offset)):
            await engine.end()
            sentence = f"Model '{engine.model}' failed to start: {cause}."
            raise engine.record_failure("engine_start_failed", sentence)
        return start_kind

    def _plan(
        self,
        engine_id: str,
        revision: Revision,
        devices: list[Device],
        share: Share,
        planned: ModelProfile | None,
    ) -> EnginePlan:
        # An engine's devices are all of one kind, so the first stands for them all.
        capacity = capacity_of(devices[0], self._budgets)
        fetched = self._fetcher.get(revision)
        is_automatic = revision.config.has_auto_share
        if not (is_automatic and planned and planned.weight_bytes):
            planned = fetched.profile
        return EnginePlan(
            engine_id=engine_id,
            revision=revision,
            fetched=fetched,
            driver=self._runtimes.driver(revision.config),
            runtime=self._runtimes.for_model(revision.config, devices[0]),
            devices=devices,
            share=share,
            share_bytes=capacity.share_bytes(share),
            fit=ShareFit(
                estimate=fetched.profile,
                profile=replace(
                    fetched.profile,
                    weight_bytes=planned.weight_bytes,
                    overhead_bytes=planned.overhead_bytes,
                ),
                share=share,
                is_automatic=is_automatic,
                pool=self._pools[capacity],
                cache_factor=self._sizer.cache_factor(revision.key),
            ),
        )

    def _add_engine(self, plan: EnginePlan, log: ProcessLog) -> EngineHandle:
        engine = EngineHandle(plan, log, self._session, self._address, self._adapters_of)
        self._engines.add(engine)
        return engine


def _plan_retry(engine: EngineHandle, log_text: str) -> EnginePlan | None:
    """Return the plan for another attempt, and log why. Return None if none could succeed."""
    plan = engine.plan
    if engine.is_start_aborted:
        return None
    if _was_disturbed(engine, log_text):
        engine.log.note("Another process changed its GPU memory meanwhile. Trying again.")
        return plan
    if plan.devices[0].kind == "cpu" and plan.driver.lacked_memory(log_text):
        larger = replace(plan, fit=replace(plan.fit, cache_factor=2 * plan.fit.cache_factor))
        if larger.spec != plan.spec:  # Otherwise fma-ray does not choose the cache's size.
            engine.log.note("Trying again with twice as large a KV cache.")
            return larger
    return None


def _was_disturbed(engine: EngineHandle, log_text: str) -> bool:
    """Return whether a start failed because of another process on its GPU, and can be repeated."""
    # Without its devices, a second attempt could not profile undisturbed.
    if engine.has_released_devices:
        return False
    return engine.memory.took_neighbours_memory or engine.plan.driver.was_disturbed(log_text)
