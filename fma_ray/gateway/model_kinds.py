"""Which kinds of model serve each inference route, and the error for a model of another kind.

The table follows vLLM, which has the most routes. An engine that lacks one of its kind's routes
refuses the request itself. A model whose kind is in doubt has none, and is refused on no route.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import SCALE_OUT_PATHS
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.realtime import REALTIME_PATH
from fma_ray.protocol.routing import ModelTraits
from fma_ray.units import format_names

_MAX_SUGGESTED = 3


@dataclass(frozen=True)
class _Task:
    """What a route asks of a model."""

    verb: str  # It completes the sentence "This model cannot ...".
    kinds: tuple[ModelKind, ...]  # An error suggests models of the first of these.


_GENERATE = _Task("generate text", (ModelKind.GENERATE,))
_EMBED = _Task("make embeddings", (ModelKind.EMBED,))
# An embedding model scores a pair of texts by the cosine of their vectors.
_RERANK = _Task("rerank", (ModelKind.RERANK, ModelKind.EMBED))
_SCORE = _Task("score pairs of texts", _RERANK.kinds)
# A reranker is a classifier with one label.
_CLASSIFY = _Task("classify", (ModelKind.CLASSIFY, ModelKind.RERANK))
_POOL = _Task("pool", (ModelKind.EMBED, ModelKind.RERANK, ModelKind.CLASSIFY))
_TRANSCRIBE = _Task("transcribe audio", (ModelKind.TRANSCRIBE,))
_DECIDE = _Task("answer structured questions", (ModelKind.GENERATE, ModelKind.CLASSIFY))
_TOKENIZE = _Task("tokenize", tuple(ModelKind))

_TASKS = {
    "/v1/chat/completions": _GENERATE,
    "/v1/chat/completions/batch": _GENERATE,
    "/v1/completions": _GENERATE,
    "/v1/responses": _GENERATE,
    "/v1/messages": _GENERATE,
    "/v1/messages/count_tokens": _GENERATE,
    "/cohere/v2/chat": _GENERATE,
    "/generative_scoring": _GENERATE,
    **dict.fromkeys(SCALE_OUT_PATHS, _GENERATE),
    "/v1/systemone": _DECIDE,
    "/v1/embeddings": _EMBED,
    "/v2/embed": _EMBED,
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/rerank": _RERANK,
    "/v1/score": _SCORE,
    "/score": _SCORE,
    "/classify": _CLASSIFY,
    "/pooling": _POOL,
    "/v1/audio/transcriptions": _TRANSCRIBE,
    "/v1/audio/translations": _TRANSCRIBE,
    REALTIME_PATH: _TRANSCRIBE,
    "/tokenize": _TOKENIZE,
    "/detokenize": _TOKENIZE,
}

# For each kind: what a message calls such a model, and its main routes.
_DESCRIPTIONS = {
    ModelKind.GENERATE: ("a chat model", "/v1/chat/completions and /v1/completions"),
    ModelKind.EMBED: ("an embedding model", "/v1/embeddings"),
    ModelKind.RERANK: ("a reranker", "/v1/rerank and /v1/score"),
    ModelKind.CLASSIFY: ("a classifier", "/classify"),
    ModelKind.TRANSCRIBE: ("a speech-to-text model", "/v1/audio/transcriptions"),
}


def serving(path: str) -> tuple[ModelKind, ...]:
    """Return the kinds of model that serve one of the inference paths."""
    return _TASKS[path].kinds


def refusal(name: str, kind: ModelKind, path: str, models: Mapping[str, ModelTraits]) -> FmaError:
    """Return the error for a request to `path` for `name`, whose kind does not serve that path.

    The error suggests those of `models` that are meant for the path.
    """
    task = _TASKS[path]
    noun, routes = _DESCRIPTIONS[kind]
    message = f"Model {name!r} is {noun} and cannot {task.verb}. It serves {routes}."
    if suited := [repr(model) for model, traits in models.items() if traits.kind is task.kinds[0]]:
        one_of = "one of " if len(suited) > 1 else ""
        message += f" For {path}, use {one_of}{format_names(suited, _MAX_SUGGESTED)}."
    return FmaError("invalid_request", message)
