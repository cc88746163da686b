"""This module keeps each revision's table of adapters, which the launcher gives to its engines.

The controller says which weights each adapter has, so that all nodes serve the same. This module
finds those weights on its node, or downloads them, in the background. It begins when the revision
has been fetched here, so a node that never runs a model downloads none of its adapters.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fma_ray.config.declared import DeclaredModel
from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher.adapter_finder import AdapterFinder, HubAdapter
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.model_files.identity import FileIdentity
from fma_ray.protocol.adapters import AdapterEntry, AdapterPin, PinsByRevision, retry_delays_s
from fma_ray.protocol.revision import LocalCopy, Revision, RevisionKey, WeightsId
from fma_ray.tasks import Tasks, Version, until

_PUBLISH_DELAY_S = 0.2  # Downloads that end within this time of each other make one new table.


@dataclass(frozen=True, kw_only=True)
class FetchedBase:
    """What a fetch has settled about a revision, as far as it concerns the revision's adapters."""

    directory: Path
    driver: EngineDriver
    lora_rank: int  # See WeightsId.lora_rank.


@dataclass(frozen=True)
class _Found:
    """The outcome of a search for an adapter's files on this node, or of a download."""

    entry: AdapterEntry
    modified_ns: int | None = None  # After a download, the time of its directory.

    def is_valid(self) -> bool:
        """Return whether it has succeeded, and nobody has added to or pruned the cache since."""
        if self.modified_ns is None:
            return not self.entry.error
        with suppress(OSError):
            return Path(self.entry.path).stat().st_mtime_ns == self.modified_ns
        return False


_PENDING = _Found(AdapterEntry(id=""))


@dataclass(kw_only=True)
class _Table:
    revision: Revision
    pins: Mapping[str, AdapterPin] = field(default_factory=dict)
    base: FetchedBase | None = None
    found: dict[str, _Found] = field(default_factory=dict)  # For those not pinned on this node.
    entries: Mapping[str, AdapterEntry] = field(default_factory=dict)
    pins_version: Version = field(default_factory=Version)
    finding: asyncio.Task[None] | None = None
    is_publish_due: bool = False


