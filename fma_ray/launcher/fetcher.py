"""Making a revision ready to start on this node, and seeing that its files stay what they were."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fma_ray.config.schema import Budgets
from fma_ray.engines.machine import NodeHardware
from fma_ray.errors import FmaError
from fma_ray.launcher.downloads import Download, Downloads
from fma_ray.launcher.local_files import LocalFiles, files_changed
from fma_ray.launcher.runtime import RuntimeResolver, RuntimeSpec
from fma_ray.launcher.sizing import Sizing
from fma_ray.model_files.identity import FileIdentity, identify
from fma_ray.processes.log import Log
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId


@dataclass(frozen=True, kw_only=True)
class Fetched:
    weights: WeightsId
    location: Path  # It need not exist, since an engine may get the weights in a way of its own.
    sizing: Sizing


class Fetcher:
    def __init__(
        self,
        files: LocalFiles,
        downloads: Downloads,
        recipes: RuntimeResolver,
        machine: NodeHardware,
        budgets: Budgets,
    ) -> None:
        self._files, self._downloads, self._recipes = files, downloads, recipes
        self._machine, self._budgets = machine, budgets
        self._fetched: dict[RevisionKey, Fetched] = {}
        self._under_way: dict[RevisionKey, asyncio.Timeout] = {}

    async def fetch(
        self, revision: Revision, wanted: WeightsId | None, recipe: RuntimeSpec, log: Log
    ) -> Fetched:
        """Get the weights that `wanted` names, or else the model's latest."""
        try:
            async with asyncio.timeout(None) as self._under_way[revision.key]:
                weights = await asyncio.to_thread(self._files.find, revision, wanted)
                source = self._files.source(revision, weights)
                got = await self._downloads.fetch(revision, source, weights.commit, recipe, log)
                sizing = await asyncio.to_thread(self._size, revision, got)
        except TimeoutError:
            message = f"{revision.name} cannot start. Its download was stopped."
            raise FmaError("engine_start_failed", message) from None
        finally:
            self._under_way.pop(revision.key, None)
        weights = replace(weights, commit=got.commit)
        fetched = Fetched(weights=weights, location=Path(got.location), sizing=sizing)
        self._fetched[revision.key] = fetched
        return fetched

    def abandon(self, key: RevisionKey) -> None:
        if (deadline := self._under_way.pop(key, None)) and not deadline.expired():
            deadline.reschedule(0)

    def get(self, revision: Revision) -> Fetched:
        return self._fetched[revision.key]

    def keep_only(self, keys: Collection[RevisionKey]) -> None:
        self._fetched = {key: fetched for key, fetched in self._fetched.items() if key in keys}

    @asynccontextmanager
    async def loading(self, revision: Revision, fetched: Fetched) -> AsyncIterator[None]:
        """Raise unless the revision's files are the same before and after an engine loads them."""
        before = await asyncio.to_thread(self._verify, revision, fetched)
        try:
            yield
        except FmaError:  # If the files have changed, that is the likelier cause.
            await asyncio.to_thread(self._verify, revision, fetched)
            raise
        if await asyncio.to_thread(self._verify, revision, fetched) != before:
            raise files_changed(revision)

    def _verify(self, revision: Revision, fetched: Fetched) -> FileIdentity | None:
        """Check the local files. Return the identity of those in the hub's cache, if any."""
        self._files.find(revision, fetched.weights)
        with suppress(OSError):
            return identify([fetched.location]) if fetched.weights.commit else None
        return None

    def _size(self, revision: Revision, got: Download) -> Sizing:
        model, folder = revision.config, Path(got.location)
        driver = self._recipes.driver(model)
        if got.commit and got.location == model.model:  # The engine downloads it by itself.
            model = model.model_copy(update={"args": [*model.args, "--revision", got.commit]})
        default_args = driver.default_args(self._machine, folder, model.args)
        return Sizing(
            revision.name,
            model,
            got.location,
            driver=driver,
            budgets=self._budgets,
            default_args=default_args,
            weight_bytes=driver.weight_bytes(folder, [*default_args, *model.args]),
        )
