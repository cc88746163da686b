"""The torch engine's answers to requests to embed, rerank, score and classify, in vLLM's shapes."""

import asyncio
import base64
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fma_ray import asgi
from fma_ray.engines.gate import current_request
from fma_ray.engines.torch.exchange import Exchange, Route
from fma_ray.engines.torch.loaded_model import LoadedModel
from fma_ray.engines.torch.openai_requests import (
    ClassifyRequest,
    EmbeddingRequest,
    PairsRequest,
    RerankRequest,
    ScoreRequest,
)
from fma_ray.engines.torch.pooling import Input
from fma_ray.engines.torch.support import USE_VLLM
from fma_ray.errors import FmaError
from fma_ray.protocol.profile import ModelKind

_Encoded = tuple[list[int], list[int] | None]  # An input's tokens, and their types.


@dataclass(frozen=True, kw_only=True)
class _Pooled:
    """The results for a request's inputs."""

    vectors: torch.Tensor  # A row for each input, in the request's order.
    token_count: int
    queued_header: tuple[bytes, bytes]


async def _embed(exchange: Exchange) -> None:
    request = exchange.parse(EmbeddingRequest)
    pooled = await _pool_texts(exchange, request.input, request.truncate_prompt_tokens)
    size = pooled.vectors.shape[1]
    if request.dimensions not in (None, size):
        message = (
            f"Model '{exchange.name}' gives {size} dimensions, and the torch engine cannot reduce "
            f"them. Remove 'dimensions' from the request, or {USE_VLLM}."
        )
        raise FmaError("invalid_request", message)
    embeddings = [
        vector.tolist()
        if request.encoding_format == "float"
        else base64.b64encode(vector.numpy().tobytes()).decode()
        for vector in pooled.vectors
    ]
    items = [{"object": "embedding", "embedding": embedding} for embedding in embeddings]
    await _send_list(exchange, pooled, "embd", items)


async def _classify(exchange: Exchange) -> None:
    request = exchange.parse(ClassifyRequest)
    model = exchange.model
    pooled = await _pool_texts(exchange, request.input, request.truncate_prompt_tokens)
    scores = model.activation(pooled.vectors) if request.use_activation else pooled.vectors
    labels = model.config.id2label
    items = [
        {"label": labels.get(int(row.argmax())), "probs": row.tolist(), "num_classes": len(row)}
        for row in scores
    ]
    await _send_list(exchange, pooled, "classify", items)


async def _score(exchange: Exchange) -> None:
    request = exchange.parse(ScoreRequest)
    if len(request.queries) not in (1, len(request.documents)):
        message = (
            f"The request has {len(request.queries)} queries and {len(request.documents)} "
            "documents. Give one query, or one for each document."
        )
        raise FmaError("invalid_request", message)
    scores, pooled = await _score_pairs(exchange, request, request.queries, request.documents)
    items = [{"object": "score", "score": score} for score in scores]
    await _send_list(exchange, pooled, "score", items)


async def _rerank(exchange: Exchange) -> None:
    request = exchange.parse(RerankRequest)
    scores, pooled = await _score_pairs(exchange, request, [request.query], request.documents)
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
    results = [
        {
            "index": index,
            "document": {"text": request.documents[index], "multi_modal": None},
            "relevance_score": scores[index],
        }
        for index in best_first[: request.top_n or None]
    ]
    await _send(exchange, pooled, "score", {"results": results})


EMBED_ROUTES: dict[str, Route] = {"/v1/embeddings": _embed}
CLASSIFY_ROUTES: dict[str, Route] = {"/classify": _classify}
SCORE_ROUTES: dict[str, Route] = {
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _rerank),
    **dict.fromkeys(("/v1/score", "/score"), _score),
}


async def _score_pairs(
    exchange: Exchange, request: PairsRequest, queries: list[str], documents: list[str]
) -> tuple[list[float], _Pooled]:
    """Score each document against its query. An embedding model gives the cosine of the two."""
    model = exchange.model
    inputs = await asyncio.to_thread(_encode_pairs, model, request, queries, documents)
    pooled = await _pool(exchange, inputs)
    vectors = pooled.vectors
    if model.kind is ModelKind.EMBED:
        scores = (vectors[: len(queries)] * vectors[len(queries) :]).sum(1)
    else:
        scores = (model.activation(vectors) if request.use_activation else vectors)[:, 0]
    return scores.tolist(), pooled


def _encode_pairs(
    model: LoadedModel, request: PairsRequest, queries: list[str], documents: list[str]
) -> list[_Encoded]:
    """Return an input for each pair, or for an embedding model one for each of the texts."""
    tokenizer, truncate = model.tokenizer, request.truncate_prompt_tokens
    if request.max_tokens_per_doc:
        documents = [tokenizer.shorten(text, request.max_tokens_per_doc) for text in documents]
    if model.kind is ModelKind.EMBED:
        return [(tokens, None) for tokens in tokenizer.encode([*queries, *documents], truncate)]
    pairs = zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True)
    return [tokenizer.encode_pair(query, document, truncate) for query, document in pairs]


async def _pool_texts(exchange: Exchange, texts: Any, truncate: int | None) -> _Pooled:
    encoded = await asyncio.to_thread(exchange.model.tokenizer.encode, texts, truncate)
    return await _pool(exchange, [(tokens, None) for tokens in encoded])


async def _pool(exchange: Exchange, inputs: Sequence[_Encoded]) -> _Pooled:
    model = exchange.model
    jobs = [
        Input(index=index, tokens=tokens, token_types=types, adapter=exchange.adapter)
        for index, (tokens, types) in enumerate(inputs)
    ]
    jobs.sort(key=lambda job: len(job.tokens))  # Neighbours share a step, with little padding.
    model.tokenizer.check_length(prompt_tokens=len(jobs[-1].tokens), new_tokens=0)
    token_count = sum(len(job.tokens) for job in jobs)
    current_request().usage.add(prompt_tokens=token_count)
    with model.batcher.submit(jobs) as submission:
        vectors = {job.index: vector async for job, vector in model.batcher.results(submission)}
    return _Pooled(
        vectors=torch.stack([vectors[index] for index in range(len(jobs))]),
        token_count=token_count,
        queued_header=await submission.queued_header(),
    )


async def _send_list(
    exchange: Exchange, pooled: _Pooled, id_prefix: str, items: Sequence[dict[str, Any]]
) -> None:
    data = [{"index": index, **item} for index, item in enumerate(items)]
    fields = {"object": "list", "created": int(time.time()), "data": data}
    await _send(exchange, pooled, id_prefix, fields)


async def _send(
    exchange: Exchange, pooled: _Pooled, id_prefix: str, fields: dict[str, Any]
) -> None:
    usage = {"prompt_tokens": pooled.token_count, "total_tokens": pooled.token_count}
    body = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "model": exchange.name, "usage": usage}
    await asgi.send_json(exchange.send, body | fields, headers=[pooled.queued_header])
