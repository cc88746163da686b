"""Tiny GGUF models with random weights, which the real llama-server loads in milliseconds.

The same arguments always give the same file. A chat model's tokens are single characters, and it
practically never ends an answer by itself.
"""

import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
WIDTH = 64  # Of the hidden state, and so of an embedding.
_LAYERS, _HEADS, _FEED_FORWARD, _WINDOW = 2, 2, 128, 256

Shapes = dict[str, tuple[int, ...]]


def make_chat(
    file: Path,
    *,
    seed: int = 0,
    context: int = 512,
    parts: int = 1,
    architecture: str = "llama",
) -> Path:
    """Write a chat model, and return its file. With several `parts`, return the first of them."""
    # Byte-level BPE writes a space and a newline as the last two of these.
    tokens = ["<eos>", *map(chr, range(ord("!"), ord("~") + 1)), "Ġ", "Ċ"]
    shapes: Shapes = {
        "token_embd.weight": (len(tokens), WIDTH),
        "output_norm.weight": (WIDTH,),
        "output.weight": (len(tokens), WIDTH),
    }
    layer = _layer_shapes() | {"ffn_gate": (_FEED_FORWARD, WIDTH)}
    layer |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    if architecture == "gemma2":
        layer |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    shapes |= {f"blk.{n}.{name}.weight": layer[name] for n in range(_LAYERS) for name in layer}
    tensors = _random_tensors(shapes, seed)
    tensors["output.weight"][0] = 0
    if architecture == "gemma2":
        del tensors["output.weight"]
    per_part = -(-len(tensors) // parts) if parts > 1 else 0
    writer = _writer(file, architecture, context, split_max_tensors=per_part)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_sliding_window(_WINDOW)  # Of the architectures here, only gemma2 reads this.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(tokens) - 1))
    writer.add_token_merges(["Ċ <eos>"])  # There has to be a merge. This one never applies.
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
    return save(writer, tensors)


def make_embedder(file: Path, *, seed: int = 0, context: int = 512) -> Path:
    """Write a BERT model that embeds texts, and return its file."""
    writer, shapes = _bert(file, context)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    return save(writer, _random_tensors(shapes, seed))


def make_reranker(file: Path, *, seed: int = 0, context: int = 512) -> Path:
    """Write a BERT cross-encoder, and return its file. Like real ones, it names no pooling."""
    writer, shapes = _bert(file, context)
    shapes |= {"cls.weight": (WIDTH, WIDTH), "cls.bias": (WIDTH,)}
    shapes |= {"cls.output.weight": (1, WIDTH), "cls.output.bias": (1,)}
    return save(writer, _random_tensors(shapes, seed))


def save(writer: gguf.GGUFWriter, tensors: Mapping[str, Any]) -> Path:
    """Write a model's metadata and these tensors, and return its first file."""
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    assert writer.path
    writer.path.parent.mkdir(parents=True, exist_ok=True)
    first = writer.format_shard_names(writer.path)[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def _writer(file: Path, architecture: str, context: int, **options: Any) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(file, architecture, **options)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(_FEED_FORWARD)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    return writer


def _bert(file: Path, context: int) -> tuple[gguf.GGUFWriter, Shapes]:
    characters = string.ascii_lowercase + string.digits + string.punctuation
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*special, *characters, *(f"▁{character}" for character in characters)]
    writer = _writer(file, "bert", context)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_type_count(2)
    writer.add_pad_token_id(0)
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(3)
    writer.add_sep_token_id(3)
    writer.add_mask_token_id(4)
    shapes: Shapes = {
        "token_embd.weight": (len(tokens), WIDTH),
        "token_types.weight": (2, WIDTH),
        "position_embd.weight": (context, WIDTH),
        "token_embd_norm.weight": (WIDTH,),
        "token_embd_norm.bias": (WIDTH,),
    }
    layer = _layer_shapes() | {"attn_output_norm": (WIDTH,), "layer_output_norm": (WIDTH,)}
    for n in range(_LAYERS):
        shapes |= {f"blk.{n}.{name}.weight": shape for name, shape in layer.items()}
        shapes |= {f"blk.{n}.{name}.bias": shape[:1] for name, shape in layer.items()}
    return writer, shapes


def _layer_shapes() -> Shapes:
    attention: Shapes = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    return attention | {"ffn_up": (_FEED_FORWARD, WIDTH), "ffn_down": (WIDTH, _FEED_FORWARD)}


def _random_tensors(shapes: Shapes, seed: int) -> dict[str, Any]:
    generator = np.random.default_rng(seed)
    return {
        name: generator.normal(name.endswith("norm.weight"), 0.2, shape).astype("f4")
        for name, shape in shapes.items()
    }
