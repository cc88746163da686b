"""This module takes one engine through its transitions: start, drain, store, sleep, wake and end.

Each runs as a `transition`, so one that fails ends the engine. `swapper` has the steps of a swap.
"""

import asyncio
import math
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import aiohttp

from fma_ray import ports
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import EngineInfo
from fma_ray.engines.gate import GateSecrets
from fma_ray.engines.in_flight_record import InFlightReader
from fma_ray.errors import FmaError, log_hint
from fma_ray.launcher.adapter_sender import AdapterSender, AdaptersOf
from fma_ray.launcher.engine_client import EngineHttpClient
from fma_ray.launcher.engine_plan import EnginePlan
from fma_ray.launcher.health import HealthMonitor
from fma_ray.launcher.memory.sizing import KvCacheSizer
from fma_ray.launcher.memory.tracker import MemoryTracker, measure_gpus
from fma_ray.launcher.runtime import device_env
from fma_ray.launcher.served_models import KeptModels, ServedModel
from fma_ray.launcher.transitions import Transition, transition
from fma_ray.launcher.warm_up import OutputCheck
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes.log import ProcessLog
from fma_ray.processes.process_tree import ProcessTree
from fma_ray.processes.zygote import Job, Zygote
from fma_ray.protocol.engine import AfterDrain, Drain, EngineState, StartKind
from fma_ray.protocol.engine_http import STORE_FAILED
from fma_ray.protocol.memory import Tier, WeightImage
from fma_ray.protocol.profile import Measurement
from fma_ray.protocol.revision import Revision
from fma_ray.protocol.routing import Route
from fma_ray.protocol.swap import EngineGroup

_CUT_OFF_S = 5.0  # A gate gets this long to cut off requests, after a drain's own deadline.


def ended_error(engine_id: str) -> FmaError:
    """Return the error for an operation on an engine that the launcher no longer has."""
    return FmaError("engine_failed", f"The engine {engine_id} has ended.")


