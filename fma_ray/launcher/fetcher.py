"""This module makes a revision ready to start on this node, and checks its files at each start.

The controller asks for a fetch before a revision's first start on a launcher. A fetch holds no
device, so a long download delays no other model.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.errors import FmaError
from fma_ray.launcher.downloader import DownloadedWeights, Downloader
from fma_ray.launcher.local_files import LocalFiles, files_changed_error
from fma_ray.launcher.log_store import LogStore
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.model_files.identity import FileIdentity, identify
from fma_ray.processes.log import ProcessLog
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId
from fma_ray.protocol.swap import EngineGroup


@dataclass(frozen=True, kw_only=True)
class FetchedRevision:
    """What a launcher knows about a revision that is ready to start."""

    weights: WeightsId
    location: Path  # It need not exist, because an engine may get its weights in its own way.
    weight_bytes: int  # The least that the weights take on GPUs, or 0 if that is not known.
    spec: EngineSpec  # What its engines start with, apart from their limit on GPU memory.
    group: EngineGroup | None = None  # None if the model needs an engine of its own.


class Fetcher:
    """Fetches revisions, and remembers the outcome for as long as they are in the config."""

    def __init__(
        self,
        *,
        files: LocalFiles,
        downloader: Downloader,
        runtimes: RuntimeResolver,
        logs: LogStore,
        hardware: NodeHardware,
    ) -> None:
        self._files = files
        self._downloader = downloader
        self._runtimes = runtimes
        self._logs = logs
        self._hardware = hardware
        self._fetched: dict[RevisionKey, FetchedRevision] = {}
        # Each fetch that is under way has a timeout with no deadline, until `cancel` sets one.
        self._cancel_scopes: dict[RevisionKey, asyncio.Timeout] = {}

    async def fetch(self, revision: Revision, wanted: WeightsId | None) -> FetchedRevision:
        """Get the weights that `wanted` identifies, or the model's latest if it is None."""
        log_id = f"download-{secrets.token_hex(3)}"
        log = self._logs.create(revision, log_id)
        try:
            async with asyncio.timeout(None) as cancel_scope:
                self._cancel_scopes[revision.key] = cancel_scope
                fetched = await self._fetch(revision, wanted, log)
        except TimeoutError:
            message = f"Model '{revision.name}' cannot start. Its download was stopped."
            raise FmaError("engine_start_failed", message) from None
        finally:
            self._cancel_scopes.pop(revision.key, None)
            self._logs.mark_ended(revision.name, log_id)
        self._fetched[revision.key] = fetched
        return fetched

    def cancel(self, key: RevisionKey) -> None:
        """Make the revision's fetch fail, if one is under way."""
        cancel_scope = self._cancel_scopes.pop(key, None)
        if cancel_scope and not cancel_scope.expired():
            cancel_scope.reschedule(0)

    def get(self, revision: Revision) -> FetchedRevision:
        """Return the outcome of the revision's fetch, which must have succeeded."""
        return self._fetched[revision.key]

    def keep_only(self, keys: Collection[RevisionKey]) -> None:
        """Forget all other revisions. Their files stay on the disk."""
        self._fetched = {key: fetched for key, fetched in self._fetched.items() if key in keys}

    @asynccontextmanager
    async def verifying_files(
        self, revision: Revision, fetched: FetchedRevision
    ) -> AsyncIterator[None]:
        """Raise FmaError unless the files are the revision's, both before and after the block."""
        cached_before = await asyncio.to_thread(self._verify, revision, fetched)
        try:
            yield
        except FmaError:
            # If the files have changed, that is the likelier cause, so its error takes precedence.
            await asyncio.to_thread(self._verify, revision, fetched)
            raise
        cached_after = await asyncio.to_thread(self._verify, revision, fetched)
        if cached_after != cached_before:
            raise files_changed_error(revision)

    async def _fetch(
        self, revision: Revision, wanted: WeightsId | None, log: ProcessLog
    ) -> FetchedRevision:
        weights = await asyncio.to_thread(self._files.find, revision, wanted)
        downloaded = await self._downloader.download(
            revision,
            source=self._files.source(revision, weights),
            commit=weights.commit,
            runtime=self._runtimes.for_any_device(revision.config),
            log=log,
        )
        return await asyncio.to_thread(self._describe, revision, weights, downloaded)

    def _describe(
        self, revision: Revision, weights: WeightsId, downloaded: DownloadedWeights
    ) -> FetchedRevision:
        """Read the model's files to choose its engines' default flags, and to size its weights."""
        model = revision.config
        driver = self._runtimes.driver(model)
        location = Path(downloaded.location)
        args = list(model.args)
        if downloaded.commit and downloaded.location == model.model:
            # This engine downloads its own weights, so it has to be told the commit.
            args += ["--revision", downloaded.commit]
        args = [*driver.default_args(self._hardware, location, args), *args]
        spec = EngineSpec(
            names=[revision.name, *model.aliases],
            model=downloaded.location,
            args=args,
            device_count=model.share.devices,
            sleep_level=model.sleep_level,
        )
        return FetchedRevision(
            weights=replace(weights, commit=downloaded.commit),
            location=location,
            weight_bytes=driver.weight_bytes(location, args),
            spec=spec,
        )

    def _verify(self, revision: Revision, fetched: FetchedRevision) -> FileIdentity | None:
        """Raise FmaError if the revision's local files have changed.

        A revision does not record the files in the hub's cache, so return their identity for the
        caller to compare. Return None if the revision has no such files.
        """
        self._files.find(revision, fetched.weights)
        if fetched.weights.commit:
            with suppress(OSError):
                return identify([fetched.location])
        return None
