"""Tells the gate which of vLLM's requests can be paused, when they advance, and their tokens.

One HTTP request becomes any number of *engine requests* in vLLM: one for each prompt and choice,
and for each step of a beam search. vLLM's output processor learns of each of them just before the
engine core does, and gets each token even if the response is not a stream. So the two hooks here
wrap its methods.
"""

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fma_ray import asgi
from fma_ray.engines.gate import RequestProgress, current_request
from fma_ray.engines.vllm import tokens
from fma_ray.engines.vllm.pause_rules import RequestRules, steps_to_prefill


@dataclass
class _HttpRequest:
    progress: RequestProgress
    engine_request_ids: list[str] = field(default_factory=list)
    was_cancelled: bool = False
    has_ended: bool = False  # A background response of /v1/responses goes on generating.


_HTTP_REQUEST: ContextVar[_HttpRequest | None] = ContextVar("fma_vllm_request", default=None)


class ProgressTracker:
    """Follows the engine requests of vLLM's `AsyncLLM`, and reports on them to the gate."""

    def __init__(self, engine: Any, *, can_pause: bool) -> None:
        self._engine = engine
        self._rules = RequestRules.for_engine(engine.vllm_config) if can_pause else None
        self._steps_to_prefill = steps_to_prefill(engine.vllm_config)
        self._progress_by_id: dict[str, RequestProgress] = {}
        # After a resume, the steps until a request that has not advanced counts as queued.
        self._prefill_steps_left = 0
        self._last_step_time: float | None = None
        processor = engine.output_processor
        self._unfinished = processor.request_states
        processor.add_request = partial(self._add_request, processor.add_request)
        processor.process_outputs = partial(self._process_outputs, processor.process_outputs)

    async def serve(
        self, app: asgi.App, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> None:
        """Have vLLM's `app` answer a request, and follow the engine requests that it makes."""
        request = _HttpRequest(current_request())
        outer_request = _HTTP_REQUEST.set(request)

        async def send_counted(message: asgi.Message) -> None:
            tokens.take_final_usage(request.progress.usage, scope)
            await send(message)

        try:
            await app(scope, receive, send_counted)
        except asyncio.CancelledError:
            # The gate has ended the request. vLLM runs its handler in a task of its own, which
            # would go on generating.
            request.was_cancelled = True
            await self._engine.abort(request.engine_request_ids, internal=True)
            raise
        finally:
            _HTTP_REQUEST.reset(outer_request)
            request.has_ended = True
            for request_id in request.engine_request_ids:
                self._progress_by_id.pop(request_id, None)

    def mark_resumed(self) -> None:
        """Begin to count the steps in which the engine prefills the resumed requests."""
        self._prefill_steps_left = self._steps_to_prefill

    def _add_request(
        self,
        add: Any,
        engine_request: Any,
        prompt: str | None,
        parent_req: Any = None,
        request_index: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        request = _HTTP_REQUEST.get()
        if request and request.was_cancelled:  # It was still being tokenized.
            raise asyncio.CancelledError
        add(engine_request, prompt, parent_req, request_index, *args, **kwargs)
        if request is None or request.has_ended:
            return
        request.engine_request_ids.append(engine_request.request_id)
        self._progress_by_id[engine_request.request_id] = request.progress
        tokens.count_prompt(request.progress.usage, engine_request, request_index)
        if self._rules and self._rules.can_pause(engine_request):
            request.progress.allow_pause()
        else:
            request.progress.forbid_pause()

    def _process_outputs(
        self, process: Any, outputs: Sequence[Any], step_time: float, *args: Any, **kwargs: Any
    ) -> Any:
        counted = []
        for output in outputs:
            if progress := self._progress_by_id.get(output.request_id):
                progress.advance()
                if output.events:
                    tokens.count_queue_time(progress.usage, output.events)
                # vLLM drops what the core generates for a request that a stop string has ended.
                if output.request_id in self._unfinished:
                    counted.append((progress.usage, output))
        # The outputs of a large step come in several calls.
        if self._prefill_steps_left and step_time != self._last_step_time:
            self._last_step_time = step_time
            self._count_prefill_step()
        result = process(outputs, step_time, *args, **kwargs)
        for meter, output in counted:  # By now, vLLM has cut off any tokens after a stop string.
            meter.add(completion_tokens=len(output.new_token_ids))
        return result

    def _count_prefill_step(self) -> None:
        """Mark the requests as queued once all that the engine has room for must have advanced.

        vLLM does not say which requests wait for `max_num_seqs` or for space in the KV cache.
        """
        self._prefill_steps_left -= 1
        if not self._prefill_steps_left:
            for progress in self._progress_by_id.values():
                progress.mark_queued()
