"""Pauses vLLM's requests for the gate, and keeps them across a sleep.

A pause is vLLM's sleep of level 0, which only stops its scheduler. The sleep that follows has to
say `mode=keep`, so that vLLM preempts the requests and does not abort them.
"""

import pkgutil
from functools import partial
from typing import Any

from fma_ray import asgi
from fma_ray.engines.vllm.pause_rules import why_engine_cannot_pause
from fma_ray.engines.vllm.progress import ProgressTracker

# The private names on which pausing and counting rely. Those of vLLM's config are checked by
# reading them.
PRIVATE_NAMES = (
    "vllm.sampling_params:SamplingParams.detokenize",
    "vllm.sampling_params:SamplingParams.thinking_token_budget",
    "vllm.v1.core.sched.interface:PauseState.PAUSED_ALL",
    "vllm.v1.engine:EngineCoreOutput.new_token_ids",
    "vllm.v1.engine:EngineCoreOutput.request_id",
    "vllm.v1.engine:EngineCoreRequest.mm_features",
    "vllm.v1.engine:EngineCoreRequest.prompt_embeds",
    "vllm.v1.engine:EngineCoreRequest.prompt_token_ids",
    "vllm.v1.engine:EngineCoreRequest.request_id",
    "vllm.v1.engine:EngineCoreRequest.sampling_params",
    "vllm.v1.engine.core_client:AsyncMPClient.abort_requests_async",
    "vllm.v1.engine.output_processor:OutputProcessor.add_request",
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
)


class VllmPauser:
    """The gate's `Pauser` for vLLM. Until `attach` has succeeded, no request can be paused."""

    def __init__(self) -> None:
        self.is_paused = False  # From a pause until vLLM's scheduler runs again.
        self._engine: Any = None
        self._tracker: ProgressTracker | None = None
        self._held_aborts: list[str] = []

    async def attach(self, engine: Any, why_stock_worker: str | None) -> str | None:
        """Hook into vLLM's `AsyncLLM`. Return why its requests cannot be paused, or else None."""
        self._engine = engine
        try:
            for name in PRIVATE_NAMES:
                pkgutil.resolve_name(name)
            reason = why_engine_cannot_pause(engine.vllm_config) or why_stock_worker
            if not reason:
                reason = next(filter(None, await engine.collective_rpc("why_no_pause")), None)
            core = engine.engine_core
            core.abort_requests_async = partial(self._abort_or_hold, core.abort_requests_async)
            self._tracker = ProgressTracker(engine, can_pause=reason is None)
        except (AttributeError, ImportError) as error:
            return f"this release of vLLM lacks something that fma-ray needs for that ({error})"
        return reason

    async def serve(
        self, app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Have vLLM's `app` answer a request, and report its progress if the hooks are in place."""
        if self._tracker is None:
            return await app(scope, receive, send)
        return await self._tracker.serve(app, scope, receive, send)

    async def pause(self) -> None:
        """Stop vLLM's scheduler, and wait for the steps that are under way."""
        self.is_paused = True
        await self._engine.sleep(level=0, mode="keep")

    async def sleep(self) -> None:
        """Put the engine to sleep with its paused requests."""
        await self._engine.sleep(level=1, mode="keep")

    async def wake(self) -> bool:
        """Wake the engine, and return whether it is awake. vLLM then runs the requests at once."""
        return await self._start_scheduler(tags=None)

    async def resume(self) -> None:
        """Let the requests run, unless a wake has already done so."""
        assert self._tracker is not None
        self._tracker.mark_resumed()
        if self.is_paused:
            await self._start_scheduler(tags=["scheduling"])

    async def _start_scheduler(self, tags: list[str] | None) -> bool:
        if not await self._engine.wake_up(tags):
            return False
        self.is_paused = False
        request_ids, self._held_aborts = self._held_aborts, []
        await self._engine.engine_core.abort_requests_async(request_ids)
        return True

    async def _abort_or_hold(self, abort: Any, request_ids: list[str]) -> None:
        """Abort requests in the engine core, or put that off until their pause has ended.

        After an abort, the core runs a step to tell the workers, even while it sleeps. That step
        may write to GPU memory that the sleep has unmapped.
        """
        if self.is_paused:
            self._held_aborts += request_ids
        else:
            await abort(request_ids)
