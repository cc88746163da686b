"""This module takes one engine through its transitions: start, drain, store, sleep, wake and end.

Each transition has a deadline. One that fails ends the engine, and raises FmaError only once the
engine's processes are gone, so its memory is free by the time that the scheduler hears of it.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path

import aiohttp

from fma_ray import ports
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.entry_points import reported_error
from fma_ray.engines.gate import GateSecrets
from fma_ray.engines.in_flight_record import InFlightReader
from fma_ray.errors import FmaError, log_hint
from fma_ray.launcher.engine_client import EngineHttpClient
from fma_ray.launcher.engine_plan import EnginePlan
from fma_ray.launcher.health import HealthMonitor
from fma_ray.launcher.memory.sizing import KvCacheSizer
from fma_ray.launcher.memory.tracker import MemoryTracker, measure_gpus
from fma_ray.launcher.runtime import device_env
from fma_ray.launcher.warm_up import OutputCheck, warm_up
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes.log import ProcessLog
from fma_ray.processes.process_tree import ProcessTree
from fma_ray.processes.zygote import Job, Zygote, ZygoteError
from fma_ray.protocol.engine import AfterDrain, Drain, EngineState, StartKind
from fma_ray.protocol.engine_http import STORE_FAILED
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.routing import Route
from fma_ray.units import format_seconds

_CUT_OFF_S = 5.0  # A gate gets this long to cut off requests, after a drain's own deadline.
_EXIT_WAIT_S = 5.0  # An engine that drops a connection gets this long to exit and so show why.


class _Transition(StrEnum):
    """Each value completes "Model 'NAME' failed to ..."."""

    START = "start"
    OPEN_GATE = "open its gate"
    CLOSE_GATE = "close its gate"
    DRAIN = "drain"
    RESUME = "resume its requests"
    STORE = "store its weights"
    SLEEP = "sleep"
    WAKE = "wake"


def ended_error(engine_id: str) -> FmaError:
    """Return the error for an operation on an engine that the launcher no longer has."""
    return FmaError("engine_failed", f"The engine {engine_id} has ended.")


class EngineHandle:
    """One engine, as its launcher sees it. It listens on `address` from its creation on."""

    def __init__(
        self, plan: EnginePlan, log: ProcessLog, session: aiohttp.ClientSession, address: str
    ) -> None:
        self.plan = plan
        self.id = plan.engine_id
        self.model = plan.revision.name
        self.devices = plan.devices
        self.log = log
        # After STARTING this is AWAKE, DRAINING or ASLEEP: whichever the engine reached last.
        self.state = EngineState.STARTING
        self.spec: EngineSpec | None = None
        self.process: ProcessTree | None = None
        self.memory = MemoryTracker()
        self.in_flight = InFlightReader()
        self.gate_changed = asyncio.Event()  # It is set when the gate is opened or closed.
        self.notes: Sequence[str] = ()  # The fallbacks that the engine uses, for the status.
        self.is_exit_expected = False
        self.is_start_aborted = False
        self.has_released_devices = False  # Others could switch beside the rest of its start.

        self._config = plan.revision.config
        self._driver = plan.driver
        self._secrets = GateSecrets(
            inference=secrets.token_urlsafe(), control=secrets.token_urlsafe()
        )
        log.add_secrets(self._secrets.inference, self._secrets.control)
        self._listener = ports.listen(address)
        url = ports.http_url(address, self._listener.getsockname()[1])
        self.route = Route(engine=self.id, url=url, secret=self._secrets.inference)
        self.client = EngineHttpClient(session, url, self._secrets.control)
        self.health = HealthMonitor(self._driver, self.client, self._config.hang_timeout)
        self.output_check = OutputCheck(self.client, self.model)

        self._start_deadline: asyncio.Timeout | None = None
        self._switch_timeout_s = self._config.start_timeout

    @property
    def is_loading(self) -> bool:
        """Whether its start has begun, rather than waiting for a device, and has not finished."""
        return self._start_deadline is not None

    async def start(self, zygotes: ZygotePool, sizer: KvCacheSizer) -> StartKind:
        """Run the engine in the memory that is free, warm it up, and open its gate."""
        plan = self.plan
        began_s = time.monotonic()
        async with self._transition(_Transition.START, self._config.start_timeout) as deadline:
            self._start_deadline = deadline
            if self.is_start_aborted:  # The abort came before there was a deadline to cut short.
                raise TimeoutError
            zygote = await zygotes.get(plan.runtime, self.log)
            gpus_before = await self.memory.measure_before_start(self.devices, plan.share_bytes)
            spec = sizer.spec_for(plan, gpus_before)
            self.spec = spec = replace(spec, forked=zygote is not None)
            self.process = await self._launch(spec, zygote, zygotes)
            self.output_check.expected = await warm_up(self.client, self.model)
            if not self.output_check.expected:
                self.log.note("Skipping the warm-up: the model accepts none of the text requests.")
            info = await self._driver.describe(self.client, spec, plan.fetched.weight_bytes)
            self.notes = [f"Model '{self.model}' {note}." for note in info.notes]
            for note in self.notes:
                self.log.note(note)
            await self.memory.measure_after_start(self.process, info)
            if self.memory.took_neighbours_memory:
                cause = "it took more than its share, as another process freed GPU memory meanwhile"
                raise FmaError("engine_failed", cause)
            await self._open_gate()
        self._start_deadline = None
        # Moving the weights, even from the disk, takes no longer than loading them did. So a sleep
        # or a wake that takes twice as long and a minute more is taken to be stuck.
        start_s = time.monotonic() - began_s
        self._switch_timeout_s = min(self._config.start_timeout, 60 + 2 * start_s)
        return StartKind.WARM if zygote and info.forked else StartKind.COLD

    async def close_gate(self, tickets: int) -> None:
        """Begin a drain, without waiting for the requests in flight."""
        async with self._transition(_Transition.CLOSE_GATE, self._switch_timeout_s):
            await self.client.close_gate(tickets)
        self.state = EngineState.DRAINING
        self.gate_changed.set()

    async def reopen(self) -> None:
        """Cancel a drain."""
        async with self._transition(_Transition.OPEN_GATE, self._switch_timeout_s):
            await self._open_gate()

    async def drain(self, drain: Drain) -> bool:
        """Close the gate, do as `drain` says, and return whether no request is left running."""
        # A busy engine may be slow to answer, and a pause waits for a step that may be a long
        # prefill. Only where its requests are to end anyway is such an engine given up quickly.
        margin_s = _CUT_OFF_S if drain.then is AfterDrain.CUT_OFF else self._switch_timeout_s
        async with self._transition(_Transition.DRAIN, drain.grace_s + drain.timeout_s + margin_s):
            if cut_off := await self.client.drain(drain):
                self.log.note(f"Requests that were cut off for a sleep or a stop: {cut_off}.")
        if self.state is EngineState.AWAKE:
            self.state = EngineState.DRAINING
        return self.client.counts.in_flight == self.client.counts.paused

    async def resume(self) -> None:
        """Let the requests that a drain has paused go on, behind the closed gate."""
        async with self._transition(_Transition.RESUME, self._switch_timeout_s):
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
            async with self._transition(_Transition.STORE, self._config.start_timeout):
                stored = await self._driver.store(self.client, tier, directory)
                # An engine that cannot make its first image in host memory has no way to sleep.
                if stored.error and tier is Tier.HOST and image.tier is Tier.DEVICE:
                    raise FmaError("engine_failed", stored.error)
        if stored.error:
            self.log.note(f"The weights could not be stored in the {tier} tier: {stored.error}.")
            raise FmaError(STORE_FAILED, stored.error)
        self.memory.image = replace(image, tier=tier, id=stored.id)
        self.output_check.is_due = True

    async def sleep(self) -> None:
        """Put an engine that has drained to sleep, and measure its residue."""
        assert self.process is not None
        # An image restores the same bytes at every wake, but a reload at level 2 may not.
        if not self.memory.has_slept or (self._config.sleep_level == 2 and not self.memory.image):
            self.output_check.is_due = True
        with self.health.suspended():
            async with self._transition(_Transition.SLEEP, self._switch_timeout_s):
                gpus_before = await measure_gpus(self.devices)
                await self._driver.sleep(self.client)
                await self.memory.measure_after_sleep(self.process, gpus_before)
        self.state = EngineState.ASLEEP

    async def wake(self) -> None:
        """Wake the engine, check its output if due, resume its requests and open its gate."""
        with self.health.suspended():
            async with self._transition(_Transition.WAKE, self._switch_timeout_s):
                await self._driver.wake(self.client)
                if not self.client.counts.paused:  # Otherwise `output_monitor` checks it later.
                    await self.output_check.run()
                await self._open_gate()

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
        env = device_env(self.devices) | self.in_flight.env
        self.log.note(f"Loading {self._config.model} with the {runtime.engine} engine.")
        with self._listener:
            if zygote:
                return await zygote.fork(job, self._listener, self.log, env)
            return await zygotes.run_fresh(runtime, job, self._listener, self.log, env)

    async def _open_gate(self) -> None:
        await self.client.open_gate(self.health.hang_timeout_s)
        self.state = EngineState.AWAKE
        self.gate_changed.set()

    @asynccontextmanager
    async def _transition(
        self, transition: _Transition, timeout_s: float
    ) -> AsyncIterator[asyncio.Timeout]:
        """Run the block under a deadline. If it fails, end the engine and raise FmaError."""
        is_start = transition is _Transition.START
        detail = ""
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                yield deadline
            return
        except TimeoutError:
            if self.is_exit_expected:
                cause = "it was told to stop"
            else:
                cause = f"it took over {format_seconds(timeout_s)}"
        except aiohttp.ClientError as error:
            cause = await self._why_connection_broke(error)
            # Only a start's log may be quoted to clients, since it holds none of their requests.
            if is_start:
                log_text = self.log.text()
                cause = reported_error(log_text) or self._driver.explain_failure(log_text) or cause
        except FmaError as error:
            cause = error.message
            detail = error.detail
        except ZygoteError as error:
            cause = "its engine's Python does not run"
            detail = str(error)
        except (OSError, ValueError) as error:
            cause = f"its launcher ran into an error ({type(error).__name__})"
            detail = str(error)
        await self.end()
        code = "engine_start_failed" if is_start else "engine_failed"
        sentence = f"Model '{self.model}' failed to {transition}: {cause.rstrip('.')}."
        raise self.record_failure(code, sentence, detail)

    async def _why_connection_broke(self, error: aiohttp.ClientError) -> str:
        # The transition reports this failure, so the engine's exit must not be reported as well.
        self.is_exit_expected = True
        if self.process:
            await asyncio.wait([self.process.ended], timeout=_EXIT_WAIT_S)
            if self.process.ended.done():
                return f"its engine {self.health.unhealthy_reason or self.process.ended.result()}"
        return f"its engine dropped the connection ({error})"
