"""The middleware that fma-ray adds to vLLM's API server, through vLLM's --middleware flag.

It is the gate, with these additions: the control routes for weight images and swaps, LoRA adapters,
a sleep that keeps paused requests, and an immediate exit when vLLM's engine core dies.
"""

import asyncio
import json
import os
import traceback
from functools import partial
from typing import Any

from fma_ray import asgi
from fma_ray.engines.adapters import ADAPTER_PATHS, AdapterTable, requested_adapter
from fma_ray.engines.driver import DROP_PATH, INFO_PATH, STORE_PATH, SWAP_PATH, SwapCommand
from fma_ray.engines.gate import Gate, GateSecrets
from fma_ray.engines.vllm import patches, served_kind, swap
from fma_ray.engines.vllm.adapter_loader import VllmAdapterLoader, use_for_request
from fma_ray.engines.vllm.pauser import VllmPauser
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import SLEEP_PATH, WAKE_PATH

_CORE_CHECK_INTERVAL_S = 1.0


class VllmGate(Gate):
    """The gate in front of vLLM's API server.

    vLLM builds middleware from an import path alone, and passes it no arguments. So `VllmServer`
    sets the class attributes before it starts vLLM.
    """

    secrets: GateSecrets
    why_stock_worker: str | None  # None if the engine has one of fma-ray's worker classes.
    max_loaded_adapters: int

    def __init__(self, app: asgi.App) -> None:
        self._pauser = VllmPauser()
        super().__init__(partial(self._dispatch, app), self.secrets, self._pauser)
        self._loader = VllmAdapterLoader(
            has_stock_worker=bool(self.why_stock_worker), is_paused=lambda: self._pauser.is_paused
        )
        self._adapters = AdapterTable(self._loader, max_loaded=self.max_loaded_adapters)
        self._why_no_swap: str | None = "it has not been described yet"
        # The arguments of the last store that succeeded on every worker.
        self._last_store: dict[str, str] | None = None
        self._core_watcher: asyncio.Task[None] | None = None

    async def _dispatch(
        self, app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Answer fma-ray's own control calls, and pass on to vLLM all else that the gate admits."""
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        state = scope["app"].state
        engine = state.engine_client
        if self._core_watcher is None:
            self._loader.state = state
            self._core_watcher = asyncio.create_task(_watch_core(engine))

        async def send_unless_core_died(message: asgi.Message) -> None:
            # Once its core has died, vLLM answers requests with errors. If the process exits
            # without a response instead, the gateway sends the request to another engine.
            _exit_if_core_died(engine)
            await send(message)

        if scope["path"] == INFO_PATH:
            return await asgi.send_json(send, await self._describe(state))
        if scope["path"] == STORE_PATH:
            arguments = json.loads(await asgi.read_body(receive))
            return await asgi.send_json(send, await self._store(engine, arguments))
        if scope["path"] == SWAP_PATH:
            command = SwapCommand(**json.loads(await asgi.read_body(receive)))
            return await self._swap(state, command, send)
        if scope["path"] == DROP_PATH:
            image = json.loads(await asgi.read_body(receive))["id"]
            await engine.collective_rpc("drop_weights", args=(image,))
            return await asgi.send_json(send, {})
        if scope["path"] in ADAPTER_PATHS:
            return await self._adapters.answer(scope, receive, send)
        if self._pauser.is_paused and scope["path"] == SLEEP_PATH:
            await self._pauser.sleep()
            return await asgi.send_json(send, {"status": "sleeping"})
        if self._pauser.is_paused and scope["path"] == WAKE_PATH:
            is_awake = await self._pauser.wake()
            return await asgi.send_json(send, {"status": "awake" if is_awake else "sleeping"})
        if name := requested_adapter(scope):
            return await self._serve_adapter(name, app, scope, receive, send_unless_core_died)
        with use_for_request(None):
            return await self._pauser.serve(app, scope, receive, send_unless_core_died)

    async def _serve_adapter(
        self, name: str, app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        try:
            async with self._adapters.use(name) as adapter:
                with use_for_request(adapter):
                    await self._pauser.serve(app, scope, receive, send)
        except FmaError as error:
            await asgi.send_error(send, error)

    async def _swap(self, state: Any, command: SwapCommand, send: asgi.Send) -> None:
        """Answer a `SwapCommand`. After an error, the launcher ends the engine."""
        try:
            if self._why_no_swap:
                raise RuntimeError(f"This engine cannot swap, because {self._why_no_swap}.")
            if self._requests:
                raise RuntimeError("This engine cannot swap while it has requests.")
            image = await swap.swap(state, self._pauser, command)
            await self._adapters.clear()
        except Exception as error:  # vLLM passes on a worker's error as a plain Exception.
            traceback.print_exc()
            return await asgi.send_error(send, FmaError("engine_failed", str(error)))
        return await asgi.send_json(send, {"id": image})

    async def _describe(self, state: Any) -> dict[str, object]:
        """Prepare the engine for its sleeps, once, and return what it can and cannot do."""
        engine = state.engine_client
        reports: list[dict[str, Any]]
        if reason := self.why_stock_worker:
            reports = [{"image_bytes": 0, "why_no_image": reason, "why_no_swap": reason}]
        else:
            reports = await engine.collective_rpc("describe_weights")
        reasons = [report["why_no_image"] for report in reports if report["why_no_image"]]
        self._why_no_swap = swap.why_no_swap(state) or reports[0]["why_no_swap"]
        if self._why_no_swap:
            print(f"This engine cannot be shared, because {self._why_no_swap}.", flush=True)
        return {
            "image_bytes": sum(report["image_bytes"] for report in reports),
            "why_no_image": reasons[0] if reasons else None,
            "why_no_swap": self._why_no_swap,
            "why_no_pause": await self._pauser.attach(engine, self.why_stock_worker),
            "forked": patches.children_were_forked(),
            "kind": served_kind.kind_of(await engine.get_supported_tasks(), engine.model_config),
            # With --max-model-len auto, the engine core has lowered this to what its cache holds.
            "max_model_len": engine.model_config.max_model_len,
        }

    async def _store(self, engine: Any, arguments: dict[str, str]) -> dict[str, str]:
        """Have every worker make or move its weight image, and return a `StoreResult`'s fields.

        Each worker has an image of its own shard of the weights, and the launcher counts them as
        one image. So if only some of the workers fail, the others move their images back.
        """
        results = await _store_on_workers(engine, arguments)
        failures = [result for result in results if "error" in result]
        if not failures:
            self._last_store = arguments
            return {"id": "+".join(result["id"] for result in results)}
        if self._last_store and len(failures) < len(results):
            rollbacks = await _store_on_workers(engine, self._last_store)
            if any("error" in result for result in rollbacks):
                raise RuntimeError(
                    "Some workers could not move their weight images, and the others could not "
                    f"move theirs back: {failures[0]['error']}"
                )
        return failures[0]


async def _store_on_workers(engine: Any, arguments: dict[str, str]) -> list[dict[str, str]]:
    return list(await engine.collective_rpc("store_weights", kwargs=arguments))


async def _watch_core(engine: Any) -> None:
    """Exit soon after the engine core dies, even if no request notices.

    Left alone, vLLM would stop accepting connections, and then wait for the launcher to close its
    open ones before it exits.
    """
    while True:
        _exit_if_core_died(engine)
        await asyncio.sleep(_CORE_CHECK_INTERVAL_S)


def _exit_if_core_died(engine: Any) -> None:
    if engine.errored:
        print("vLLM's engine core has died, so its API server exits too.", flush=True)
        os._exit(1)
