"""The torch engine's ASGI application, which answers the OpenAI routes and the control routes."""

import asyncio
import base64
import gc
import json
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

import torch

from fma_ray import asgi
from fma_ray.engines.base import Engine, EngineSpec
from fma_ray.engines.driver import INFO_PATH, STORE_PATH
from fma_ray.engines.gate import current_request
from fma_ray.engines.torch.detokenizer import Detokenizer
from fma_ray.engines.torch.loaded_model import LoadedModel
from fma_ray.engines.torch.model_threads import ModelThreads
from fma_ray.engines.torch.openai_requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    GenerationRequest,
    parse_request,
)
from fma_ray.engines.torch.openai_responses import ChoiceDelta, ResponseBuilder
from fma_ray.errors import FmaError

_CHAT_PATH = "/v1/chat/completions"
_COMPLETIONS_PATH = "/v1/completions"
_EMBEDDINGS_PATH = "/v1/embeddings"


class TorchEngine(Engine):
    """An engine that serves one `transformers` model: chat and completions, or embeddings.

    It works on several requests at once, but does not batch them. Any request can be paused.
    """

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(spec)
        if spec.device_count > 1:
            message = (
                f"The torch engine runs on one device, but this model has {spec.device_count}. "
                "Give the model one GPU, or run it on vLLM."
            )
            raise FmaError("engine_start_failed", message)
        self._name = spec.names[0]
        self._threads = self._fma_pauser = ModelThreads()
        self._model = LoadedModel(spec, before_layer=self._threads.interrupt_if_pausing)
        gc.freeze()  # Later garbage collections then skip all that has been loaded.

    async def sleep(self) -> None:
        await self._threads.run_when_idle(self._model.weights.sleep)

    async def wake(self) -> None:
        await self._threads.run_when_idle(self._model.weights.wake)

    async def check(self) -> None:
        # After a fault in a kernel, every CUDA call in this process fails, including this one.
        if self.spec.device == "cuda":
            await asyncio.to_thread(torch.cuda.synchronize)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        current_request().allow_pause()
        try:
            body = await asgi.read_body(receive)
            async with asyncio.TaskGroup() as group:
                responding = group.create_task(self._route(scope["path"], body, send))
                await receive()  # This returns once the response is complete or the client is gone.
                responding.cancel()
        except* FmaError as errors:
            error = errors.exceptions[0]
            assert isinstance(error, FmaError)
            await asgi.send_error(send, error)

    async def _route(self, path: str, body: bytes, send: asgi.Send) -> None:
        model = self._model
        if path == INFO_PATH:
            await asgi.send_json(send, {"image_bytes": model.weights.image_bytes})
        elif path == STORE_PATH:
            store = partial(model.weights.store, **json.loads(body))
            await asgi.send_json(send, await self._threads.run_when_idle(store))
        elif path == _EMBEDDINGS_PATH and model.is_embedding_model:
            await self._embed(parse_request(EmbeddingRequest, body), send)
        elif path == _CHAT_PATH and not model.is_embedding_model:
            chat = parse_request(ChatRequest, body)
            prompt = await asyncio.to_thread(model.encode_chat, chat)
            await self._complete(chat, [prompt], send)
        elif path == _COMPLETIONS_PATH and not model.is_embedding_model:
            completion = parse_request(CompletionRequest, body)
            prompts = await asyncio.to_thread(model.encode, completion.prompt)
            await self._complete(completion, prompts, send)
        else:
            raise _wrong_route_error(self._name, path, is_embedding_model=model.is_embedding_model)

    async def _embed(self, request: EmbeddingRequest, send: asgi.Send) -> None:
        inputs = await asyncio.to_thread(self._model.encode, request.input)
        self._model.check_length(prompt_tokens=max(map(len, inputs)), new_tokens=0)
        data = []
        for index, tokens in enumerate(inputs):
            vector = await self._threads.run(partial(self._model.embed, tokens))
            current_request().advance()
            packed = base64.b64encode(vector.numpy().tobytes()).decode()
            embedding = packed if request.encoding_format == "base64" else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        token_count = sum(map(len, inputs))
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        response = {"object": "list", "model": self._name, "data": data, "usage": usage}
        await asgi.send_json(send, response)

    async def _complete(
        self, request: GenerationRequest, prompts: list[list[int]], send: asgi.Send
    ) -> None:
        """Answer a chat or completion request, as a stream or in one response."""
        longest_prompt = max(map(len, prompts))
        self._model.check_length(prompt_tokens=longest_prompt, new_tokens=request.max_tokens or 1)
        if request.logit_bias:
            self._model.check_tokens(list(request.logit_bias))
        response = ResponseBuilder(
            self._name,
            is_chat=isinstance(request, ChatRequest),
            prompt_tokens=sum(map(len, prompts)),
        )
        async with aclosing(self._generate_text(request, prompts, response)) as deltas:
            if not request.stream:
                body = response.full_body([delta async for delta in deltas])
                return await asgi.send_json(send, body)
            await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM)])
            try:
                async for delta in deltas:
                    await asgi.send_chunk(send, asgi.event(response.chunk(delta)))
            except FmaError as error:
                return await asgi.end_stream_with_error(send, error)
        if request.stream_options.include_usage:
            await asgi.send_chunk(send, asgi.event(response.usage_chunk()))
        return await asgi.send_chunk(send, b"data: [DONE]\n\n", last=True)

    async def _generate_text(
        self, request: GenerationRequest, prompts: list[list[int]], response: ResponseBuilder
    ) -> AsyncGenerator[ChoiceDelta]:
        """Yield the text of `n` choices for each prompt, one choice after another.

        This also counts the generated tokens in `response`.
        """
        stop_strings = [request.stop] if isinstance(request.stop, str) else request.stop
        prompt_of_each_choice = (prompt for prompt in prompts for _ in range(request.n))
        for choice, prompt in enumerate(prompt_of_each_choice):
            detokenizer = Detokenizer(self._model.decode, prompt, stop_strings)
            finish_reason = "length"
            async with aclosing(self._generate_tokens(prompt, request, choice)) as tokens:
                async for token in tokens:
                    response.completion_tokens += 1
                    is_last = self._ends_generation(token, request)
                    text = "" if is_last else detokenizer.add(token)
                    if text:
                        yield ChoiceDelta(choice=choice, text=text)
                    if is_last or detokenizer.stopped:
                        finish_reason = "stop"
                        break
            yield ChoiceDelta(choice=choice, text=detokenizer.flush(), finish_reason=finish_reason)

    async def _generate_tokens(
        self, prompt: list[int], request: GenerationRequest, choice: int
    ) -> AsyncGenerator[int]:
        """Yield one choice's tokens as a thread generates them. Closing this stops the thread."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[int | None] = asyncio.Queue()  # None marks the end.
        closed = threading.Event()
        progress = current_request()

        def deliver(token: int) -> None:
            progress.advance()
            queue.put_nowait(token)

        def on_token(token: int) -> bool:
            loop.call_soon_threadsafe(deliver, token)
            return not (self._ends_generation(token, request) or closed.is_set())

        generation = self._model.prepare_generation(prompt, request, choice)
        generating = asyncio.create_task(self._threads.run(partial(generation.run, on_token)))
        generating.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (token := await queue.get()) is not None:
                yield token
            await generating  # This raises the thread's error, if there was one.
        finally:
            closed.set()
            generating.cancel()

    def _ends_generation(self, token: int, request: GenerationRequest) -> bool:
        return token in self._model.eos_tokens and not request.ignore_eos


def _wrong_route_error(model: str, path: str, *, is_embedding_model: bool) -> FmaError:
    """Return the error for a route that the model cannot serve, with the routes that it can."""
    served = _EMBEDDINGS_PATH if is_embedding_model else f"{_CHAT_PATH} and {_COMPLETIONS_PATH}"
    if path == _EMBEDDINGS_PATH:
        problem = "is a text generation model and cannot create embeddings"
    elif path in (_CHAT_PATH, _COMPLETIONS_PATH):
        problem = "is an embedding model and cannot generate text"
    else:
        problem = f"runs on the torch engine, which does not support {path}"
    return FmaError("invalid_request", f"Model '{model}' {problem}. It serves {served}.")
