"""One engine, as its launcher sees it: its transitions, each under a deadline."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, astuple, replace
from pathlib import Path

import aiohttp

from fma_ray import ports
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import EngineDriver
from fma_ray.engines.gate import Secrets
from fma_ray.engines.in_flight import InFlightReader
from fma_ray.engines.jobs import own_error
from fma_ray.errors import FmaError, log_hint
from fma_ray.launcher.control import Control, Probe
from fma_ray.launcher.runtime import RuntimeSpec, device_env
from fma_ray.launcher.scale import Readings, Scale, read_gpus
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.processes import linux
from fma_ray.processes.log import Log
from fma_ray.processes.zygote import Call, Process, ZygoteError
from fma_ray.protocol.engine import DiscoveredEngine, EngineState, StartKind
from fma_ray.protocol.engine_http import STORE_FAILED
from fma_ray.protocol.launcher import EngineDetails
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.revision import Revision, WeightsId
from fma_ray.protocol.routing import Route
from fma_ray.protocol.shares import Device, Share
from fma_ray.tasks import HeartbeatTimer, until
from fma_ray.units import format_seconds

# Beyond its own deadline, for a gate to answer; and for a process that is dying to say why.
_SLACK_S = 5.0
# A gate tells at once that it has fallen idle. These bound how often it tells anything else.
_BUSY_REPORT_S = 0.25
_IDLE_REPORT_S = 0.05
_CHECK_INTERVAL_S = 5.0


class EngineHandle:
    """A transition that fails ends the engine, and raises only once its processes are gone."""

    def __init__(
        self,
        engine_id: str,
        revision: Revision,
        weights: WeightsId,
        driver: EngineDriver,
        share: Share,
        devices: list[Device],
        log: Log,
        session: aiohttp.ClientSession,
        address: str,
    ) -> None:
        self.revision = revision
        self.weights = weights
        self.name = revision.name
        self.config = config = revision.config
        self.share = share
        self.devices = devices
        self.state = EngineState.STARTING  # Then awake, draining or asleep: the last one reached.
        self.process: Process | None = None
        self.scale = Scale()
        self.expected_to_end = False
        self.aborted = False
        self.hang_timeout_s = config.hang_timeout
        self.verdict = ""  # Why it was ended, if it was for being unwell.
        self.notes: Sequence[str] = ()  # The fallbacks that it uses.
        self.log = log
        self._driver = driver
        self._secrets = Secrets(secrets.token_urlsafe(), secrets.token_urlsafe())
        log.hide(*astuple(self._secrets))
        self._transitions = 0  # Counts the beginning and the end of each sleep, store and wake.
        self._starting: asyncio.Timeout | None = None
        self._switch_timeout_s = config.start_timeout
        self._probe: Probe | None = None
        self._needs_probe = True
        self._in_flight = InFlightReader()
        self._has_hung = False  # By itself, and not because somebody stopped a process.
        self._gate_moved = asyncio.Event()
        self._listener = ports.listen(address)
        url = ports.http_url(address, self._listener.getsockname()[1])
        self.route = Route(engine_id, url, self._secrets.inference)
        self._control = Control(session, url, self._secrets.control)

    async def start(
        self,
        zygotes: ZygotePool,
        recipe: RuntimeSpec,
        describe: Callable[[Readings], EngineSpec],
        weight_bytes: int,
        share_bytes: int,
    ) -> StartKind:
        """`describe` sizes it to the memory that is free. Return `warm` or `cold`."""
        began = time.monotonic()
        async with self._transition("start", self.config.start_timeout) as self._starting:
            if self.aborted:
                raise TimeoutError
            zygote = await zygotes.warm(recipe, self.log)
            before = await read_gpus(self.devices)
            spec = replace(describe(before), forked=zygote is not None)
            arguments = {
                "engine": recipe.import_path,
                "spec": asdict(spec),
                "secrets": asdict(self._secrets),  # Over a socket: in no command line or variable.
            }
            job = Call("fma_ray.engines.jobs:serve", arguments)
            env = device_env(self.devices) | self._in_flight.env
            launch = (job, self._listener, self.log, env)
            self.log.note(f"Loading {self.config.model} with {recipe.engine}.")
            with self._listener:
                self.process = await (
                    zygote.fork(*launch) if zygote else zygotes.run_fresh(recipe, *launch)
                )
            self._probe = await self._control.warm_up(self.name)
            if not self._probe:
                self.log.note("No warm-up: the model takes none of the usual text requests.")
            info = await self._driver.describe(self._control, spec, weight_bytes)
            self.notes = [f"{self.name} {note}." for note in info.notes]
            for note in self.notes:
                self.log.note(note)
            await self.scale.started(self.process, before, info)
            if self.scale.took_neighbours_memory(share_bytes):
                raise FmaError("engine_failed", "it took memory that a neighbour freed meanwhile")
            await self._open()
        self._starting = None
        # Moving weights, even from the disk, takes no longer than loading them did.
        self._switch_timeout_s = min(self._switch_timeout_s, 60 + 2 * (time.monotonic() - began))
        return StartKind.WARM if zygote and info.forked else StartKind.COLD

    async def close_gate(self, tickets: int) -> None:
        async with self._transition("close its gate", self._switch_timeout_s):
            await self._control.close(tickets)
        self.state = EngineState.DRAINING
        self._gate_moved.set()

    async def reopen(self) -> None:
        async with self._transition("open its gate", self._switch_timeout_s):
            await self._open()

    async def drain(self, tickets: int, grace_s: float, timeout_s: float) -> None:
        async with self._transition("drain", grace_s + timeout_s + _SLACK_S):
            if cut := await self._control.drain(tickets, grace_s, timeout_s):
                self.log.note(f"drain_timeout passed: requests cut off: {cut}.")
        self.state = EngineState.DRAINING

    async def store(self, tier: Tier, folder: Path) -> None:
        """Make its image in `tier`, or move it there. A failure leaves the engine as it was."""
        assert self.scale.image is not None
        self._transitions += 1
        # A disk may be far slower than anything that its start used.
        async with self._transition("store its weights", self.config.start_timeout):
            outcome = await self._driver.store(self._control, tier, folder)
            # Host memory is the last resort of an engine that has no image yet.
            if outcome.error and (tier, self.scale.image.tier) == (Tier.HOST, Tier.DEVICE):
                raise FmaError("engine_failed", outcome.error)
        self._transitions += 1
        if outcome.error:
            self.log.note(f"Its weights could not go to the {tier} tier: {outcome.error}.")
            raise FmaError(STORE_FAILED, outcome.error)
        self.scale.image = replace(self.scale.image, tier=tier, id=outcome.id)
        self._needs_probe = True

    async def sleep(self) -> None:
        assert self.process is not None
        self._transitions += 1
        async with self._transition("sleep", self._switch_timeout_s):
            before = await read_gpus(self.devices)
            await self._driver.sleep(self._control)
            await self.scale.slept(self.process, before)
        self._transitions += 1
        self.state = EngineState.ASLEEP

    async def wake(self) -> None:
        self._transitions += 1
        async with self._transition("wake", self._switch_timeout_s):
            await self._driver.wake(self._control)
            # Some weights and caches do not survive a sleep, and the engine does not notice.
            if self._probe and self._needs_probe:
                await self._control.check(self.name, self._probe)
            # An image gives the same bytes every time. A reload at level 2 may not.
            self._needs_probe = self.config.sleep_level == 2 and not self.scale.image
            await self._open()
        self._transitions += 1

    async def follow_load(self, report: Callable[..., None]) -> None:
        """Call `report` with the gate's figures as they change, for as long as it runs."""
        changes, busy = 0, False
        while True:
            self._gate_moved.clear()
            try:
                figures = await self._control.load(
                    changes, _BUSY_REPORT_S if busy else _IDLE_REPORT_S
                )
            except (aiohttp.ClientError, FmaError):  # Its exit, if it is that, ends this task.
                await asyncio.sleep(1)
                continue
            changes, busy = figures.pop("changes"), figures["in_flight"] > 0
            report(**figures)
            await until(self._gate_moved, self._gate_moved.is_set, 0 if busy else _IDLE_REPORT_S)

    async def guard(self) -> None:
        """End it once it says that it is broken, or has said nothing for hang_timeout."""
        assert self.process is not None
        while not self.verdict:
            await asyncio.sleep(min(_CHECK_INTERVAL_S, self.hang_timeout_s / 2))
            began_in = self._transitions
            check = asyncio.create_task(self._check_health())
            silence = asyncio.create_task(HeartbeatTimer().wait_expired(self.hang_timeout_s))
            try:
                await asyncio.wait([check, silence], return_when=asyncio.FIRST_COMPLETED)
                hung = f"did not answer for {format_seconds(self.hang_timeout_s)} (hang_timeout)"
                is_silent = not check.done()
                ailment = hung if is_silent else check.result()
            finally:
                check.cancel()
                silence.cancel()
            # A sleep or a wake may keep it from answering, and has a deadline of its own.
            if began_in == self._transitions and began_in % 2 == 0:
                self.verdict = ailment
        self._has_hung = is_silent and not any(map(linux.is_stopped, self.process.pids()))
        self.process.terminate()

    def abort_start(self) -> None:
        self.expected_to_end = self.aborted = True
        if self._starting and not self._starting.expired():
            with suppress(RuntimeError):  # It has just failed by itself.
                self._starting.reschedule(0)

    async def end(self) -> None:
        self.expected_to_end = True
        self._listener.close()
        if self.process:
            self.process.terminate()
            await asyncio.shield(self.process.ended)
        self._in_flight.close()

    async def await_answer_or_end(self) -> None:
        """Return once its gate has answered, or its processes are gone."""
        try:
            await self._control.in_flight()
        except (aiohttp.ClientError, FmaError):
            if self.process:
                await asyncio.shield(self.process.ended)

    def crashing_request(self) -> str | None:
        """Once it has ended, return the id of the request that is held to have caused that.

        That is its newest if it crashed. Requests pile up on one that hangs, so there only a lone
        one counts.
        """
        in_flight = self._in_flight.close()
        if self._has_hung:
            is_blamed = in_flight.requests == 1
        else:
            code = self.process.exit_code if self.process else None
            is_blamed = code is not None and self._driver.has_crashed(code, self.log.read()[0])
        return (in_flight.newest or None) if is_blamed else None

    def as_found(self) -> DiscoveredEngine:
        return DiscoveredEngine(
            engine=self.route.engine,
            model=self.name,
            devices=tuple(device.id for device in self.devices),
            state=self.state,
            revision=self.revision.id,
            share=self.share,
            memory=self.scale.memory,
            has_slept=self.scale.has_slept,
        )

    async def detail(self) -> EngineDetails:
        in_flight: int | None = 0
        if self.state in (EngineState.AWAKE, EngineState.DRAINING):
            in_flight = None
            with suppress(aiohttp.ClientError, FmaError, TimeoutError):
                in_flight = await asyncio.wait_for(self._control.in_flight(), 1)
        footprints, memory, slept = self.scale.footprints, self.scale.memory, self.scale.has_slept
        return EngineDetails(
            pid=self.process.pid if self.process else None,
            in_flight=in_flight,
            message=self.log.tail(1) if self._starting else "",
            residue_bytes=memory.residue_bytes if slept and footprints else None,
            residue_is_estimate=any(footprint.is_estimate for footprint in footprints.values()),
            host_bytes=memory.all_host_bytes if slept else None,
        )

    def failure(self, code: str, what: str, detail: str = "") -> FmaError:
        """Note in its log that it `what`, and return the error, with the log as its detail."""
        tail = f"The end of its log:\n{self.log.postmortem()}"
        self.log.note(f"{self.name} {what}.")
        message = f"{self.name} {what}. {log_hint(self.name)}"
        detail = "\n".join(filter(None, (detail, tail)))
        return FmaError(code, self.log.mask(message), detail=self.log.mask(detail))

    async def _check_health(self) -> str:
        with suppress(aiohttp.ClientError):  # Its exit, if it is that, is reported in another way.
            return await self._driver.check_health(self._control) or ""
        return ""

    async def _open(self) -> None:
        await self._control.open()
        self.state = EngineState.AWAKE
        self._gate_moved.set()

    @asynccontextmanager
    async def _transition(self, verb: str, timeout_s: float) -> AsyncIterator[asyncio.Timeout]:
        detail = ""
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                yield deadline
            return
        except TimeoutError:
            cause = f"it took over {format_seconds(timeout_s)}"
            cause = "it was told to stop" if self.expected_to_end else cause
        except aiohttp.ClientError as error:
            cause = await self._cause_of(error)
            if verb == "start":  # It has had no client's request, so its log holds none.
                log = self.log.read()[0]
                cause = own_error(log) or self._driver.explain_failure(log) or cause
        except FmaError as error:
            cause, detail = error.message, error.detail
        except ZygoteError as error:
            cause, detail = "its Python does not run", str(error)
        except (OSError, ValueError) as error:
            cause, detail = f"its launcher met an error ({type(error).__name__})", str(error)
        await self.end()
        code = "engine_start_failed" if verb == "start" else "engine_failed"
        raise self.failure(code, f"failed to {verb}: {cause.rstrip('.')}", detail)

    async def _cause_of(self, error: aiohttp.ClientError) -> str:
        self.expected_to_end = True
        if self.process and (await asyncio.wait([self.process.ended], timeout=_SLACK_S))[0]:
            return f"it {self.verdict or self.process.ended.result()}"
        return f"it dropped the connection ({error})"
