"""Checkpoints and LoRA adapters with random weights, and the answers that they must give.

The same arguments always give the same weights. torch and transformers are imported only when a
function is called, so that collecting the tests stays quick.
"""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_SPECIAL_TOKENS = ("<eos>", "<unk>")
_CHARACTERS = "".join(map(chr, range(ord(" "), ord("~") + 1))) + "\n"
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "vocab_size": len(_SPECIAL_TOKENS) + len(_CHARACTERS),
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}


@dataclass(frozen=True)
class Answer:
    """A greedy completion, with the log-probability of each of its tokens."""

    text: str
    tokens: list[int]
    logprobs: list[float]


def make_base(
    directory: Path,
    model_type: str = "llama",
    *,
    seed: int = 0,
    dtype: str = "float32",
    shard_size: str = "1GB",
    **config: Any,
) -> Path:
    """Write a tiny language model whose tokens are single characters, and return its directory.

    `config` overrides fields of config.json, such as `tie_word_embeddings`. The model practically
    never ends an answer by itself.
    """
    import torch
    import transformers

    settings = transformers.AutoConfig.for_model(model_type, **_TINY | config)
    model = transformers.AutoModelForCausalLM.from_config(settings)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            # With the usual small weights, the output would hardly depend on the earlier tokens.
            if parameter.ndim > 1:
                parameter.normal_(std=0.2, generator=generator)
            else:  # Norms and biases differ too, so that a test notices if they are left out.
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
        model.get_output_embeddings().weight[: len(_SPECIAL_TOKENS)] = 0
    model.to(getattr(torch, dtype)).save_pretrained(directory, max_shard_size=shard_size)
    _save_tokenizer(directory)
    return directory


def make_fine_tune(base: Path | str, directory: Path, *, seed: int, noise: float = 0.3) -> Path:
    """Write a copy of any safetensors checkpoint with noise in every tensor, and return it.

    `noise` is relative to the spread of each tensor. A real model still writes words at 0.05.
    """
    import torch
    from safetensors.torch import load_file, save_file

    directory.mkdir(parents=True, exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    for file in sorted(Path(base).iterdir()):
        if file.suffix == ".safetensors":
            tensors = dict(sorted(load_file(file).items()))
            for name, tensor in tensors.items():
                if tensor.is_floating_point() and tensor.numel() > 1:
                    change = torch.randn(tensor.shape, generator=generator)
                    change *= noise * tensor.float().std()
                    tensors[name] = change.add_(tensor).to(tensor.dtype)
            save_file(tensors, directory / file.name, metadata={"format": "pt"})
        elif file.is_file():
            shutil.copyfile(file, directory / file.name)
    return directory


def make_adapter(
    base: Path | str,
    directory: Path,
    *,
    seed: int,
    rank: int = 8,
    targets: Sequence[str] = ATTENTION,
    strength: float = 0.2,
    base_name: str | None = None,
) -> Path:
    """Write a LoRA adapter in peft's format for the linear layers in `targets`, and return it.

    `strength` is the spread of what it adds to each weight. Use 0.05 for a real model. The adapter
    names `base_name` as its base, or else the path of `base`.
    """
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for layer, (outputs, inputs) in _linear_layers(Path(base), targets):
        down = torch.randn(rank, inputs, generator=generator) / rank**0.5
        # peft scales the product by lora_alpha / r. That is 2 here, so that it cannot be ignored.
        up = torch.randn(outputs, rank, generator=generator) * strength / 2
        tensors[f"base_model.model.{layer}.lora_A.weight"] = down
        tensors[f"base_model.model.{layer}.lora_B.weight"] = up
    assert tensors, f"{base} has no layers called {', '.join(targets)}."
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name or str(base),
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": list(targets),
        "bias": "none",
        "inference_mode": True,
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "adapter_config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, directory / "adapter_model.safetensors", metadata={"format": "pt"})
    return directory


def reference(
    model: Path | str, prompt: str, max_tokens: int = 8, *, adapter: Path | str | None = None
) -> Answer:
    """Return the greedy completion that transformers gives in float32, with peft for an adapter."""
    import torch
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter is not None:
        import peft

        network = peft.PeftModel.from_pretrained(network, adapter)
    prompt_tokens = tokenizer.encode(prompt)
    tokens: list[int] = []
    logprobs: list[float] = []
    while len(tokens) < max_tokens and tokenizer.eos_token_id not in tokens:
        with torch.no_grad():
            logits = network(input_ids=torch.tensor([prompt_tokens + tokens])).logits
        best = logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        logprobs.append(float(best.values))
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return Answer(text=text, tokens=tokens, logprobs=logprobs)


def _linear_layers(base: Path, targets: Sequence[str]) -> Iterator[tuple[str, list[int]]]:
    """Yield the name and the shape of each layer of a checkpoint that `targets` names."""
    from safetensors import safe_open

    pattern = re.compile(rf"((?:.*\.)?(?:{'|'.join(targets)}))\.weight")
    for file in sorted(base.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in sorted(tensors.keys()):
                if match := pattern.fullmatch(name):
                    yield match[1], tensors.get_slice(name).get_shape()


def _save_tokenizer(directory: Path) -> None:
    import tokenizers
    import transformers

    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(characters, _)] = splitter.pre_tokenize_str(_CHARACTERS)
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL_TOKENS, *characters])}
    end, unknown = _SPECIAL_TOKENS
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token=unknown))
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=end,
        pad_token=end,
        unk_token=unknown,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(directory)