class AdapterTables:
    """The tables of all configured revisions. It calls `on_change` when one has changed."""

    def __init__(
        self,
        *,
        files: LocalFiles,
        finder: AdapterFinder,
        tasks: Tasks,
        on_change: Callable[[], object],
    ) -> None:
        self._files = files
        self._finder = finder
        self._tasks = tasks
        self._on_change = on_change
        self._tables: dict[RevisionKey, _Table] = {}
        self._configured = asyncio.Event()

    def configure(self, revisions: Sequence[Revision], pins: PinsByRevision) -> None:
        """Take the adapters of every revision that may run here, and forget all others."""
        previous, self._tables = self._tables, {}
        for revision in revisions:
            table = previous.pop(revision.key, None) or _Table(revision=revision)
            self._tables[revision.key] = table
            self._set_pins(table, pins.get(revision.key, {}))
        for table in previous.values():
            if table.finding:
                table.finding.cancel()
        self._configured.set()

    def entries(self, revision: Revision) -> Mapping[str, AdapterEntry] | None:
        """Return the revision's table, or None if the revision is no longer configured.

        The result is the same object until the table changes.
        """
        table = self._tables.get(revision.key)
        return table.entries if table else None

    def pins(self, revision: Revision) -> Mapping[str, AdapterPin]:
        table = self._tables.get(revision.key)
        return table.pins if table else {}

    async def wait_until_pinned(
        self, revision: Revision, names: Sequence[str], timeout_s: float
    ) -> None:
        """Return once each of these adapters has weights or a problem, or the time is up."""

        def are_pinned() -> bool:
            pins = self.pins(revision)
            return not any(name in pins and pins[name].is_pending for name in names)

        await until(self._configured, are_pinned, timeout_s)

    def begin(self, revision: Revision, base: FetchedBase) -> None:
        """Make the table of a revision that has been fetched, and begin to get its adapters."""
        table = self._tables.setdefault(revision.key, _Table(revision=revision))
        table.base = base
        self._publish(table)
        table.finding = table.finding or self._tasks.spawn(self._keep_finding(table))

    def _set_pins(self, table: _Table, pins: Mapping[str, AdapterPin]) -> None:
        if pins != table.pins:
            table.found = {
                name: found
                for name, found in table.found.items()
                if name in pins and pins[name].has_weights_of(table.pins[name])
            }
            table.pins = pins
            table.pins_version.increment()
            self._publish(table)

    def _publish(self, table: _Table) -> None:
        table.is_publish_due = False
        if table.base is None:
            return
        errors_by_rank = {
            rank: _why_rank_is_too_high(rank, table.revision, table.base)
            for rank in {pin.rank for pin in table.pins.values()}
        }
        entries = {}
        for name, pin in table.pins.items():
            if problem := pin.problem or errors_by_rank[pin.rank]:
                entries[name] = _failed(name, problem)
            else:
                entries[name] = self._known_copy(pin) or table.found.get(name, _PENDING).entry
        if entries != table.entries:
            table.entries = entries
            self._on_change()

    def _known_copy(self, pin: AdapterPin) -> AdapterEntry | None:
        """Return the entry of a local adapter that was pinned on this node. No file is read."""
        if pin.weights and (copy := pin.weights.copies.get(self._files.node)):
            return _local_entry(pin.weights, copy)
        return None

    async def _keep_finding(self, table: _Table) -> None:
        """Get the adapters that this node lacks, and look again from time to time.

        That retries the failures, and brings back what has been deleted from the hub's cache.
        """
        delays_s = retry_delays_s()
        while True:
            version = table.pins_version.current
            to_find = {
                name: pin
                for name, pin in table.pins.items()
                if pin.weights and not self._known_copy(pin)
            }
            if to_find:
                valid = await asyncio.to_thread(_still_valid, dict(table.found))
                missing = {name: pin for name, pin in to_find.items() if name not in valid}
                await self._find(table, missing)
            await table.pins_version.wait_changed(version, next(delays_s) if to_find else None)
            if table.pins_version.current != version:
                delays_s = retry_delays_s()

    async def _find(self, table: _Table, pins: Mapping[str, AdapterPin]) -> None:
        assert table.base is not None
        on_hub = []
        for name, pin in pins.items():
            if pin.weights and not pin.weights.commit:
                found = await asyncio.to_thread(self._find_copy, name, pin.source, pin.weights)
                self._record(table, name, pin, found)
                continue
            on_hub.append(
                HubAdapter(
                    name=name,
                    pin=pin,
                    base_name=table.revision.name,
                    base=table.revision.config,
                    base_directory=table.base.directory,
                )
            )
        if on_hub:
            async with aclosing(self._finder.download(on_hub)) as reports:
                async for each, report in reports:
                    self._record(table, each.name, each.pin, _downloaded(each.name, report))

    def _find_copy(self, name: str, source: str, weights: WeightsId) -> _Found:
        if copy := self._files.find_copy(source, weights):
            return _Found(_local_entry(weights, copy))
        problem = "its files are missing on its base's node, or differ from the applied ones"
        return _Found(_failed(name, problem))

    def _record(self, table: _Table, name: str, pin: AdapterPin, found: _Found) -> None:
        """Keep what was found for `pin`, unless the adapter has got other weights meanwhile."""
        if name in table.pins and table.pins[name].has_weights_of(pin):
            table.found[name] = found
            if not table.is_publish_due:
                table.is_publish_due = True
                self._tasks.spawn(self._publish_soon(table))

    async def _publish_soon(self, table: _Table) -> None:
        await asyncio.sleep(_PUBLISH_DELAY_S)
        self._publish(table)


def _still_valid(found: Mapping[str, _Found]) -> set[str]:
    return {name for name, each in found.items() if each.is_valid()}


def _downloaded(name: str, report: Mapping[str, Any]) -> _Found:
    if "problem" in report:
        return _Found(_failed(name, report["problem"]))
    identity = FileIdentity(contents=report["contents"], times=report["times"])
    return _Found(_entry(report["path"], identity), report["modified_ns"])


def _why_rank_is_too_high(rank: int, revision: Revision, base: FetchedBase) -> str:
    args = revision.config.args
    try:
        needed = base.driver.lora_rank(args, rank)
    except ValueError as error:
        return f"its rank is too high: {error}"
    if needed <= base.driver.lora_rank(args, base.lora_rank):
        return ""
    advice = "An administrator can restart it for them with `fma apply`"
    if isinstance(revision.config, DeclaredModel):
        advice = (
            f"Add --enable-lora --max-lora-rank {needed} to the options of its "
            "InferenceServerConfig, and then delete its requesters"
        )
    return f"its base was not started for adapters of rank {rank}. {advice}"


def _entry(path: str, identity: FileIdentity) -> AdapterEntry:
    # The contents of large files are only sampled, so their times are a part of the id.
    weights_id = f"{identity.contents}-{identity.times}"
    return AdapterEntry(id=weights_id, path=path, contents=identity.contents, times=identity.times)


def _local_entry(weights: WeightsId, copy: LocalCopy) -> AdapterEntry:
    return _entry(copy.path, FileIdentity(contents=weights.contents, times=copy.times))


def _failed(name: str, problem: str) -> AdapterEntry:
    return AdapterEntry(id="", error=f"Adapter '{name}' cannot be served: {problem}.")
