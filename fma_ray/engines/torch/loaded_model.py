"""The torch engine's model: its network, its tokenizer, its limits, and the calls that run it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError

from fma_ray.engines import cpu_linear
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.torch.flags import parse_args
from fma_ray.engines.torch.generation import Generation
from fma_ray.engines.torch.openai_requests import (
    ChatRequest,
    GenerationRequest,
    Prompts,
    list_prompts,
)
from fma_ray.engines.torch.pooling import find_pooling
from fma_ray.engines.weights.cpu import CpuWeights
from fma_ray.engines.weights.gpu import ContiguousGpuWeights
from fma_ray.engines.weights.image_backed import ImageBackedWeights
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
        self._name = spec.names[0]
        self._pooling = find_pooling(Path(spec.model), config)
        self.is_embedding_model = self._pooling is not None
        loader = (
            transformers.AutoModel if self.is_embedding_model else transformers.AutoModelForCausalLM
        )
        self._network: Any = loader.from_pretrained(spec.model, dtype=args.dtype, **options)
        if spec.device == "cpu":
            self.weights = _prepare_for_cpu(self._network)
        else:
            self.weights = _move_to_gpu(self._network, spec)
        self._network.forward = _in_one_thread(self._network.forward)
        for module in (self._network, *_layers(self._network)):
            module.register_forward_pre_hook(lambda *_: before_layer())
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
            message = f"Model '{self._name}' has no chat template. Use /v1/completions."
            raise FmaError("invalid_request", message)
        try:
            text = self._tokenizer.apply_chat_template(
                [message.for_template() for message in chat.messages],
                add_generation_prompt=True,
                tokenize=False,
                **chat.chat_template_kwargs,
            )
        except TemplateError as error:
            message = f"The chat template of model '{self._name}' refused the messages: {error}"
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
                f"Model '{self._name}' takes tokens from 0 to {self._vocabulary_size - 1}, "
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
        return Generation(self._network, prompt, request, choice=choice, max_tokens=max_tokens)

    @torch.inference_mode()
    def embed(self, tokens: list[int]) -> torch.Tensor:
        """Return the embedding of `tokens`, normalised to length 1 as OpenAI's are."""
        assert self._pooling is not None
        output = self._network(input_ids=torch.tensor([tokens], device=self._network.device))
        pooled = self._pooling(output.last_hidden_state[0].float())
        return torch.nn.functional.normalize(pooled, dim=0).cpu()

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
            configured = self._network.generation_config.eos_token_id
            tokens.update(configured if isinstance(configured, list) else [configured])
        return tokens

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self._context_length:
            raise self._too_long_error("the request's text is far longer. Shorten it")
        tokens: list[int] = self._tokenizer.encode(text, **options)
        return tokens

    def _too_long_error(self, problem: str) -> FmaError:
        limit = f"Model '{self._name}' has a context of {self._context_length} tokens"
        return FmaError("context_length_exceeded", f"{limit}, but {problem}.")


def _prepare_for_cpu(network: torch.nn.Module) -> ImageBackedWeights:
    """Make `network` run fast on a CPU, and return its weights."""
    for layer in network.modules():
        if type(layer) is torch.nn.Linear:
            forward = partial(cpu_linear.linear, weight=layer.weight, bias=layer.bias)
            layer.forward = forward  # type: ignore[method-assign]
    # transformers leaves the tensors mapped from their files, so overwriting a file would change
    # them. The copies are safe from that.
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.clone()
    return CpuWeights(network.parameters())


def _move_to_gpu(network: torch.nn.Module, spec: EngineSpec) -> ImageBackedWeights:
    """Move `network` to the GPU, within the engine's share of it, and return its weights."""
    if spec.memory_fraction is not None:
        torch.cuda.set_per_process_memory_fraction(spec.memory_fraction)
    weights = ContiguousGpuWeights([*network.parameters(), *network.buffers()], spec.device)
    network.to(spec.device)  # Only empty tensors are left for this call to move.
    return weights


def _layers(network: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the repeated blocks of `network`, which `transformers` keeps in module lists."""
    stacks = (module for module in network.modules() if isinstance(module, torch.nn.ModuleList))
    return [layer for stack in stacks for layer in stack.children()]


def _in_one_thread(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `forward` so that the steps of all requests run one after another, in a single thread.

    Steps that overlapped would compete for the cores or the GPU. After a resume, the prefills of
    all the requests would also need their memory at once.
    """
    thread = ThreadPoolExecutor(1)
    step = torch.inference_mode()(forward)

    @wraps(forward)
    def queued_forward(*args: Any, **kwargs: Any) -> Any:
        return thread.submit(step, *args, **kwargs).result()

    return queued_forward
