"""The torch engine's model: its network, its tokenizer, its limits, and the calls that run it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.torch.flags import parse_args
from fma_ray.engines.torch.generation import Generation
from fma_ray.engines.torch.lora import LoadedAdapter
from fma_ray.engines.torch.network import Network
from fma_ray.engines.torch.openai_requests import (
    ChatRequest,
    GenerationRequest,
    Prompts,
    list_prompts,
)
from fma_ray.engines.torch.pooling import find_pooling
from fma_ray.errors import FmaError

# Tokenizing takes a hundred times a text's size in memory. So a text with more than this many
# characters for each token of the context is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32
_DEFAULT_CONTEXT_LENGTH = 2048  # For a model whose config gives none.


class LoadedModel:
    """A `transformers` model that is loaded on its device. Its methods block.

    It calls `before_layer` as it computes, which may raise an error to interrupt the computation.
    """

    def __init__(self, spec: EngineSpec, before_layer: Callable[[], None]) -> None:
        args = parse_args(spec.args)
        options = {"trust_remote_code": args.trust_remote_code}
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(spec.model, **options)
        # A swap changes these two and the weights. All else is the same throughout a group.
        self.name = spec.names[0]
        self.names = spec.names
        self._pooling = find_pooling(Path(spec.model), config)
        self.is_embedding_model = self._pooling is not None
        auto_class = (
            transformers.AutoModel if self.is_embedding_model else transformers.AutoModelForCausalLM
        )
        self.network = Network(spec, auto_class, before_layer)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(spec.model, **options)
        text_config = config.get_text_config()
        self._vocabulary_size: int = text_config.vocab_size
        self._context_length = self._choose_context_length(text_config, args.max_model_len)
        self.eos_tokens = self._find_eos_tokens()

    def encode(self, prompts: Prompts) -> list[list[int]]:
        """Return the tokens of each prompt. Prompts that are tokens already are only checked."""
        encoded = []
        for prompt in list_prompts(prompts):
            tokens = self._tokenize(prompt) if isinstance(prompt, str) else prompt
            self.check_tokens(tokens)
            encoded.append(tokens)
        return encoded

    def encode_chat(self, chat: ChatRequest) -> list[int]:
        """Apply the model's chat template to the messages, and return the tokens."""
        # The status page looks for the words "chat template" in these errors.
        if not self._tokenizer.chat_template:
            message = f"Model '{self.name}' has no chat template. Use /v1/completions."
            raise FmaError("invalid_request", message)
        try:
            text = self._tokenizer.apply_chat_template(
                [message.for_template() for message in chat.messages],
                add_generation_prompt=True,
                tokenize=False,
                **chat.chat_template_kwargs,
            )
        except TemplateError as error:
            message = f"The chat template of model '{self.name}' refused the messages: {error}"
            raise FmaError("invalid_request", message) from error
        tokens = self._tokenize(text, add_special_tokens=False)
        self.check_tokens(tokens)
        return tokens

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def check_tokens(self, tokens: list[int]) -> None:
        """Raise FmaError unless there is at least one token, and all are in the vocabulary.

        On a GPU, an index out of range would break the CUDA context for every later request.
        """
        if not tokens or not all(0 <= token < self._vocabulary_size for token in tokens):
            message = (
                f"Model '{self.name}' takes tokens from 0 to {self._vocabulary_size - 1}, "
                "but the request has a token outside that range, or an input with no tokens."
            )
            raise FmaError("invalid_request", message)

    def check_length(self, *, prompt_tokens: int, new_tokens: int) -> None:
        """Raise FmaError if a prompt and the tokens to generate do not fit in the context."""
        if prompt_tokens + new_tokens <= self._context_length:
            return
        if new_tokens:
            raise self._too_long_error(
                f"the prompt has {prompt_tokens} and the request asks for {new_tokens} more. "
                "Shorten the prompt, or lower max_tokens"
            )
        raise self._too_long_error(f"the input has {prompt_tokens}. Shorten the input")

    def prepare_generation(
        self, prompt: list[int], request: GenerationRequest, choice: int
    ) -> Generation:
        """Return one choice's generation. Without `max_tokens`, it may fill the whole context."""
        max_tokens = request.max_tokens or self._context_length - len(prompt)
        defaults = self.network.module.generation_config
        return Generation(defaults, prompt, request, choice=choice, max_tokens=max_tokens)

    def generate(
        self, generation: Generation, adapter: LoadedAdapter | None, on_token: Callable[[int], bool]
    ) -> None:
        """Run `generation`, or go on with it, as `Generation.run` describes."""
        with self._module_for(adapter) as module:
            generation.run(module, on_token)

    def embed(self, tokens: list[int], adapter: LoadedAdapter | None) -> torch.Tensor:
        """Return the embedding of `tokens`, normalised to length 1 as OpenAI's are."""
        assert self._pooling is not None
        with self._module_for(adapter) as module, torch.inference_mode():
            output = module(input_ids=torch.tensor([tokens], device=module.device))
            pooled = self._pooling(output.last_hidden_state[0].float())
            return torch.nn.functional.normalize(pooled, dim=0).cpu()

    @contextmanager
    def _module_for(self, adapter: LoadedAdapter | None) -> Iterator[Any]:
        if adapter is None:
            yield self.network.module
        else:
            with adapter.on_device():
                yield adapter.module

    def _choose_context_length(self, text_config: Any, max_model_len: int | None) -> int:
        """Return `max_model_len` if the model allows it, or by default the model's own limit."""
        limit = getattr(text_config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH
        if self.is_embedding_model:
            # Models like RoBERTa reserve some positions. Their tokenizer knows how many are left.
            limit = min(limit, self._tokenizer.model_max_length)
        if max_model_len is not None and not 1 <= max_model_len <= limit:
            message = f"This model allows a --max-model-len from 1 to {limit}. Correct its args."
            raise FmaError("engine_start_failed", message)
        return max_model_len or limit

    def _find_eos_tokens(self) -> set[int | None]:
        """Return the tokens that end a sequence, by the tokenizer or by the generation config."""
        tokens = {self._tokenizer.eos_token_id}
        if not self.is_embedding_model:
            configured = self.network.module.generation_config.eos_token_id
            tokens.update(configured if isinstance(configured, list) else [configured])
        return tokens

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self._context_length:
            raise self._too_long_error("the request's text is far longer. Shorten it")
        tokens: list[int] = self._tokenizer.encode(text, **options)
        return tokens

    def _too_long_error(self, problem: str) -> FmaError:
        limit = f"Model '{self.name}' has a context of {self._context_length} tokens"
        return FmaError("context_length_exceeded", f"{limit}, but {problem}.")
