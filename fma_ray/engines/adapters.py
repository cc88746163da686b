"""An engine's table of LoRA adapters, which loads each of them when a request first asks for it.

The launcher says which adapters there are, and the gateway names one in a request's header. Both
built-in engines use this table, each with an `AdapterLoader` of its own.

A load runs only while a request that cannot be paused waits for it, so it never meets a sleep. A
request that cannot begin yet holds up no switch, because the gate refuses it when it closes.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar
from urllib.parse import unquote

from fma_ray import asgi
from fma_ray.engines.driver import ADAPTERS_PATH, LOADED_ADAPTERS_PATH
from fma_ray.engines.gate import current_request
from fma_ray.errors import FmaError
from fma_ray.model_files.adapter_shapes import AdapterError
from fma_ray.model_files.identity import FileIdentity, identify
from fma_ray.protocol.adapters import AdapterEntry
from fma_ray.protocol.engine_http import ADAPTER_HEADER
from fma_ray.tasks import until

logger = logging.getLogger(__name__)

ADAPTER_PATHS = (ADAPTERS_PATH, LOADED_ADAPTERS_PATH)  # `AdapterTable.answer` answers these.
_ADAPTER_HEADER = ADAPTER_HEADER.encode()
# After an apply, a gateway may learn of an adapter before the engine does.
_UNKNOWN_NAME_WAIT_S = 10.0
_FILES_CHANGED = "its files have changed since they were applied. Run `fma apply` to serve them"

T = TypeVar("T")


class AdapterLoader(Protocol[T]):
    """The part of a server that loads adapters. Its calls never overlap."""

    async def load(self, name: str, entry: AdapterEntry) -> T:
        """Read the adapter, so that its files are not needed again. The engine is awake.

        Raise AdapterError if the adapter is at fault. No error may leave the engine changed.
        """

    async def unload(self, adapter: T) -> None:
        """Free an adapter that no request uses. The engine is asleep only during `clear`."""


@dataclass
class _Load(Generic[T]):
    """An adapter that is loaded or being loaded."""

    task: asyncio.Task[T]
    requests: int = 0

    @property
    def is_idle(self) -> bool:
        return not self.requests and self.task.done()


def requested_adapter(scope: asgi.Scope) -> str:
    """Return the name of the adapter that a request is for, or "" if it is for the base."""
    encoded = asgi.header(scope["headers"], _ADAPTER_HEADER)
    return unquote(encoded) if encoded else ""


class AdapterTable(Generic[T]):
    """The adapters that an engine serves, of which at most `max_loaded` are loaded at a time."""

    def __init__(self, loader: AdapterLoader[T], max_loaded: int) -> None:
        self._loader = loader
        self._max_loaded = max_loaded
        self._entries: Mapping[str, AdapterEntry] = {}
        # By name and id, least recently used first. A load that fails removes itself.
        self._loads: dict[tuple[str, str], _Load[T]] = {}
        self._loader_lock = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def has_entries(self) -> bool:
        return bool(self._entries)

    async def answer(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        """Answer the launcher's call to one of `ADAPTER_PATHS`, awake or asleep."""
        body = await asgi.read_body(receive)
        if scope["path"] == ADAPTERS_PATH:
            adapters = json.loads(body)["adapters"]
            self._entries = {name: AdapterEntry(**fields) for name, fields in adapters.items()}
            self._changed.set()
        loaded = [key for key, load in self._loads.items() if load.task.done()]
        await asgi.send_json(send, {"names": [key[0] for key in loaded if self._is_listed(key)]})

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[T]:
        """Load the adapter if need be, and keep it for one request. Raise FmaError if that fails.

        Enter this before the request has sent anything, or has called `allow_pause`.
        """
        with current_request().usage.adapter_wait:
            if not self._can_begin(name):
                await self._wait_to_begin(name)
        load = self._find_or_start_load(name)
        load.requests += 1
        try:
            with current_request().usage.adapter_wait:
                adapter = await _outlast_cancellation(load.task)
            yield adapter
        finally:
            load.requests -= 1
            self._changed.set()

    async def clear(self) -> None:
        """Forget and unload all adapters, for a swap. No request may be in flight."""
        self._entries = {}
        async with self._loader_lock:
            while self._loads:
                _, load = self._loads.popitem()
                await self._loader.unload(load.task.result())

    def _is_listed(self, key: tuple[str, str]) -> bool:
        name, adapter_id = key
        return name in self._entries and self._entries[name].id == adapter_id

    def _can_begin(self, name: str) -> bool:
        """Return whether a request can get the adapter, or its error, with at most a load."""
        entry = self._entries.get(name)
        if entry is None:
            return False
        if entry.error or (name, entry.id) in self._loads:
            return True
        return bool(entry.path) and (
            len(self._loads) < self._max_loaded
            or any(load.is_idle for load in self._loads.values())
        )

    async def _wait_to_begin(self, name: str) -> None:
        """Wait for the adapter's entry, for its download, and for room to load it."""
        with current_request().refusable():
            await until(self._changed, lambda: name in self._entries, _UNKNOWN_NAME_WAIT_S)
            await until(self._changed, lambda: name not in self._entries or self._can_begin(name))

    def _find_or_start_load(self, name: str) -> _Load[T]:
        entry = self._entries.get(name)
        if entry is None:
            raise FmaError("model_not_found", f"There is no adapter called '{name}'.")
        if entry.error:
            raise FmaError("adapter_failed", entry.error)
        key = (name, entry.id)
        load = self._loads.pop(key, None)
        if load is None:
            load = _Load(asyncio.create_task(self._load(name, entry, self._make_room())))
        self._loads[key] = load
        return load

    def _make_room(self) -> list[T]:
        """Take out the idle adapters that are no longer listed, or else the oldest if need be."""
        idle = [key for key, load in self._loads.items() if load.is_idle]
        evicted = [key for key in idle if not self._is_listed(key)]
        if not evicted and len(self._loads) >= self._max_loaded:
            evicted = idle[:1]
        return [self._loads.pop(key).task.result() for key in evicted]

    async def _load(self, name: str, entry: AdapterEntry, evicted: Sequence[T]) -> T:
        try:
            async with self._loader_lock:
                for adapter in evicted:
                    await self._loader.unload(adapter)
                return await self._load_unchanged_files(name, entry)
        except Exception as error:
            del self._loads[name, entry.id]  # The next request tries again.
            raise _load_failure(name, error) from None
        finally:
            self._changed.set()

    async def _load_unchanged_files(self, name: str, entry: AdapterEntry) -> T:
        if not await asyncio.to_thread(_has_its_files, entry):
            raise AdapterError(_FILES_CHANGED)
        adapter = await self._loader.load(name, entry)
        if not await asyncio.to_thread(_has_its_files, entry):
            await self._loader.unload(adapter)
            raise AdapterError(_FILES_CHANGED)
        return adapter


def _has_its_files(entry: AdapterEntry) -> bool:
    expected = FileIdentity(contents=entry.contents, times=entry.times)
    try:
        return identify([Path(entry.path)]) == expected
    except OSError:
        return False


def _load_failure(name: str, error: Exception) -> FmaError:
    """Log why a load has failed, and return the error for clients, which quotes only our words."""
    is_explained = isinstance(error, AdapterError)
    cause = str(error) if is_explained else "the engine failed on it. Its base's log says why"
    message = f"Adapter '{name}' could not be loaded: {cause}."
    logger.error(message, exc_info=None if is_explained else error)
    return FmaError("adapter_failed", message)


async def _outlast_cancellation(task: asyncio.Task[T]) -> T:
    """Return the task's result. If the caller is cancelled, it first waits for the task to end.

    Its request thus stays in the gate's count, and the engine does not sleep during the load.
    """
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        raise
