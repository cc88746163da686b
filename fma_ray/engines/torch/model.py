"""One loaded model: its tokenizer, its limits, and the blocking calls that run it."""

import json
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
from fma_ray.engines.torch.args import parse_args
from fma_ray.engines.torch.requests import Chat, Generation, Inputs, each
from fma_ray.engines.torch.sampling import Sampler
from fma_ray.engines.weights.base import Weights
from fma_ray.engines.weights.cpu import CpuWeights
from fma_ray.engines.weights.gpu import ContiguousGpuWeights
from fma_ray.errors import FmaError

_MAX_CHARACTERS_PER_TOKEN = 32
_POOLINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "pooling_mode_mean_tokens": lambda states: states.mean(0),
    "pooling_mode_cls_token": lambda states: states[0],
    "pooling_mode_lasttoken": lambda states: states[-1],
    "pooling_mode_max_tokens": lambda states: states.amax(0),
}


class Model:
    def __init__(self, spec: EngineSpec) -> None:
        args = parse_args(spec.args)
        trust = {"trust_remote_code": args.trust_remote_code}
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(spec.model, **trust)
        self._pool = _pooling(Path(spec.model), config)
        self.embeds = self._pool is not None
        loader = transformers.AutoModel if self.embeds else transformers.AutoModelForCausalLM
        self.network: Any = loader.from_pretrained(spec.model, dtype=args.dtype, **trust)
        self.weights = _place(self.network, spec)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(spec.model, **trust)
        self._vocabulary: int = config.get_text_config().vocab_size
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2048
        if self.embeds:  # RoBERTa's kind reserves positions; its tokenizer knows how many are left.
            positions = min(positions, self._tokenizer.model_max_length)
        if args.max_model_len is not None and not 1 <= args.max_model_len <= positions:
            raise FmaError("engine_start_failed", f"--max-model-len must be 1 to {positions}.")
        self.context_length: int = args.max_model_len or positions
        ends = None if self.embeds else self.network.generation_config.eos_token_id
        self.end_tokens = {*(ends if isinstance(ends, list) else [ends])}
        self.end_tokens.add(self._tokenizer.eos_token_id)

    def encode(self, inputs: Inputs) -> list[list[int]]:
        sources = each(inputs)
        return [self._tokenize(s) if isinstance(s, str) else self.checked(s) for s in sources]

    def encode_chat(self, chat: Chat) -> list[int]:
        if not self._tokenizer.chat_template:
            message = "This model has no chat template. Use /v1/completions."
            raise FmaError("invalid_request", message)
        try:
            text = self._tokenizer.apply_chat_template(
                [message.for_template() for message in chat.messages],
                add_generation_prompt=True,
                tokenize=False,
                **chat.chat_template_kwargs,
            )
        except TemplateError as error:
            raise FmaError("invalid_request", f"The chat template refused: {error}") from error
        return self._tokenize(text, add_special_tokens=False)

    def _tokenize(self, text: str, **options: bool) -> list[int]:
        # Tokenizing takes a hundred times the text's size in memory.
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self.context_length:
            message = f"This model holds {self.context_length} tokens, but the text is far longer."
            raise FmaError("context_length_exceeded", message)
        return self.checked(self._tokenizer.encode(text, **options))

    def checked(self, tokens: list[int]) -> list[int]:
        # On a GPU, an index out of range would poison the CUDA context for every request.
        if not tokens or not all(0 <= token < self._vocabulary for token in tokens):
            raise FmaError("invalid_request", f"Expected tokens from 0 to {self._vocabulary - 1}.")
        return tokens

    def decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))

    def generate(
        self,
        prompt: list[int],
        request: Generation,
        choice: int,
        limit: int,
        take: Callable[[int], bool],
    ) -> None:
        """Hand over up to `limit` tokens, for as long as `take` returns True."""

        def done(input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return input_ids.new_full((1,), not take(int(input_ids[0, -1])), dtype=torch.bool)

        defaults = self.network.generation_config
        inputs = torch.tensor([prompt], device=self.network.device)
        self.network.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=limit,
            do_sample=False,
            num_beams=1,
            eos_token_id=None,  # `take` decides.
            repetition_penalty=request.repetition_penalty or defaults.repetition_penalty,
            logits_processor=[Sampler(request, defaults, len(prompt), choice)],
            stopping_criteria=[done],
        )

    @torch.inference_mode()
    def embed(self, tokens: list[int]) -> torch.Tensor:
        """Return a vector of length one, as OpenAI does."""
        assert self._pool is not None
        output = self.network(input_ids=torch.tensor([tokens], device=self.network.device))
        pooled = self._pool(output.last_hidden_state[0].float())
        return torch.nn.functional.normalize(pooled, dim=0).cpu()


def _place(network: torch.nn.Module, spec: EngineSpec) -> Weights:
    """Get `network` ready to run on its device, and return the weights that a sleep puts away."""
    if spec.device == "cpu":
        for layer in network.modules():
            if type(layer) is torch.nn.Linear:
                forward = partial(cpu_linear.linear, weight=layer.weight, bias=layer.bias)
                layer.forward = forward  # type: ignore[method-assign]
        network.forward = _one_at_a_time(network.forward)
        # transformers leaves tensors mapped from their files, where any write would reach them.
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.data = tensor.data.clone()
        return CpuWeights(network.parameters())
    if spec.memory_fraction is not None:
        torch.cuda.set_per_process_memory_fraction(spec.memory_fraction)
    weights = ContiguousGpuWeights([*network.parameters(), *network.buffers()], spec.device)
    network.to(spec.device)  # Only empty tensors are left to move.
    return weights


def _one_at_a_time(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Run every request's steps in one thread, in turn. Each step uses all of the cores."""
    thread = ThreadPoolExecutor(1)
    step = torch.inference_mode()(forward)

    @wraps(forward)
    def queued(*args: Any, **kwargs: Any) -> Any:
        return thread.submit(step, *args, **kwargs).result()

    return queued


def _pooling(folder: Path, config: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Return how the model's states become an embedding, or None if it generates text."""
    if not (folder / "modules.json").exists():
        names = config.architectures or ["ForCausalLM"]
        if names[0].endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            return None
        return _POOLINGS["pooling_mode_mean_tokens"]
    modules = json.loads((folder / "modules.json").read_text())
    steps = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" in steps and steps.keys() <= {"Transformer", "Pooling", "Normalize"}:
        settings = json.loads((folder / steps["Pooling"] / "config.json").read_text())
        modes = [key for key, on in settings.items() if key.startswith("pooling_mode") and on]
        if len(modes) == 1 and modes[0] in _POOLINGS:
            return _POOLINGS[modes[0]]
    message = f"The torch engine cannot run this model's embedding steps ({', '.join(steps)})."
    raise FmaError("engine_start_failed", message)
