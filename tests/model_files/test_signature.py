"""Which differences between two models keep them out of one engine, and which do not."""

import json
import math
from unittest.mock import Mock

import pytest

from fma_ray.model_files import normal_forms, signature
from fma_ray.model_files.signature import NoSignatureError

INDEX = "model.safetensors.index.json"
CONFIG = {"model_type": "llama", "rope_theta": 10000, "torch_dtype": "bfloat16"}
TOKENIZER = {"model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}, "padding": None}


def safetensors(*, value=0, dtype="BF16", **shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + bytes([value]) * end


WEIGHTS = safetensors(embed=[3, 4], head=[4, 3])
FILES = {
    "config.json": CONFIG,
    "generation_config.json": {"temperature": 0.7},
    "tokenizer.json": TOKENIZER,
    "tokenizer_config.json": {"eos_token": "b", "chat_template": "{{ messages }}"},
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "model.safetensors": WEIGHTS,
}
SHARDS = {
    "model.safetensors": None,
    "model-1.safetensors": safetensors(head=[4, 3]),
    "model-2.safetensors": safetensors(embed=[3, 4]),
    INDEX: {"weight_map": {"head": "model-1.safetensors", "embed": "model-2.safetensors"}},
}
SETTINGS = {
    "engine": "vllm",
    "args": ["--max-model-len", "64", "--enforce-eager"],
    "env": {"TOKEN": "secret"},
    "share": "1/2",
}


@pytest.fixture
def read(tmp_path_factory):
    """Give a function that writes a model with some changes, and returns its signature."""

    def read(changes=None):
        directory = tmp_path_factory.mktemp("model")
        settings = {key: (changes or {}).get(key, value) for key, value in SETTINGS.items()}
        for name, contents in (FILES | (changes or {})).items():
            if name not in SETTINGS and contents is not None:
                (directory / name).parent.mkdir(exist_ok=True)
                data = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
                (directory / name).write_bytes(data)
        return signature.read(directory, **settings, inputs=list(directory.glob("*.input")))

    return read


@pytest.mark.parametrize(
    "changes",
    [
        {"model.safetensors": safetensors(value=1, head=[4, 3], embed=[3, 4])},
        SHARDS,
        {"config.json": json.dumps(dict(reversed(CONFIG.items())), indent=4).encode()},
        {"config.json": CONFIG | {"_name_or_path": "x", "transformers_version": "5"}},
        {"config.json": CONFIG | {"use_cache": False, "rope_theta": 1e4}},
        {"config.json": {"model_type": "llama", "rope_theta": 10000, "dtype": "bfloat16"}},
        {"generation_config.json": {"temperature": 0.7, "_from_model_config": True}},
        {"tokenizer.json": {"model": TOKENIZER["model"] | {"merges": [["a", "b"]]}}},
        {"tokenizer.json": TOKENIZER | {"truncation": {"direction": "Right", "max_length": 9}}},
        {"tokenizer_config.json": {"eos_token": "b"}, "chat_template.jinja": b"{{ messages }}"},
        {"merges.txt": b"a b", "README.md": b"Hi", "training_args.bin": b"1", "train.py": b""},
        {"args": ["--enforce-eager", "--max_model_len=64", "--revision", "v2"]},
    ],
)
def test_a_harmless_difference_does_not_split_a_group(read, changes):
    assert read().differences(read(changes)) == []
    assert read().key == read(changes).key


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"config.json": CONFIG | {"rope_theta": 5}}, "config.json (rope_theta)"),
        ({"config.json": CONFIG | {"id2label": {"0": "no"}}}, "config.json (id2label)"),
        ({"config.json": CONFIG | {"sliding_window": None}}, "config.json (sliding_window)"),
        ({"config.json": CONFIG | {"dtype": "float32"}}, "config.json (dtype)"),
        ({"config.json": CONFIG | dict.fromkeys("abcde", 1)}, "config.json (a, b, c and 2 more)"),
        ({"generation_config.json": {}}, "generation_config.json (temperature)"),
        ({"preprocessor_config.json": {}}, "preprocessor_config.json"),
        ({"tokenizer.json": {"model": TOKENIZER["model"] | {"merges": []}}}, "tokenizer.json"),
        ({"chat_template.jinja": b"{{ messages }} "}, "the chat template"),
        ({"1_Pooling/config.json": {}}, "1_Pooling/config.json (pooling_mode_mean_tokens)"),
        ({"2_Dense/model.safetensors": WEIGHTS}, "2_Dense/model.safetensors"),
        ({"model.safetensors": safetensors(embed=[3, 4])}, "the tensors' names or shapes (head)"),
        (
            {"model.safetensors": safetensors(embed=[4, 3], head=[4, 3])},
            "the tensors' names or shapes (embed)",
        ),
        (
            {"model.safetensors": safetensors(dtype="F16", embed=[3, 4], head=[4, 3])},
            "the tensors' types (embed, head)",
        ),
        ({"args": ["--max-model-len", "65", "--enforce-eager"]}, "args (--max-model-len)"),
        ({"args": [*SETTINGS["args"], "--revision", "v2", "-q", "fp8"]}, "args (-q)"),
        ({"env": {"TOKEN": "another"}}, "env (TOKEN)"),
        ({"share": "1"}, "the share of a device"),
        ({"engine": "torch"}, "the engine"),
    ],
)
def test_any_other_difference_splits_a_group_and_is_named(read, changes, difference):
    base, other = read(), read(changes)
    assert base.key != other.key
    assert base.differences(other) == other.differences(base) == [difference]
    assert base.has_same_tensors(other) == ("shapes" not in difference)


