"""Converts a Hugging Face model directory to a float16 GGUF file, for Ollama and llama.cpp.

It covers the race's models only: the Llama and GPT-2 architectures, with byte-level BPE. It does
not import torch, because libraries that this process maps would be taken out of the contestants'
proportional set sizes.
"""

import hashlib
import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray

from benchmarks.race.models import chat_template
from testkit import gguf_models

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2}
# llama.cpp's name for each sequence of pre-tokenizers in tokenizer.json.
_PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
_GPT2_MASKS = (".attn.bias", ".attn.masked_bias")
_GPT2_TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


class UnsupportedModelError(Exception):
    """The model needs something that this converter does not write."""


def cached(name: str, model: Path, cache: Path) -> Path:
    """Return the model's GGUF file, converting it if its files or the converter have changed."""
    target = cache / name / f"{_fingerprint(model)}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        for stale in target.parent.iterdir():
            stale.unlink()
        partial = target.with_suffix(".partial")
        convert(model, partial)
        partial.rename(target)
    return target


def convert(model: Path, target: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    kind = config["model_type"]
    if kind not in _ARCHITECTURES:
        raise UnsupportedModelError(f"its architecture is {kind}, not Llama or GPT-2")
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[kind]])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    layers = (_add_llama_shape if kind == "llama" else _add_gpt2_shape)(writer, config)
    writer.add_block_count(layers)
    _add_tokenizer(writer, model, config)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind], layers)
    tensors = {}
    for name, tensor in _tensors(model):
        if name.endswith(_GPT2_MASKS):
            continue
        if (new_name := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise UnsupportedModelError(f"GGUF has no name for its tensor {name}")
        # ggml adds and scales in float32, so only the matrices that it multiplies are halved.
        is_matrix = tensor.ndim == 2 and new_name != "position_embd.weight"
        arranged = _in_ggml_layout(name, tensor, config)
        tensors[new_name] = arranged.astype("f2" if is_matrix else "f4", order="C")
    gguf_models.save(writer, tensors)


def interleave_rotary_rows(tensor: NDArray[Any], heads: int) -> NDArray[Any]:
    """Put the two rows that each rotation mixes side by side, where ggml expects them.

    transformers keeps them half a head apart.
    """
    first, second = np.split(np.arange(len(tensor)).reshape(heads, -1), 2, axis=1)
    return tensor[np.stack([first, second], axis=-1).ravel()]


def _fingerprint(model: Path) -> str:
    digest = hashlib.sha256(version("gguf").encode() + Path(__file__).read_bytes())
    for path in sorted(filter(Path.is_file, model.iterdir())):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _add_llama_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> int:
    """Write the dimensions, and return the number of layers."""
    if config.get("rope_scaling") or "rope_theta" not in config:
        raise UnsupportedModelError("its rotary embedding is not given by rope_theta alone")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    return int(config["num_hidden_layers"])


def _add_gpt2_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> int:
    """Write the dimensions, and return the number of layers."""
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    return int(config["n_layer"])


def _add_tokenizer(writer: gguf.GGUFWriter, model: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    splitter = tokenizer["pre_tokenizer"] or {"type": None}
    steps = tuple(step["type"] for step in splitter.get("pretokenizers", [splitter]))
    if steps not in _PRE_TOKENIZERS:
        raise UnsupportedModelError("its tokenizer splits text unlike SmolLM's and GPT-2's")
    added, bpe = tokenizer["added_tokens"], tokenizer["model"]
    ids = bpe["vocab"] | {token["content"]: token["id"] for token in added}
    special = {token["content"] for token in added if token["special"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[steps])
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template(model) or "")


def _tensors(model: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    for file in sorted(model.glob("*.safetensors")):
        stored_tensors = safetensors.deserialize(file.read_bytes())  # type: ignore[no-untyped-call]
        for name, stored in sorted(stored_tensors):
            values: NDArray[Any]
            if stored["dtype"] == "BF16":  # numpy lacks it. It is the upper half of a float32.
                values = (np.frombuffer(stored["data"], "u2").astype("u4") << 16).view("f4")
            else:
                values = np.frombuffer(stored["data"], {"F16": "f2", "F32": "f4"}[stored["dtype"]])
            yield name, values.reshape(stored["shape"])


def _in_ggml_layout(name: str, tensor: NDArray[Any], config: dict[str, Any]) -> NDArray[Any]:
    if name.endswith(_GPT2_TRANSPOSED):
        return tensor.T
    if ".q_proj." in name:
        return interleave_rotary_rows(tensor, config["num_attention_heads"])
    if ".k_proj." in name:
        return interleave_rotary_rows(tensor, config["num_key_value_heads"])
    return tensor
