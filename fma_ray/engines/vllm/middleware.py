"""The middleware that fma-ray adds to vLLM's API server, through vLLM's --middleware flag.

It is the gate, with three additions: the control routes for the weight image, a sleep that keeps
paused requests, and an immediate exit when vLLM's engine core dies.
"""

import asyncio
import json
import os
from functools import partial
from typing import Any

from fma_ray import asgi
from fma_ray.engines.driver import INFO_PATH, STORE_PATH
from fma_ray.engines.gate import Gate, GateSecrets
from fma_ray.engines.vllm import patches
from fma_ray.engines.vllm.pauser import VllmPauser
from fma_ray.protocol.engine_http import SLEEP_PATH, WAKE_PATH

_CORE_CHECK_INTERVAL_S = 1.0


class VllmGate(Gate):
    """The gate in front of vLLM's API server.

    vLLM builds middleware from an import path alone, and passes it no arguments. So `VllmServer`
    sets the two class attributes before it starts vLLM.
    """

    secrets: GateSecrets
    why_stock_worker: str | None  # None if the engine has one of fma-ray's worker classes.

    def __init__(self, app: asgi.App) -> None:
        self._pauser = VllmPauser()
        super().__init__(partial(self._dispatch, app), self.secrets, self._pauser)
        # The arguments of the last store that succeeded on every worker.
        self._last_store: dict[str, str] | None = None
        self._core_watcher: asyncio.Task[None] | None = None

    async def _dispatch(
        self, app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Answer fma-ray's own control calls, and pass on to vLLM all else that the gate admits."""
        if scope["type"] != "http":
            return await app(scope, receive, send)
        engine = scope["app"].state.engine_client
        if self._core_watcher is None:
            self._core_watcher = asyncio.create_task(_watch_core(engine))

        async def send_unless_core_died(message: asgi.Message) -> None:
            # Once its core has died, vLLM answers requests with errors. If the process exits
            # without a response instead, the gateway sends the request to another engine.
            _exit_if_core_died(engine)
            await send(message)

        if scope["path"] == INFO_PATH:
            return await asgi.send_json(send, await self._describe(engine))
        if scope["path"] == STORE_PATH:
            arguments = json.loads(await asgi.read_body(receive))
            return await asgi.send_json(send, await self._store(engine, arguments))
        if self._pauser.is_paused and scope["path"] == SLEEP_PATH:
            await self._pauser.sleep()
            return await asgi.send_json(send, {"status": "sleeping"})
        if self._pauser.is_paused and scope["path"] == WAKE_PATH:
            is_awake = await self._pauser.wake()
            return await asgi.send_json(send, {"status": "awake" if is_awake else "sleeping"})
        return await self._pauser.serve(app, scope, receive, send_unless_core_died)

    async def _describe(self, engine: Any) -> dict[str, object]:
        """Prepare the engine for its sleeps, once, and return what it can and cannot do in them."""
        reports: list[dict[str, Any]]
        if self.why_stock_worker:
            reports = [{"image_bytes": 0, "why_no_image": self.why_stock_worker}]
        else:
            reports = await engine.collective_rpc("describe_weights")
        reasons = [report["why_no_image"] for report in reports if report["why_no_image"]]
        return {
            "image_bytes": sum(report["image_bytes"] for report in reports),
            "why_no_image": reasons[0] if reasons else None,
            "why_no_pause": await self._pauser.attach(engine, self.why_stock_worker),
            "forked": patches.children_were_forked(),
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
