"""The torch engine's control routes, with which its launcher manages its weights and adapters."""

import asyncio
import json
import logging
from functools import partial
from typing import Any

from fma_ray import asgi
from fma_ray.engines.adapters import ADAPTER_PATHS, AdapterTable
from fma_ray.engines.driver import DROP_PATH, INFO_PATH, STORE_PATH, SWAP_PATH, SwapCommand
from fma_ray.engines.torch.loaded_model import LoadedModel
from fma_ray.engines.torch.lora import MAX_LOADED_ADAPTERS, PeftLoader
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_load import METRICS_PATH

logger = logging.getLogger(__name__)

CONTROL_PATHS = frozenset(
    {INFO_PATH, STORE_PATH, SWAP_PATH, DROP_PATH, METRICS_PATH, *ADAPTER_PATHS}
)


class ControlRoutes:
    """The answers to `CONTROL_PATHS`, and the table of `adapters` that some of them maintain."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._batcher = model.batcher
        self._loader = PeftLoader(model.network)
        self.adapters = AdapterTable(self._loader, MAX_LOADED_ADAPTERS)

    async def answer(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["path"] == METRICS_PATH:
            await asgi.send_head(send, 200, [(b"content-type", b"text/plain; version=0.0.4")])
            await asgi.send_chunk(send, self._batcher.load().as_metrics(), last=True)
            return
        if scope["path"] in ADAPTER_PATHS:
            await self.adapters.answer(scope, receive, send)
            if self.adapters.has_entries:
                self._loader.prepare()
            return
        fields = json.loads(await asgi.read_body(receive) or b"{}")
        try:
            await asgi.send_json(send, await self._manage_weights(scope["path"], fields))
        except FmaError as error:
            await asgi.send_error(send, error)

    async def _manage_weights(self, path: str, fields: dict[str, Any]) -> object:
        network = self._model.network
        if path == STORE_PATH:
            return await self._batcher.run_when_idle(partial(network.weights.store, **fields))
        if path == SWAP_PATH:
            return {"id": await self._swap(SwapCommand(**fields))}
        if path == DROP_PATH:  # Requests may be running, but none of them uses a kept image.
            await asyncio.to_thread(network.weights.drop, fields["id"])
            return {}
        return {
            "image_bytes": network.weights.image_bytes,
            "can_swap": network.can_swap,
            "kind": self._model.kind,
            "max_model_len": self._model.tokenizer.context_length,
            "notes": self._model.notes,
        }

    async def _swap(self, command: SwapCommand) -> str:
        """Replace the weights, and return their image's id. The launcher ends a failed engine."""
        self._model.names = ()  # While the weights are in doubt, the engine answers to no name.
        await self.adapters.clear()
        try:
            image_id = await self._batcher.run_when_idle(partial(self._model.network.swap, command))
        except Exception as error:
            logger.exception("The swap to model '%s' failed.", command.names[0])
            raise FmaError("engine_failed", f"Its weights could not be loaded: {error}") from error
        self._model.rename(command.names)
        return image_id
