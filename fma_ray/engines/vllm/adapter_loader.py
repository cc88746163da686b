"""Serves LoRA adapters in vLLM's API server: it loads them, and ties each request to its own.

vLLM reads an adapter's files again after it has dropped the adapter, in the middle of a step, where
an error ends the engine. So fma-ray starts vLLM with no limit on the adapters that it keeps, and
decides itself when each one goes.
"""

import asyncio
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from fma_ray.model_files.adapter_shapes import AdapterError
from fma_ray.protocol.adapters import AdapterEntry

# vLLM reads the first of these files that an adapter has.
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_CONFIG_FILE = "adapter_config.json"


class LoadedAdapter(NamedTuple):
    name: str  # As clients know it.
    lora_request: Any  # vLLM's `LoRARequest`.


_ADAPTER: ContextVar[LoadedAdapter | None] = ContextVar("fma_vllm_adapter", default=None)


@contextmanager
def use_for_request(adapter: LoadedAdapter | None) -> Iterator[None]:
    """Have vLLM answer the current request with `adapter`, whichever model its body names.

    A request without an adapter needs this too, because uvicorn may start it in a copy of the
    context of an earlier request on its connection.
    """
    outer_adapter = _ADAPTER.set(adapter)
    try:
        yield
    finally:
        _ADAPTER.reset(outer_adapter)


class VllmAdapterLoader:
    """The `AdapterLoader` for vLLM. The gate sets its `state` before the first load."""

    def __init__(self, *, has_stock_worker: bool, is_paused: Callable[[], bool]) -> None:
        self.state: Any = None  # That of vLLM's application.
        self._has_stock_worker = has_stock_worker
        self._is_paused = is_paused
        self._unloaded: set[int] = set()  # The ids of those that vLLM has yet to remove.

    @property
    def _engine(self) -> Any:
        return self.state.engine_client

    async def load(self, name: str, entry: AdapterEntry) -> LoadedAdapter:
        """Load an adapter from a private copy of its files.

        vLLM maps the files into memory, and would end with a SIGBUS if one shrank during the load.
        """
        self._check_engine()
        models = self.state.openai_serving_models
        if not isinstance(models.lora_requests, _AdaptersByName):
            _patch_handlers(models)
        number = models.lora_id_counter.inc(1)
        copy = Path(os.environ["FMA_SCRATCH"], f"adapter-{number}")
        # vLLM tells adapters apart by name, in a batch and in its caches. One name may stand for
        # two adapters at once, while requests for the earlier one are still running.
        request_class = import_module("vllm.lora.request").LoRARequest
        request = request_class(
            lora_name=f"{name}#{number}", lora_int_id=number, lora_path=str(copy)
        )
        try:
            await asyncio.to_thread(_copy_files, Path(entry.path), copy)
            await self._add(request)
        finally:
            shutil.rmtree(copy, ignore_errors=True)
        return LoadedAdapter(name=name, lora_request=request)

    async def unload(self, adapter: LoadedAdapter) -> None:
        """Remove an adapter, or leave that to a later call if vLLM may have a request for it.

        A background response outlives its HTTP request, and a pause puts off each abort.
        """
        self._unloaded.add(adapter.lora_request.lora_int_id)
        responses = getattr(self.state, "openai_serving_responses", None)
        if self._is_paused() or (responses and responses.background_tasks):
            return
        requests = self._engine.output_processor.request_states.values()
        in_use = {request.lora_request.lora_int_id for request in requests if request.lora_request}
        unused, self._unloaded = self._unloaded - in_use, self._unloaded & in_use
        for number in unused:
            await self._engine.remove_lora(number)

    def _check_engine(self) -> None:
        config = self._engine.vllm_config
        if config.lora_config is None:
            raise AdapterError("vLLM has no LoRA support for its base's architecture")
        if config.device_config.device_type == "cpu" and self._has_stock_worker:
            raise AdapterError("vLLM's own CPU worker would also apply it to its base's requests")

    async def _add(self, request: Any) -> None:
        if self._has_stock_worker:
            await self._engine.add_lora(request)
            return
        arguments = (request.lora_name, request.lora_int_id, request.lora_path)
        reasons = await self._engine.collective_rpc("load_adapter", args=arguments)
        if reason := next(filter(None, reasons), None):
            await self._engine.remove_lora(request.lora_int_id)  # Another worker may have it.
            raise AdapterError(reason)


class _AdaptersByName(dict[str, Any]):
    """vLLM's table of the adapters in --lora-modules, which a request's own adapter overrides."""

    def __contains__(self, name: object) -> bool:
        return _ADAPTER.get() is not None or super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        return adapter.lora_request if (adapter := _ADAPTER.get()) else super().__getitem__(name)


def _patch_handlers(models: Any) -> None:
    """Make vLLM's handlers heed `use_for_request`, and reply with that adapter's name."""
    stock_name = models.model_name

    def model_name(lora_request: Any = None) -> str:
        return adapter.name if (adapter := _ADAPTER.get()) else stock_name(lora_request)

    models.lora_requests = _AdaptersByName(models.lora_requests)
    models.model_name = model_name


def _copy_files(source: Path, target: Path) -> None:
    weight_files = [name for name in _WEIGHT_FILES if (source / name).exists()]
    try:
        target.mkdir()
        for name in (_CONFIG_FILE, *weight_files[:1]):
            shutil.copyfile(source / name, target / name)
    except OSError as error:
        raise AdapterError(f"its files could not be copied ({error.strerror})") from error
