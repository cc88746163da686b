"""Loads a model as its kind, with its tokenizer, its limits and the batcher that runs it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.torch.batcher import Batcher, Runner
from fma_ray.engines.torch.estimate import cache_shape
from fma_ray.engines.torch.flags import parse_args
from fma_ray.engines.torch.generation import GenerationRunner
from fma_ray.engines.torch.network import Network
from fma_ray.engines.torch.pooling import PoolingRunner, find_activation, find_pooling
from fma_ray.engines.torch.steps import DEFAULT_MAX_SEQUENCES, STEP_TOKENS, Limits, fit_limits
from fma_ray.engines.torch.support import USE_VLLM, served_kind
from fma_ray.engines.torch.tokenization import Tokenizer
from fma_ray.errors import FmaError
from fma_ray.model_files import summary
from fma_ray.model_files.network_shape import shape_of
from fma_ray.protocol.profile import CacheShape, ModelKind

_AUTO_CLASSES = {
    ModelKind.GENERATE: transformers.AutoModelForCausalLM,
    ModelKind.EMBED: transformers.AutoModel,
    ModelKind.RERANK: transformers.AutoModelForSequenceClassification,
    ModelKind.CLASSIFY: transformers.AutoModelForSequenceClassification,
}
_DEFAULT_CONTEXT_LENGTH = 2048  # For a model whose config gives none.
# The launcher puts the model's name before a note, and a full stop after it.
_NOT_BATCHED = (
    "has an architecture that the torch engine cannot batch, so its requests take turns. "
    f"For more throughput, {USE_VLLM}"
)


class LoadedModel:
    """A `transformers` model on its device. A swap changes only its names and its weights."""

    def __init__(self, spec: EngineSpec) -> None:
        args = parse_args(spec.args)
        options = {"trust_remote_code": args.trust_remote_code}
        transformers.logging.disable_progress_bar()
        self.config: Any = transformers.AutoConfig.from_pretrained(spec.model, **options)
        files = summary.read(Path(spec.model))
        self.kind = served_kind(files)
        self.names = spec.names
        self.notes: list[str] = []  # For the status.
        self.network = Network(spec, _AUTO_CLASSES[self.kind])
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(spec.model, **options)
        limits = fit_limits(
            self._cache_shape(files),
            args.kv_cache_memory_bytes,
            context=self._choose_context_length(tokenizer, args.max_model_len),
            is_length_fixed=args.max_model_len is not None,
            sequences=args.max_num_seqs or DEFAULT_MAX_SEQUENCES,
            step_tokens=STEP_TOKENS[spec.device],
        )
        self.tokenizer = Tokenizer(
            tokenizer,
            name=spec.names[0],
            vocabulary_size=self.config.get_text_config().vocab_size,
            context_length=limits.context_length,
        )
        self.eos_tokens: set[int | None] = {tokenizer.eos_token_id}
        if self.kind is ModelKind.GENERATE:
            runner = self._prepare_to_generate(limits)
        else:
            runner = self._prepare_to_pool(Path(spec.model), limits)
        self.batcher: Batcher[Any] = Batcher(self.network, runner)

    @property
    def name(self) -> str:
        return self.tokenizer.name

    def rename(self, names: Sequence[str]) -> None:
        self.names, self.tokenizer.name = names, names[0]

    def _prepare_to_generate(self, limits: Limits) -> Runner[Any]:
        configured = self.network.module.generation_config.eos_token_id
        self.eos_tokens.update(configured if isinstance(configured, list) else [configured])
        runner = GenerationRunner(self.network.module, limits)
        if not runner.is_batched:
            self.notes.append(_NOT_BATCHED)
        return runner

    def _prepare_to_pool(self, directory: Path, limits: Limits) -> Runner[Any]:
        # A decoder would keep every layer's keys and values, for which its share has no room.
        self.network.module.config.get_text_config().use_cache = False
        if self.kind is ModelKind.EMBED:
            return PoolingRunner(self.config, find_pooling(directory), limits.step_tokens)
        if missing := self.network.missing_tensors:
            message = (
                f"This classifier's checkpoint lacks {min(missing)}, so its scores would be "
                f"random. If it scores by the logits of tokens, {USE_VLLM}."
            )
            raise FmaError("engine_start_failed", message)
        self.activation = find_activation(self.config)
        return PoolingRunner(self.config, None, limits.step_tokens)

    def _cache_shape(self, files: summary.ModelSummary) -> CacheShape:
        """Return the shape with which the model's share was planned, or that of no cache."""
        if self.kind is ModelKind.GENERATE:
            with suppress(ValueError):  # Its config does not describe its layers in a known way.
                return cache_shape(shape_of(files.settings()), self.network.module.dtype.itemsize)
        return CacheShape()

    def _choose_context_length(self, tokenizer: Any, max_model_len: int | None) -> int:
        """Return `max_model_len` if the model allows it, or by default the model's own limit."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        limit: int = positions or _DEFAULT_CONTEXT_LENGTH
        if self.kind is not ModelKind.GENERATE:
            # Models like RoBERTa reserve some positions. Their tokenizer knows how many are left.
            limit = min(limit, tokenizer.model_max_length)
        if max_model_len is not None and not 1 <= max_model_len <= limit:
            message = f"This model allows a --max-model-len from 1 to {limit}. Correct its args."
            raise FmaError("engine_start_failed", message)
        return max_model_len or limit
