"""The torch engine's ASGI application, which passes each request to the code for its route."""

import asyncio
import gc

import torch

from fma_ray import asgi
from fma_ray.engines.adapters import requested_adapter
from fma_ray.engines.base import Engine, EngineSpec
from fma_ray.engines.gate import current_request
from fma_ray.engines.torch import generation_routes, pooling_routes
from fma_ray.engines.torch.control import CONTROL_PATHS, ControlRoutes
from fma_ray.engines.torch.exchange import Exchange
from fma_ray.engines.torch.loaded_model import LoadedModel
from fma_ray.engines.torch.support import USE_VLLM
from fma_ray.errors import FmaError
from fma_ray.protocol.profile import ModelKind

_ROUTES_BY_KIND = {
    ModelKind.GENERATE: generation_routes.ROUTES,
    ModelKind.EMBED: pooling_routes.EMBED_ROUTES | pooling_routes.SCORE_ROUTES,
    ModelKind.RERANK: pooling_routes.SCORE_ROUTES | pooling_routes.CLASSIFY_ROUTES,
    ModelKind.CLASSIFY: pooling_routes.CLASSIFY_ROUTES,
}


class TorchEngine(Engine):
    """An engine that serves one `transformers` model, on the routes of the model's kind.

    It batches concurrent requests. Any request can be paused.
    """

    _fma_counts_tokens = True

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        if spec.device_count > 1:
            message = (
                f"The torch engine runs on one device, but this model has {spec.device_count}. "
                f"Give the model one GPU, or {USE_VLLM}."
            )
            raise FmaError("engine_start_failed", message)
        self._model = LoadedModel(spec)
        self._batcher = self._fma_pauser = self._model.batcher
        self._control = ControlRoutes(self._model)
        gc.freeze()  # Later garbage collections then skip all that has been loaded.

    async def sleep(self) -> None:
        await self._batcher.run_when_idle(self._model.network.weights.sleep)

    async def wake(self) -> None:
        await self._batcher.run_when_idle(self._model.network.weights.wake)

    async def check(self) -> None:
        # After a fault in a kernel, every CUDA call in this process fails, including this one.
        if self.spec.device == "cuda":
            await asyncio.to_thread(torch.cuda.synchronize)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["path"] in CONTROL_PATHS:
            return await self._control.answer(scope, receive, send)
        adapter_name = requested_adapter(scope)
        if not adapter_name:
            current_request().allow_pause()
        try:
            body = await asgi.read_body(receive)
            async with asyncio.TaskGroup() as group:
                responding = group.create_task(self._serve_as(adapter_name, scope, body, send))
                await receive()  # This returns once the response is complete or the client is gone.
                responding.cancel()
        except* FmaError as errors:
            error = errors.exceptions[0]
            assert isinstance(error, FmaError)
            await asgi.send_error(send, error)
        return None

    async def _serve_as(
        self, adapter_name: str, scope: asgi.Scope, body: bytes, send: asgi.Send
    ) -> None:
        """Answer a request with the named adapter, or without a name with the model itself."""
        model = self._model
        if not adapter_name:
            exchange = Exchange(model=model, name=model.name, body=body, send=send)
            return await _route(scope["path"], exchange)
        async with self._control.adapters.use(adapter_name) as adapter:
            current_request().allow_pause()
            exchange = Exchange(
                model=model, name=adapter_name, adapter=adapter, body=body, send=send
            )
            return await _route(scope["path"], exchange)


async def _route(path: str, exchange: Exchange) -> None:
    routes = _ROUTES_BY_KIND[exchange.model.kind]
    if path in routes:
        return await routes[path](exchange)
    if any(path in others for others in _ROUTES_BY_KIND.values()):
        problem = f"is of the kind '{exchange.model.kind}', and cannot serve {path}."
    else:
        problem = f"runs on the torch engine, which does not support {path}. For that, {USE_VLLM}."
    message = f"Model '{exchange.name}' {problem} It serves {', '.join(routes)}."
    raise FmaError("invalid_request", message)
