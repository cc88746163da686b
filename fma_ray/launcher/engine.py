"""One engine, as its launcher sees it: its transitions, each under a deadline."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace

import aiohttp

from fma_ray import devices, ports
from fma_ray.config import ModelConfig
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.gate import Secrets
from fma_ray.errors import FmaError
from fma_ray.launcher import memory
from fma_ray.launcher.control import Control
from fma_ray.launcher.messages import EngineDetail, Route
from fma_ray.launcher.recipes import Recipe, device_env
from fma_ray.launcher.zygotes import Zygotes
from fma_ray.processes.log import Log
from fma_ray.processes.zygote import Call, Process, ZygoteError
from fma_ray.units import format_seconds

# Beyond its own deadline, for a gate to answer; and for a process that is dying to say why.
_SLACK_S = 5.0


class EngineHandle:
    """A transition that fails ends the engine, and raises only once its processes are gone."""

    def __init__(
        self,
        engine_id: str,
        name: str,
        config: ModelConfig,
        device: devices.Device,
        log: Log,
        session: aiohttp.ClientSession,
        address: str,
    ) -> None:
        self.name = name
        self.device = device
        self.awake = False
        self.process: Process | None = None
        self.footprint: memory.Footprint | None = None
        self.expected_to_end = False
        self.log = log
        self._config = config
        self._secrets = Secrets(secrets.token_urlsafe(), secrets.token_urlsafe())
        self._starting: asyncio.Timeout | None = None
        self._switch_timeout_s = config.start_timeout
        self._listener = ports.listen(address)
        url = ports.http_url(address, self._listener.getsockname()[1])
        self.route = Route(engine_id, url, self._secrets.inference)
        self._control = Control(session, url, self._secrets.control)

    @property
    def residue_bytes(self) -> int:
        return (self.footprint and self.footprint.residue_bytes) or 0

    async def start(self, zygotes: Zygotes, recipe: Recipe, location: str, reserve: float) -> str:
        """Return `warm` or `cold`."""
        began = time.monotonic()
        async with self._transition("start", self._config.start_timeout) as self._starting:
            zygote = await zygotes.warm(recipe, self.log)
            names = [self.name, *self._config.aliases]
            spec = EngineSpec(names=names, model=location, args=self._config.args)
            if before := await self._read_memory():
                fraction = memory.memory_fraction(self.device, reserve, before.free_bytes)
                spec = replace(spec, device="cuda", memory_fraction=fraction)
            arguments = {
                "engine": recipe.import_path,
                "spec": asdict(replace(spec, forked=zygote is not None)),
                "secrets": asdict(self._secrets),  # Over a socket: in no command line or variable.
            }
            job = Call("fma_ray.engines.jobs:serve", arguments)
            launch = (job, self._listener, self.log, device_env(self.device))
            self.log.note(f"Loading {self._config.model} with {recipe.engine}.")
            with self._listener:
                self.process = await (
                    zygote.fork(*launch) if zygote else zygotes.run_fresh(recipe, *launch)
                )
            if not await self._control.warm_up(self.name):
                self.log.note("No warm-up: the model takes none of the usual text requests.")
            if before and (after := await self._read_memory()):
                self.footprint = memory.Footprint.after_start(before, after, self.process.pids())
            await self._control.open()
        self._starting, self.awake = None, True
        # Moving weights that are already in memory takes no longer than loading them did.
        self._switch_timeout_s = min(self._switch_timeout_s, 60 + 2 * (time.monotonic() - began))
        return "warm" if zygote else "cold"

    async def drain(self, tickets: int, grace_s: float) -> None:
        timeout_s = self._config.drain_timeout
        async with self._transition("drain", grace_s + timeout_s + _SLACK_S):
            if cut := await self._control.drain(tickets, grace_s, timeout_s):
                self.log.note(f"drain_timeout passed: requests cut off: {cut}.")

    async def sleep(self) -> None:
        async with self._transition("sleep", self._switch_timeout_s):
            before = await self._read_memory()
            await self._control.sleep()
            if before and self.footprint and self.process and (after := await self._read_memory()):
                self.footprint = self.footprint.after_sleep(before, after, self.process.pids())
        self.awake = False

    async def wake(self) -> None:
        async with self._transition("wake", self._switch_timeout_s):
            if self.footprint and (now := await self._read_memory()):
                self.footprint.check_wake(self.device, now.free_bytes)
            await self._control.wake()
            await self._control.open()
        self.awake = True

    def abort_start(self) -> None:
        self.expected_to_end = True
        if self._starting and not self._starting.expired():
            with suppress(RuntimeError):  # It has just failed by itself.
                self._starting.reschedule(0)

    async def end(self) -> None:
        self.expected_to_end = True
        self._listener.close()
        if self.process:
            self.process.terminate()
            await asyncio.shield(self.process.ended)

    async def detail(self) -> EngineDetail:
        in_flight = None if self.awake else 0
        if self.awake:
            with suppress(aiohttp.ClientError, FmaError, TimeoutError):
                in_flight = await asyncio.wait_for(self._control.in_flight(), 1)
        return EngineDetail(
            pid=self.process.pid if self.process else None,
            in_flight=in_flight,
            message=self.log.tail(1) if self._starting else "",
            residue_bytes=self.footprint.residue_bytes if self.footprint else None,
            residue_is_estimate=bool(self.footprint and self.footprint.is_estimate),
        )

    def obituary(self, what: str) -> str:
        message = f"{self.name} {what}. The end of its log:\n{self.log.postmortem()}"
        self.log.note(f"{self.name} {what}.")
        return message

    @asynccontextmanager
    async def _transition(self, verb: str, timeout_s: float) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                yield deadline
            return
        except TimeoutError:
            cause = f"it took over {format_seconds(timeout_s)}"
            cause = "it was told to stop" if self.expected_to_end else cause
        except aiohttp.ClientError as error:
            cause = await self._cause_of(error)
        except (FmaError, ZygoteError, OSError, ValueError) as error:
            cause = str(error).rstrip(".")
        await self.end()
        code = "engine_start_failed" if verb == "start" else "engine_failed"
        raise FmaError(code, self.obituary(f"failed to {verb}: {cause}"))

    async def _cause_of(self, error: aiohttp.ClientError) -> str:
        self.expected_to_end = True
        if self.process and (await asyncio.wait([self.process.ended], timeout=_SLACK_S))[0]:
            return f"it {self.process.ended.result()}"
        return f"it dropped the connection ({error})"

    async def _read_memory(self) -> devices.Memory | None:
        if self.device.kind == "cpu":
            return None
        return await asyncio.to_thread(devices.read_memory, self.device)
