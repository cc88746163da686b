"""The engine's routes. The model runs in threads, one per request, so that requests interleave."""

import asyncio
import base64
import gc
import json
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent import futures
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import torch

from fma_ray import asgi
from fma_ray.engines.base import Engine, EngineSpec
from fma_ray.engines.driver import INFO_PATH, STORE_PATH
from fma_ray.engines.torch import requests
from fma_ray.engines.torch.model import Model
from fma_ray.engines.torch.replies import Piece, Reply
from fma_ray.engines.torch.text import TextStream
from fma_ray.errors import FmaError

logger = logging.getLogger(__name__)

# Each running request holds a KV cache. Later ones wait their turn.
_MAX_RUNNING = 8

T = TypeVar("T")


class TorchEngine(Engine):
    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        if spec.device_count > 1:
            raise FmaError("engine_start_failed", "The torch engine runs on one device. Use vLLM.")
        self._model = Model(spec)
        self._weights = self._model.weights
        self._threads = futures.ThreadPoolExecutor(_MAX_RUNNING)
        self._running: set[futures.Future[Any]] = set()
        gc.freeze()

    async def sleep(self) -> None:
        await self._when_idle(self._weights.sleep)

    async def wake(self) -> None:
        await self._when_idle(self._weights.wake)

    async def check(self) -> None:
        # After a fault in a kernel, every CUDA call in this process fails, and so does this one.
        if self.spec.device == "cuda":
            await asyncio.to_thread(torch.cuda.synchronize)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        try:
            body = await asgi.read_body(receive)
            async with asyncio.TaskGroup() as group:
                answer = group.create_task(self._answer(scope["path"], body, send))
                await receive()  # Returns when the reply is complete, or the client has left.
                answer.cancel()
        except* FmaError as errors:
            error = errors.exceptions[0]
            assert isinstance(error, FmaError)
            await asgi.send_error(send, error)

    async def _answer(self, path: str, body: bytes, send: asgi.Send) -> None:
        model = self._model
        if path == INFO_PATH:
            await asgi.send_json(send, {"image_bytes": self._weights.image_bytes})
        elif path == STORE_PATH:
            store = partial(self._weights.store, **json.loads(body))
            await asgi.send_json(send, await self._when_idle(store))
        elif path == "/v1/embeddings" and model.embeds:
            await self._embed(requests.parse(requests.Embedding, body), send)
        elif path == "/v1/chat/completions" and not model.embeds:
            chat = requests.parse(requests.Chat, body)
            await self._complete(chat, [await asyncio.to_thread(model.encode_chat, chat)], send)
        elif path == "/v1/completions" and not model.embeds:
            completion = requests.parse(requests.Completion, body)
            prompts = await asyncio.to_thread(model.encode, completion.prompt)
            await self._complete(completion, prompts, send)
        else:
            routes = "/v1/embeddings" if model.embeds else "/v1/chat/completions, /v1/completions"
            message = f"On the torch engine, {self.spec.names[0]} lacks {path}. It has {routes}."
            raise FmaError("invalid_request", message)

    async def _embed(self, request: requests.Embedding, send: asgi.Send) -> None:
        inputs = await asyncio.to_thread(self._model.encode, request.input)
        self._check_length(max(map(len, inputs)), 0)
        data = []
        for index, tokens in enumerate(inputs):
            vector = await self._in_thread(self._model.embed, tokens)
            packed = base64.b64encode(vector.numpy().tobytes()).decode()
            embedding = packed if request.encoding_format == "base64" else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        count = sum(map(len, inputs))
        usage = {"prompt_tokens": count, "total_tokens": count}
        reply = {"object": "list", "model": self.spec.names[0], "data": data, "usage": usage}
        await asgi.send_json(send, reply)

    async def _complete(
        self, request: requests.Generation, prompts: list[list[int]], send: asgi.Send
    ) -> None:
        self._check_length(max(map(len, prompts)), request.max_tokens or 1)
        if request.logit_bias:
            self._model.checked(list(request.logit_bias))
        chat = isinstance(request, requests.Chat)
        reply = Reply(self.spec.names[0], chat=chat, prompt_tokens=sum(map(len, prompts)))
        async with aclosing(self._pieces(request, prompts, reply)) as pieces:
            if not request.stream:
                return await asgi.send_json(send, reply.whole([piece async for piece in pieces]))
            await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
            try:
                async for piece in pieces:
                    await asgi.send_chunk(send, asgi.event(reply.chunk(piece)))
            except FmaError as error:
                return await asgi.end_stream_with_error(send, error)
        if request.stream_options.include_usage:
            await asgi.send_chunk(send, asgi.event(reply.usage_chunk()))
        return await asgi.send_chunk(send, b"data: [DONE]\n\n", last=True)

    async def _pieces(
        self, request: requests.Generation, prompts: list[list[int]], reply: Reply
    ) -> AsyncGenerator[Piece]:
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        for choice, prompt in enumerate(p for p in prompts for _ in range(request.n)):
            text = TextStream(self._model.decode, prompt, stops)
            reason = "length"
            async with aclosing(self._tokens(prompt, request, choice)) as tokens:
                async for token in tokens:
                    reply.completion_tokens += 1
                    ended = token in self._model.end_tokens and not request.ignore_eos
                    if not ended and (ready := text.add(token)):
                        yield Piece(choice, ready)
                    if ended or text.stopped:
                        reason = "stop"
                        break
            yield Piece(choice, text.flush(), reason)

    async def _tokens(
        self, prompt: list[int], request: requests.Generation, choice: int
    ) -> AsyncGenerator[int]:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[int | None] = asyncio.Queue()
        abandoned = threading.Event()

        def take(token: int) -> bool:
            loop.call_soon_threadsafe(queue.put_nowait, token)
            ended = token in self._model.end_tokens and not request.ignore_eos
            return not (ended or abandoned.is_set())

        limit = request.max_tokens or self._model.context_length - len(prompt)
        work = self._in_thread(self._model.generate, prompt, request, choice, limit, take)
        running = asyncio.create_task(work)
        running.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (token := await queue.get()) is not None:
                yield token
            await running
        finally:
            abandoned.set()
            running.cancel()

    async def _when_idle(self, function: Callable[[], T]) -> T:
        """Run it once the model is not in use: an abandoned request may be in its last step."""
        if running := list(self._running):
            await asyncio.to_thread(futures.wait, running)
        return await asyncio.to_thread(function)

    async def _in_thread(self, function: Callable[..., T], *args: object) -> T:
        work = self._threads.submit(function, *args)
        self._running.add(work)
        work.add_done_callback(self._running.discard)
        try:
            return await asyncio.wrap_future(work)
        except Exception as error:
            logger.exception("The model failed.")
            raise FmaError("internal_error", f"The model failed: {error}") from error

    def _check_length(self, prompt_tokens: int, new_tokens: int) -> None:
        if prompt_tokens + new_tokens > (limit := self._model.context_length):
            raise FmaError(
                "context_length_exceeded",
                f"This model holds {limit} tokens, but the request has {prompt_tokens} "
                f"and asks for {new_tokens} more.",
            )