@pytest.mark.parametrize(
    ("file", "difference"), [("model.py", "model.py"), ("a.input", "the files that args name")]
)
def test_remote_code_and_the_files_that_flags_name_are_compared(read, file, difference):
    config = {"config.json": CONFIG | {"auto_map": {"AutoModel": "model.Model"}}}
    first, same, other = (read(config | {file: text}) for text in (b"1", b"1", b"2"))
    assert (first.differences(same), first.differences(other)) == ([], [difference])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model.safetensors": WEIGHTS[:-1]}, "model.safetensors is incomplete"),
        ({"model.safetensors": WEIGHTS[:20]}, "model.safetensors is incomplete"),
        ({"model.safetensors": None, "pytorch_model.bin": b"1"}, "not in .safetensors files"),
        (SHARDS | {"model-2.safetensors": None}, "lacks model-2.safetensors"),
        (SHARDS | {"model-2.safetensors": safetensors(other=[1])}, "lacks embed"),
        (SHARDS | {"model.safetensors": WEIGHTS}, "two of its files hold"),
        (SHARDS | {"more.safetensors": safetensors(other=[1])}, "index does not list"),
        (SHARDS | {INDEX: None}, "but no index"),
        (SHARDS | {INDEX: {}}, "lists no tensors"),
        ({"config.json": b"{"}, "config.json is not valid JSON"),
        ({"config.json": None}, "no config.json"),
        ({"adapter_config.json": {}}, "also holds an adapter"),
    ],
)
def test_an_incomplete_or_ambiguous_checkpoint_has_no_signature(read, changes, reason):
    with pytest.raises(NoSignatureError, match=reason):
        read(changes)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_stored_copy_of_a_tied_output_layer_is_harmless_unless_its_values_differ(read, is_tied):
    embedding = {"model.embed_tokens.weight": [3, 4]}
    both = safetensors(**embedding, **{"lm_head.weight": [3, 4]})
    config = {"config.json": CONFIG | {"tie_word_embeddings": is_tied}}
    without, copy, trained = (
        read(config | {"model.safetensors": weights}).key
        for weights in (safetensors(**embedding), both, both[:-1] + b"\x01")
    )
    assert without != trained
    assert copy == (without if is_tied else trained)


def test_a_tokenizer_that_many_models_have_is_parsed_once(read, monkeypatch):
    read()
    monkeypatch.setattr(normal_forms, "_parse", Mock(side_effect=AssertionError))
    read()
