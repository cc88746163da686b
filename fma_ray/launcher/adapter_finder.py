"""This module finds LoRA adapters for a launcher: in its node's directories, and on the hub.

The hub is asked by jobs that run in the environment of the adapters' base, which may hold a token.
One job serves many adapters.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fma_ray.config import ModelConfig
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.launcher.log_store import secrets_of
from fma_ray.launcher.runtime import RuntimeResolver, RuntimeSpec
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.model_files import adapter, adapter_shapes, hub
from fma_ray.model_files.adapter_shapes import AdapterError, Shapes
from fma_ray.processes.log import ProcessLog
from fma_ray.processes.zygote import Job, ZygoteError
from fma_ray.protocol.adapters import AdapterCheck, AdapterInspection, AdapterPin
from fma_ray.protocol.revision import WeightsId

logger = logging.getLogger(__name__)

_ADAPTERS_PER_JOB = 128  # A job's arguments must fit in one message to the zygote.
_LOOKUP_STALL_S = 60.0


@dataclass(frozen=True, kw_only=True)
class HubAdapter:
    """An adapter for a job to look up or download."""

    name: str
    pin: AdapterPin
    base_name: str
    base: ModelConfig
    base_directory: Path | None


class AdapterFinder:
    """Identifies and checks adapters. It keeps no state."""

    def __init__(self, files: LocalFiles, runtimes: RuntimeResolver, zygotes: ZygotePool) -> None:
        self._files = files
        self._runtimes = runtimes
        self._zygotes = zygotes

    async def inspect(
        self, checks: Mapping[str, AdapterCheck], on_hub: bool
    ) -> dict[str, AdapterInspection]:
        """Pin each adapter to the weights that it has at present, or find its problem.

        With `on_hub`, all of them are looked up there. Otherwise, hub names are left out.
        """
        if on_hub:
            found = await self._look_up(checks)
        else:
            found = await asyncio.to_thread(
                lambda: {name: self._inspect_local(check) for name, check in checks.items()}
            )
        return {
            name: AdapterInspection(
                engine=self._runtimes.driver(check.base).name,
                pins={key: self._if_served(pin, check.base) for key, pin in found[name].items()},
            )
            for name, check in checks.items()
        }

    def rank_of(self, pin: AdapterPin, base: ModelConfig) -> int | None:
        """Return an adapter's rank, or None if it is not pinned and this node lacks its config.

        This may read the disk, so an event loop should call it in a thread.
        """
        if pin.weights:
            return pin.rank
        with suppress(AdapterError):
            if directory := self._files.find_adapter(pin.source, base):
                return adapter.read_config(directory).rank
        return None

    def download(
        self, adapters: Sequence[HubAdapter]
    ) -> AsyncGenerator[tuple[HubAdapter, dict[str, Any]]]:
        """Download pinned adapters of one base. Yield each with `adapter_hub.download`'s report."""
        return self._run("download", adapters, adapters[0].base.start_timeout)

    def _inspect_local(self, check: AdapterCheck) -> dict[str, AdapterPin]:
        paths = {name: self._files.resolve(pin.source) for name, pin in check.pins.items()}
        shapes = adapter_shapes.of_base(self._files.find_model(check.base))
        return {
            name: self._pin_directory(pin.source, paths[name], shapes)
            for name, pin in check.pins.items()
            if paths[name] or hub.is_path(pin.source)
        }

    def _pin_directory(self, source: str, path: str, base_shapes: Shapes) -> AdapterPin:
        if not path:
            return AdapterPin(source=source, problem=adapter.NO_DIRECTORY)
        try:
            # Files that change during the check then differ from the pin, and are not loaded.
            weights = self._files.identify_directory(path)
            config = adapter.check(Path(path), base_shapes)
        except AdapterError as error:
            return AdapterPin(source=source, problem=str(error))
        except OSError as error:
            return AdapterPin(source=source, problem=f"it cannot be read: {error.strerror}")
        return AdapterPin(source=source, weights=weights, rank=config.rank, trained_on=config.base)

    async def _look_up(
        self, checks: Mapping[str, AdapterCheck]
    ) -> dict[str, dict[str, AdapterPin]]:
        by_runtime = defaultdict[RuntimeSpec, list[HubAdapter]](list)
        for base_name, check in checks.items():
            base = check.base
            directory = await asyncio.to_thread(self._files.find_model, base)
            by_runtime[self._runtimes.for_any_device(base)] += [
                HubAdapter(
                    name=name, pin=pin, base_name=base_name, base=base, base_directory=directory
                )
                for name, pin in check.pins.items()
            ]
        found: dict[str, dict[str, AdapterPin]] = {name: {} for name in checks}
        for adapters in by_runtime.values():
            async with aclosing(self._run("look_up", adapters, _LOOKUP_STALL_S)) as reports:
                async for each, report in reports:
                    found[each.base_name][each.name] = _looked_up(each.pin, report)
        return found

    def _if_served(self, pin: AdapterPin, base: ModelConfig) -> AdapterPin:
        """Return `pin`, or the reason why no engine of `base` could serve it."""
        driver = self._runtimes.driver(base)
        if why_not := driver.why_no_adapters(base.args):
            return AdapterPin(source=pin.source, problem=f"its base cannot have any: {why_not}")
        try:
            driver.lora_rank(base.args, pin.rank)
        except ValueError as error:
            return AdapterPin(source=pin.source, problem=f"its rank is too high: {error}")
        return pin

    async def _run(
        self, function: str, adapters: Sequence[HubAdapter], stall_s: float
    ) -> AsyncGenerator[tuple[HubAdapter, dict[str, Any]]]:
        """Yield a report on each of `adapters`, whose bases have one runtime spec."""
        for first in range(0, len(adapters), _ADAPTERS_PER_JOB):
            batch = adapters[first : first + _ADAPTERS_PER_JOB]
            unreported = dict(enumerate(batch))
            runtime = self._runtimes.for_any_device(batch[0].base)
            log = ProcessLog(None, secrets_of(batch[0].base, dict(runtime.interpreter.env)))
            arguments = {"adapters": [_request(each) for each in batch]}
            job = Job(f"fma_ray.model_files.adapter_hub:{function}", arguments)
            problem = "the process that was to fetch it from the model hub has failed"
            try:
                async with aclosing(self._zygotes.run_reporting_job(runtime, job, log)) as reports:
                    while unreported:
                        report = await asyncio.wait_for(anext(reports), stall_s)
                        if "index" in report:
                            yield unreported.pop(report["index"]), report
            except TimeoutError:
                problem = "the model hub has stopped answering"
            except (StopAsyncIteration, ZygoteError, OSError) as error:
                logger.error("A job for adapters has failed: %r\n%s", error, log.error_tail())
            for each in unreported.values():
                yield each, {"problem": problem}


def _request(each: HubAdapter) -> dict[str, str]:
    return {
        "source": each.pin.source,
        "commit": each.pin.weights.commit if each.pin.weights else "",
        "base": str(each.base_directory or ""),
    }


def _looked_up(known: AdapterPin, report: Mapping[str, Any]) -> AdapterPin:
    if "problem" in report:
        return AdapterPin(source=known.source, problem=report["problem"])
    if "config" not in report:  # The hub did not answer, so the known commit stays.
        return known
    config = adapter.AdapterConfig(**report["config"])
    weights = WeightsId(commit=report["commit"])
    return AdapterPin(
        source=known.source, weights=weights, rank=config.rank, trained_on=config.base
    )
