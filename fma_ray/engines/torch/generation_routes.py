"""The torch engine's answers to chat and completion requests."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from fma_ray import asgi
from fma_ray.engines.gate import current_request
from fma_ray.engines.torch.batcher import Submission
from fma_ray.engines.torch.detokenizer import Detokenizer
from fma_ray.engines.torch.exchange import Exchange, Route
from fma_ray.engines.torch.generation import Choice, Token
from fma_ray.engines.torch.loaded_model import LoadedModel
from fma_ray.engines.torch.openai_requests import ChatRequest, CompletionRequest, GenerationRequest
from fma_ray.engines.torch.openai_responses import ChoiceDelta, ResponseBuilder, TokenLogprob
from fma_ray.engines.torch.sampling import Sampler
from fma_ray.engines.torch.tokenization import Tokenizer
from fma_ray.errors import FmaError


async def _chat(exchange: Exchange) -> None:
    request = exchange.parse(ChatRequest)
    prompt = await asyncio.to_thread(exchange.model.tokenizer.encode_chat, request)
    await _respond(exchange, request, [prompt])


async def _complete(exchange: Exchange) -> None:
    request = exchange.parse(CompletionRequest)
    prompts = await asyncio.to_thread(exchange.model.tokenizer.encode, request.prompt)
    await _respond(exchange, request, prompts)


ROUTES: dict[str, Route] = {"/v1/chat/completions": _chat, "/v1/completions": _complete}


async def _respond(
    exchange: Exchange, request: GenerationRequest, prompts: list[list[int]]
) -> None:
    """Generate `n` choices for each prompt, and send them as a stream or in one response."""
    model, send = exchange.model, exchange.send
    longest_prompt = max(map(len, prompts))
    model.tokenizer.check_length(prompt_tokens=longest_prompt, new_tokens=request.max_tokens or 1)
    if request.logit_bias:
        model.tokenizer.check_tokens(list(request.logit_bias))
    prompt_tokens = sum(map(len, prompts))
    current_request().usage.add(prompt_tokens=prompt_tokens)
    response = ResponseBuilder(
        exchange.name, is_chat=isinstance(request, ChatRequest), prompt_tokens=prompt_tokens
    )
    with model.batcher.submit(_choices(exchange, request, prompts)) as submission:
        queued = await submission.queued_header()
        async with aclosing(_deltas(model, submission, request, prompts, response)) as deltas:
            if not request.stream:
                body = response.full_body([delta async for delta in deltas])
                return await asgi.send_json(send, body, headers=[queued])
            await asgi.send_head(send, 200, [(b"content-type", asgi.EVENT_STREAM), queued])
            try:
                async for delta in deltas:
                    await asgi.send_chunk(send, asgi.event(response.chunk(delta)))
            except FmaError as error:
                return await asgi.end_stream_with_error(send, error)
    if request.stream_options.include_usage:
        await asgi.send_chunk(send, asgi.event(response.usage_chunk()))
    return await asgi.send_chunk(send, b"data: [DONE]\n\n", last=True)


def _choices(
    exchange: Exchange, request: GenerationRequest, prompts: list[list[int]]
) -> Iterator[Choice]:
    """Yield the request's jobs. Without `max_tokens`, each may fill the whole context."""
    model = exchange.model
    for index in range(len(prompts) * request.n):
        prompt = prompts[index // request.n]
        max_tokens = request.max_tokens or model.tokenizer.context_length - len(prompt)
        yield Choice(
            index=index,
            tokens=list(prompt),
            adapter=exchange.adapter,
            sampler=Sampler(request, model.network.module.generation_config, len(prompt), index),
            max_length=len(prompt) + max_tokens,
            eos_tokens=() if request.ignore_eos else model.eos_tokens,
            top_logprobs=request.logprob_count,
        )


async def _deltas(
    model: LoadedModel,
    submission: Submission[Choice],
    request: GenerationRequest,
    prompts: list[list[int]],
    response: ResponseBuilder,
) -> AsyncGenerator[ChoiceDelta]:
    """Yield the choices' text as it comes, and count their tokens in `response` and the gate."""
    stop_strings = [request.stop] if isinstance(request.stop, str) else request.stop
    detokenizers: dict[int, Detokenizer] = {}
    meter = current_request().usage
    async for choice, token in model.batcher.results(submission):
        index = choice.index
        if index not in detokenizers:
            prompt = prompts[index // request.n]
            detokenizers[index] = Detokenizer(model.tokenizer.decode, prompt, stop_strings)
        detokenizer = detokenizers[index]
        response.completion_tokens += 1
        meter.add(completion_tokens=1)
        text = "" if token.finish_reason == "stop" else detokenizer.add(token.id)
        logprobs = _logprobs(model.tokenizer, token)
        finish_reason = "stop" if detokenizer.stopped else token.finish_reason
        if finish_reason:
            submission.finish(choice)
        if text or logprobs:
            yield ChoiceDelta(choice=index, text=text, logprobs=logprobs)
        if finish_reason:
            rest = detokenizers.pop(index).flush()
            yield ChoiceDelta(choice=index, text=rest, finish_reason=finish_reason)


def _logprobs(tokenizer: Tokenizer, token: Token) -> list[TokenLogprob]:
    if token.logprob is None:
        return []
    top = [
        TokenLogprob(text=tokenizer.token_text(other), logprob=logprob)
        for other, logprob in token.top_logprobs
    ]
    return [TokenLogprob(text=tokenizer.token_text(token.id), logprob=token.logprob, top=top)]
