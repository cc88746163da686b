"""The torch engine's ASGI application, which answers the OpenAI routes."""

import asyncio
import base64
import gc
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import torch

from fma_ray import asgi
from fma_ray.engines.adapters import requested_adapter
from fma_ray.engines.base import Engine, EngineSpec
from fma_ray.engines.gate import current_request
from fma_ray.engines.torch.control import CONTROL_PATHS, ControlRoutes
from fma_ray.engines.torch.detokenizer import Detokenizer
from fma_ray.engines.torch.generation import Generation
from fma_ray.engines.torch.loaded_model import LoadedModel
from fma_ray.engines.torch.lora import LoadedAdapter
from fma_ray.engines.torch.model_threads import ModelThreads
from fma_ray.engines.torch.openai_requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    GenerationRequest,
    RequestT,
    parse_request,
)
from fma_ray.engines.torch.openai_responses import ChoiceDelta, ResponseBuilder
from fma_ray.errors import FmaError

_CHAT_PATH = "/v1/chat/completions"
_COMPLETIONS_PATH = "/v1/completions"
_EMBEDDINGS_PATH = "/v1/embeddings"


@dataclass(frozen=True)
class _Answerer:
    """The model or the adapter that answers a request, with the name that its reply carries."""

    name: str
    adapter: LoadedAdapter | None = None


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
        self._threads = self._fma_pauser = ModelThreads()
        self._model = LoadedModel(spec, before_layer=self._threads.interrupt_if_pausing)
        self._control = ControlRoutes(self._model, self._threads)
        gc.freeze()  # Later garbage collections then skip all that has been loaded.

    async def sleep(self) -> None:
        await self._threads.run_when_idle(self._model.network.weights.sleep)

    async def wake(self) -> None:
        await self._threads.run_when_idle(self._model.network.weights.wake)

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
        if not adapter_name:
            return await self._route(scope["path"], body, _Answerer(self._model.name), send)
        async with self._control.adapters.use(adapter_name) as adapter:
            current_request().allow_pause()
            return await self._route(scope["path"], body, _Answerer(adapter_name, adapter), send)

    async def _route(self, path: str, body: bytes, answerer: _Answerer, send: asgi.Send) -> None:
        model = self._model
        if path == _EMBEDDINGS_PATH and model.is_embedding_model:
            await self._embed(self._parse(EmbeddingRequest, body, answerer), answerer, send)
        elif path == _CHAT_PATH and not model.is_embedding_model:
            chat = self._parse(ChatRequest, body, answerer)
            prompt = await asyncio.to_thread(model.encode_chat, chat)
            await self._complete(chat, [prompt], answerer, send)
        elif path == _COMPLETIONS_PATH and not model.is_embedding_model:
            completion = self._parse(CompletionRequest, body, answerer)
            prompts = await asyncio.to_thread(model.encode, completion.prompt)
            await self._complete(completion, prompts, answerer, send)
        else:
            raise _wrong_route_error(
                answerer.name, path, is_embedding_model=model.is_embedding_model
            )

    def _parse(self, request_type: type[RequestT], body: bytes, answerer: _Answerer) -> RequestT:
        """Validate a request. Without an adapter, it has to name the model that the engine has."""
        request = parse_request(request_type, body)
        if not (answerer.adapter or request.model in self._model.names):
            raise FmaError("model_not_found", f"This engine does not serve '{request.model}'.")
        return request

    async def _embed(self, request: EmbeddingRequest, answerer: _Answerer, send: asgi.Send) -> None:
        inputs = await asyncio.to_thread(self._model.encode, request.input)
        self._model.check_length(prompt_tokens=max(map(len, inputs)), new_tokens=0)
        data = []
        for index, tokens in enumerate(inputs):
            vector = await self._threads.run(partial(self._model.embed, tokens, answerer.adapter))
            current_request().advance()
            packed = base64.b64encode(vector.numpy().tobytes()).decode()
            embedding = packed if request.encoding_format == "base64" else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        token_count = sum(map(len, inputs))
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        response = {"object": "list", "model": answerer.name, "data": data, "usage": usage}
        await asgi.send_json(send, response)

    async def _complete(
        self,
        request: GenerationRequest,
        prompts: list[list[int]],
        answerer: _Answerer,
        send: asgi.Send,
    ) -> None:
        """Answer a chat or completion request, as a stream or in one response."""
        longest_prompt = max(map(len, prompts))
        self._model.check_length(prompt_tokens=longest_prompt, new_tokens=request.max_tokens or 1)
        if request.logit_bias:
            self._model.check_tokens(list(request.logit_bias))
        response = ResponseBuilder(
            answerer.name,
            is_chat=isinstance(request, ChatRequest),
            prompt_tokens=sum(map(len, prompts)),
        )
        deltas = self._generate_text(request, prompts, answerer.adapter, response)
        async with aclosing(deltas):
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
        self,
        request: GenerationRequest,
        prompts: list[list[int]],
        adapter: LoadedAdapter | None,
        response: ResponseBuilder,
    ) -> AsyncGenerator[ChoiceDelta]:
        """Yield the text of `n` choices for each prompt, one choice after another.

        This also counts the generated tokens in `response`.
        """
        stop_strings = [request.stop] if isinstance(request.stop, str) else request.stop
        prompt_of_each_choice = (prompt for prompt in prompts for _ in range(request.n))
        for choice, prompt in enumerate(prompt_of_each_choice):
            detokenizer = Detokenizer(self._model.decode, prompt, stop_strings)
            finish_reason = "length"
            generation = self._model.prepare_generation(prompt, request, choice)
            async with aclosing(self._generate_tokens(generation, request, adapter)) as tokens:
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
        self, generation: Generation, request: GenerationRequest, adapter: LoadedAdapter | None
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

        generate = partial(self._model.generate, generation, adapter, on_token)
        generating = asyncio.create_task(self._threads.run(generate))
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
