"""This module makes a revision ready to start on this node, and checks its files at each start.

The controller asks for a fetch before a revision's first start on a launcher. A fetch holds no
device, so a long download delays no other model.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fma_ray.config import ModelConfig
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.errors import FmaError
from fma_ray.launcher import groups
from fma_ray.launcher.adapter_tables import AdapterTables, FetchedBase
from fma_ray.launcher.downloader import DownloadedWeights, Downloader
from fma_ray.launcher.local_files import LocalFiles, files_changed_error
from fma_ray.launcher.log_store import LogStore
from fma_ray.launcher.lora_ranks import HUB_WAIT_S, LoraRanks, highest_served
from fma_ray.launcher.profiler import profile_of
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.model_files import summary
from fma_ray.model_files.identity import FileIdentity, identify
from fma_ray.model_files.signature import NoSignatureError
from fma_ray.processes.log import ProcessLog
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId
from fma_ray.protocol.swap import EngineGroup


@dataclass(frozen=True, kw_only=True)
class FetchedRevision:
    """What a launcher knows about a revision that is ready to start."""

    weights: WeightsId
    location: Path  # It need not exist, because an engine may get its weights in its own way.
    weight_bytes: int  # The least that the weights take on GPUs, or 0 if that is not known.
    spec: EngineSpec  # What its engines start with, apart from what follows from their share.
    profile: ModelProfile
    group: EngineGroup | None = None  # What it needs of an engine. None if it needs its own.
    # What its engines offer. Their LoRA rank may be higher, for the other models of the group.
    engine_group: EngineGroup | None = None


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
        adapters: AdapterTables,
        ranks: LoraRanks,
    ) -> None:
        self._files = files
        self._downloader = downloader
        self._runtimes = runtimes
        self._logs = logs
        self._hardware = hardware
        self._adapters = adapters
        self._ranks = ranks
        self._configured: Sequence[Revision] = ()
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
        base = FetchedBase(
            directory=fetched.location,
            driver=self._runtimes.driver(revision.config),
            lora_rank=fetched.weights.lora_rank or 0,
        )
        self._adapters.begin(revision, base)
        return fetched

    def cancel(self, key: RevisionKey) -> None:
        """Make the revision's fetch fail, if one is under way."""
        cancel_scope = self._cancel_scopes.pop(key, None)
        if cancel_scope and not cancel_scope.expired():
            cancel_scope.reschedule(0)

    def get(self, revision: Revision) -> FetchedRevision:
        """Return the outcome of the revision's fetch, which must have succeeded."""
        return self._fetched[revision.key]

    def configure(self, revisions: Sequence[Revision]) -> None:
        """Take the revisions that may run here, and forget all others. Their files stay on disk."""
        self._configured = revisions
        keys = {revision.key for revision in revisions}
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
        driver, args = self._runtimes.driver(revision.config), revision.config.args
        if wanted and wanted.lora_rank is not None:
            # Another kind of engine may have set it, on another node.
            lora_rank = highest_served(driver, args, [wanted.lora_rank])
        else:
            lora_rank = await self._ranks.highest(revision, wait_s=HUB_WAIT_S)
        weights = replace(weights, commit=downloaded.commit, lora_rank=lora_rank)
        needed_rank = driver.lora_rank(args, lora_rank)
        location = Path(downloaded.location)
        group = engine_group = None
        if key := await asyncio.to_thread(self._group_key, revision.config, location):
            group = EngineGroup(key, needed_rank)
            engine_group = await self._for_whole_group(group, location)
        engine_rank = engine_group.lora_rank if engine_group else needed_rank
        fetched = await asyncio.to_thread(
            self._describe, revision, weights, downloaded, engine_rank
        )
        return replace(fetched, group=group, engine_group=engine_group)

    def _group_key(self, model: ModelConfig, directory: Path) -> str | None:
        """Return the key of the model's group, or None if it needs an engine of its own."""
        driver = self._runtimes.driver(model)
        with suppress(NoSignatureError):
            return groups.signature_of(model, driver, directory, self._files.input_files(model)).key
        return None

    async def _for_whole_group(self, group: EngineGroup, location: Path) -> EngineGroup:
        """Raise the LoRA rank of the model at `location` to what the rest of its group needs.

        One engine then serves them all, whichever is asked for first. Only the models whose files
        are on this node already are known to be in the group.
        """

        def is_member(model: ModelConfig) -> bool:
            directory = self._files.find_model(model)
            if not directory or groups.tensor_bytes(directory) != groups.tensor_bytes(location):
                return False
            return self._group_key(model, directory) == group.key

        rank = group.lora_rank
        for other in self._configured:
            if fetched := self._fetched.get(other.key):
                if fetched.group and fetched.group.key == group.key:
                    rank = max(rank, fetched.group.lora_rank)
                continue
            highest = await self._ranks.highest(other, wait_s=0)
            needed = self._runtimes.driver(other.config).lora_rank(other.config.args, highest)
            if needed > rank and await asyncio.to_thread(is_member, other.config):
                rank = needed
        return EngineGroup(group.key, rank)

    def _describe(
        self, revision: Revision, weights: WeightsId, downloaded: DownloadedWeights, lora_rank: int
    ) -> FetchedRevision:
        """Read the model's files to choose its engines' default flags, and to profile it."""
        model = revision.config
        driver = self._runtimes.driver(model)
        location = Path(downloaded.location)
        args = model.engine_args
        if downloaded.commit and downloaded.location == model.model:
            # This engine downloads its own weights, so it has to be told the commit.
            args += ["--revision", downloaded.commit]
        args = [*driver.lora_args(args, lora_rank), *args]
        args = [*driver.default_args(self._hardware, location, args), *args]
        spec = EngineSpec(
            names=[revision.name, *model.aliases],
            model=downloaded.location,
            args=args,
            sleep_level=model.sleep_level,
        )
        files = summary.read(location) if driver.has_profile else summary.ModelSummary()
        return FetchedRevision(
            weights=weights,
            location=location,
            weight_bytes=driver.weight_bytes(location, args),
            spec=spec,
            profile=profile_of(revision.name, driver, files, args, self._hardware),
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