class EngineHandle:
    """One engine, as its launcher sees it. It listens on `address` from its creation on."""

    def __init__(
        self,
        plan: EnginePlan,
        log: ProcessLog,
        session: aiohttp.ClientSession,
        address: str,
        adapters_of: AdaptersOf,
    ) -> None:
        self.plan = plan
        self.id = plan.engine_id
        self.devices = plan.devices
        self.log = log  # That of its present model.
        # After STARTING this is AWAKE, DRAINING or ASLEEP: whichever the engine reached last.
        # During a swap that wakes it, this is WAKING.
        self.state = EngineState.STARTING
        self.spec: EngineSpec | None = None
        self.process: ProcessTree | None = None
        self.info = EngineInfo()
        self.measurement = Measurement()  # It holds for every model that is swapped in.
        self.memory = MemoryTracker()
        self.in_flight = InFlightReader()
        self.gate_changed = asyncio.Event()  # It is set when the gate is opened or closed.
        self.group: EngineGroup | None = None  # It stays None if the engine cannot swap.
        self.kept = KeptModels()
        self.is_exit_expected = False
        self.is_start_aborted = False
        self.has_released_devices = False  # Others could switch beside the rest of its start.

        self._driver = plan.driver
        self._secrets = GateSecrets(
            inference=secrets.token_urlsafe(), control=secrets.token_urlsafe()
        )
        log.add_secrets(self._secrets.inference, self._secrets.control)
        self._listener = ports.listen(address)
        url = ports.http_url(address, self._listener.getsockname()[1])
        self.route = Route(engine=self.id, url=url, secret=self._secrets.inference)
        self.client = EngineHttpClient(session, url, self._secrets.control)
        self.health = HealthMonitor(self._driver, self.client, plan.revision.config.hang_timeout)
        self.adapters = AdapterSender(self._driver, self.client, adapters_of)
        self.served = ServedModel(
            revision=plan.revision,
            weights=plan.fetched.weights,
            output_check=OutputCheck(self.client, plan.revision.name),
        )

        self._start_deadline: asyncio.Timeout | None = None
        self._start_s = math.inf  # How long its start took.

    @property
    def revision(self) -> Revision:
        """The revision that it serves at present."""
        return self.served.revision

    @property
    def model(self) -> str:
        return self.revision.name

    @property
    def output_check(self) -> OutputCheck:
        return self.served.output_check

    @property
    def notes(self) -> list[str]:
        """The fallbacks that the engine uses, for the status."""
        return [f"Model '{self.model}' {fallback}." for fallback in self.info.notes]

    @property
    def switch_timeout_s(self) -> float:
        """The deadline of a sleep, a wake, or a swap to a kept image.

        Moving the weights, even from the disk, takes no longer than loading them did. So a switch
        that takes twice as long and a minute more is taken to be stuck.
        """
        return min(self.revision.config.start_timeout, 60 + 2 * self._start_s)

    @property
    def is_loading(self) -> bool:
        """Whether its start has begun, rather than waiting for a device, and has not finished."""
        return self._start_deadline is not None

    async def start(self, zygotes: ZygotePool, sizer: KvCacheSizer) -> StartKind:
        """Run the engine in the memory that is free, warm it up, and open its gate."""
        plan = self.plan
        began_s = time.monotonic()
        async with transition(
            self, Transition.START, self.revision.config.start_timeout
        ) as deadline:
            self._start_deadline = deadline
            if self.is_start_aborted:  # The abort came before there was a deadline to cut short.
                raise TimeoutError
            zygote = await zygotes.get(plan.runtime, self.log)
            gpus_before = await self.memory.measure_before_start(self.devices, plan.share_bytes)
            spec = sizer.spec_for(plan, gpus_before)
            self.spec = spec = replace(spec, forked=zygote is not None)
            self.process = await self._launch(spec, zygote, zygotes)
            # An engine that never sleeps needs no output to compare, and its requests are waiting.
            if self._driver.can_sleep and not await self.output_check.warm_up():
                self.log.note("Skipping the warm-up: the model accepts none of the text requests.")
            info = await self._driver.describe(self.client, spec, plan.fetched.weight_bytes)
            self.group = plan.fetched.engine_group if info.can_swap and info.image_bytes else None
            self.info = info
            for note in self.notes:
                self.log.note(note)
            await self.memory.measure_after_start(self.process, info)
            if self.memory.took_neighbours_memory:
                cause = "it took more than its share, as another process freed GPU memory meanwhile"
                raise FmaError("engine_failed", cause)
            await self.adapters.follow(self.revision)
            await self.open_gate()
        self._start_deadline = None
        self._start_s = time.monotonic() - began_s
        return StartKind.WARM if zygote and info.forked else StartKind.COLD

    async def close_gate(self, tickets: int) -> None:
        """Begin a drain, without waiting for the requests in flight."""
        async with transition(self, Transition.CLOSE_GATE, self.switch_timeout_s):
            await self.client.close_gate(tickets)
        self.state = EngineState.DRAINING
        self.gate_changed.set()

    async def reopen(self) -> None:
        """Cancel a drain."""
        async with transition(self, Transition.OPEN_GATE, self.switch_timeout_s):
            await self.open_gate()

    async def drain(self, drain: Drain) -> bool:
        """Close the gate, do as `drain` says, and return whether no request is left running."""
        # A busy engine may be slow to answer, and a pause waits for a step that may be a long
        # prefill. Only where its requests are to end anyway is such an engine given up quickly.
        margin_s = _CUT_OFF_S if drain.then is AfterDrain.CUT_OFF else self.switch_timeout_s
        async with transition(self, Transition.DRAIN, drain.grace_s + drain.timeout_s + margin_s):
            if cut_off := await self.client.drain(drain):
                self.log.note(f"Requests that were cut off for a sleep or a stop: {cut_off}.")
        if self.state is EngineState.AWAKE:
            self.state = EngineState.DRAINING
        return self.client.counts.in_flight == self.client.counts.paused

    async def resume(self) -> None:
        """Let the requests that a drain has paused go on, behind the closed gate."""
        async with transition(self, Transition.RESUME, self.switch_timeout_s):
            await self.client.resume()

    async def store(self, tier: Tier, directory: Path) -> None:
        """Make the engine's weight image in `tier`, or move it there.

        A failure has the code STORE_FAILED and leaves the engine running, unless the engine has no
        way left to sleep or the call itself breaks.
        """
        image = self.memory.image
        assert image is not None
        with self.health.suspended():
            # This gets the longer timeout: the disk may be far slower than anything a start used.
            async with transition(self, Transition.STORE, self.revision.config.start_timeout):
                stored = await self._driver.store(self.client, tier, directory)
                # An engine that cannot make its first image in host memory has no way to sleep.
                if stored.error and tier is Tier.HOST and image.tier is Tier.DEVICE:
                    raise FmaError("engine_failed", stored.error)
        if stored.error:
            self.log.note(f"The weights could not be stored in the {tier} tier: {stored.error}.")
            raise FmaError(STORE_FAILED, stored.error)
        self.memory.image = replace(image, tier=tier, id=stored.id)
        self.kept.record_move(image.id, self.memory.image)
        self.output_check.is_due = True

    async def sleep(self) -> None:
        """Put an engine that has drained to sleep, and measure its residue."""
        assert self.process is not None
        self.output_check.require_first()
        # An image restores the same bytes at every wake, but a reload at level 2 may not.
        if self.revision.config.sleep_level == 2 and not self.memory.image:
            self.output_check.is_due = True
        with self.health.suspended():
            async with transition(self, Transition.SLEEP, self.switch_timeout_s):
                self.memory.record_adapters(await self.adapters.loaded())
                gpus_before = await measure_gpus(self.devices)
                await self._driver.sleep(self.client)
                await self.memory.measure_after_sleep(self.process, gpus_before)
        self.state = EngineState.ASLEEP

    async def wake(self) -> None:
        """Wake the engine, check its output if due, resume its requests and open its gate."""
        with self.health.suspended():
            async with transition(self, Transition.WAKE, self.switch_timeout_s):
                await self._driver.wake(self.client)
                if not self.client.counts.paused:  # Otherwise `output_monitor` checks it later.
                    await self.output_check.run()
                await self.open_gate()

    def turn_to(self, served: ServedModel, log: ProcessLog) -> None:
        """Count the engine as another model's from here on, as the first step of a swap."""
        assert self.process is not None
        self.output_check.require_first()
        self.log.note(f"The engine turns to model '{served.revision.name}'.")
        self.process.redirect_output(log)
        self.log = log
        self.served = served
        self.health.hang_timeout_s = served.revision.config.hang_timeout
        # Each secret begins with the first one, so the log's list of secrets does not grow.
        self.route = replace(self.route, secret=self._secrets.inference + secrets.token_urlsafe(9))

    def image_with_id(self, image_id: str) -> WeightImage | None:
        """Return the image with this id, if its present model or a kept one has it."""
        present = self.memory.image
        return present if present and present.id == image_id else self.kept.image_with_id(image_id)

    def abort_start(self) -> None:
        """Make the start fail, whether it is under way or is still waiting for a device."""
        self.is_exit_expected = True
        self.is_start_aborted = True
        if self._start_deadline and not self._start_deadline.expired():
            with suppress(RuntimeError):  # The start has just failed for another reason.
                self._start_deadline.reschedule(0)

    async def end(self) -> None:
        """End the engine's processes without a drain, and wait until they are gone."""
        self.is_exit_expected = True
        self._listener.close()
        if self.process:
            self.process.terminate()
            await asyncio.shield(self.process.ended)
        self.in_flight.close()

    def record_failure(self, code: str, sentence: str, detail: str = "") -> FmaError:
        """Write `sentence` to the engine's log, and return an error that says the same.

        The end of the log goes only into the error's detail, which inference clients never see.
        """
        log_tail = f"The end of its log:\n{self.log.error_tail()}"
        self.log.note(sentence)
        message = f"{sentence} {log_hint(self.model)}"
        detail = f"{detail}\n{log_tail}" if detail else log_tail
        return FmaError(code, self.log.mask(message), detail=self.log.mask(detail))

    async def _launch(
        self, spec: EngineSpec, zygote: Zygote | None, zygotes: ZygotePool
    ) -> ProcessTree:
        """Run the engine's process, and hand it the listening socket."""
        runtime = self.plan.runtime
        arguments = {
            "engine": runtime.import_path,
            "spec": asdict(spec),
            # A job travels over a socket, so the secrets are in no command line or variable.
            "secrets": asdict(self._secrets),
        }
        job = Job("fma_ray.engines.entry_points:serve", arguments)
        env = {**runtime.child_env, **device_env(self.devices), **self.in_flight.env}
        weights = self.revision.config.model or self.model
        self.log.note(f"Loading {weights} with the {runtime.engine} engine.")
        with self._listener:
            if zygote:
                return await zygote.fork(job, self._listener, self.log, env)
            return await zygotes.run_fresh(runtime, job, self._listener, self.log, env)

    async def open_gate(self) -> None:
        """Admit requests that have the present route's secret. Call this within a transition."""
        await self.client.open_gate(self.health.hang_timeout_s, self.route.secret)
        self.state = EngineState.AWAKE
        self.gate_changed.set()
