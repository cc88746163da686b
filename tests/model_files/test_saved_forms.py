"""A base as the hub has it is in one group with what transformers and trainers save of it."""

import json
import shutil
from pathlib import Path

import pytest

from fma_ray.model_files import config_forms, signature
from testkit.processes import SMOL
from tests.model_files.test_signature import SETTINGS, WEIGHTS

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 64}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def differences(first, second):
    return signature.read(first, **SETTINGS).differences(signature.read(second, **SETTINGS))


@pytest.fixture(scope="module")
def base(model_directory, tmp_path_factory):
    """SmolLM2's small files, without the rule for digits that transformers does not save."""
    base = tmp_path_factory.mktemp("base")
    for file in Path(model_directory(SMOL)).iterdir():
        if file.suffix in (".json", ".txt"):
            shutil.copyfile(file, base / file.name)
    (base / "model.safetensors").write_bytes(WEIGHTS)
    steps = json.loads((base / "tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"]
    edit(base / "tokenizer.json", pre_tokenizer=steps[-1])
    return base


@pytest.fixture(scope="module")
def saved_once(base, tmp_path_factory):
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    saved = tmp_path_factory.mktemp("saved")
    for kind in (AutoConfig, AutoTokenizer, GenerationConfig):
        kind.from_pretrained(base).save_pretrained(saved)
    (saved / "model.safetensors").write_bytes(WEIGHTS)
    return saved


@pytest.fixture
def saved(saved_once, tmp_path):
    return shutil.copytree(saved_once, tmp_path / "saved")


def test_a_copy_that_a_trainer_has_saved_is_in_the_group_of_its_base(base, saved):
    assert differences(base, saved) == []
    edit(saved / "config.json", pad_token_id=16, bos_token_id=None, use_cache=False)
    edit(saved / "generation_config.json", pad_token_id=16, eos_token_id=[2, 2], max_length=8192)
    edit(saved / "tokenizer_config.json", pad_token="<empty_output>", padding_side="left")
    (saved / "added_tokens.json").write_text(json.dumps({"<empty_output>": 16}))
    assert differences(base, saved) == []


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 5}}),
        ("config.json", {"head_dim": 32}),
        ("config.json", {"attention_bias": True}),
        ("generation_config.json", {"eos_token_id": [2, 0]}),
        ("tokenizer_config.json", {"pad_token": "the"}),
        ("tokenizer_config.json", {"eos_token": "<|endoftext|>"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"49152": {"content": "<new>"}}}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}),
        ("tokenizer.json", {"post_processor": {"type": "TemplateProcessing", "single": ["<s>"]}}),
        ("special_tokens_map.json", {"eos_token": "<|endoftext|>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<|im_end|>", "lstrip": True}}),
        ("added_tokens.json", {"<new>": 49152}),
    ],
)
def test_a_change_that_may_affect_answers_splits_the_group(base, saved, file, changes):
    if not (saved / file).exists():
        (saved / file).write_text("{}")
    edit(saved / file, **changes)
    [difference] = differences(base, saved)
    assert difference.startswith(file)


def test_the_padding_token_counts_where_the_template_or_the_model_uses_it(saved, tmp_path):
    (saved / "chat_template.jinja").write_text("{{ pad_token }}")
    edit(saved / "config.json", architectures=["LlamaForSequenceClassification"])
    other = shutil.copytree(saved, tmp_path / "other")
    edit(other / "config.json", pad_token_id=16)
    edit(other / "tokenizer_config.json", pad_token="<empty_output>")
    expected = {"config.json (pad_token_id)", "tokenizer_config.json (pad_token)"}
    assert set(differences(saved, other)) == expected


@pytest.mark.parametrize("model_type", config_forms._DEFAULTS_BY_TYPE)
@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}, LLAMA_3_ROPE])
def test_a_config_s_form_is_what_transformers_makes_of_it(model_type, scaling):
    from transformers import AutoConfig

    if scaling and model_type in ("phi3", "gemma3_text"):
        scaling = None  # These have other kinds of scaling.
    old = SIZES | {"model_type": model_type, "architectures": ["AnyForCausalLM"]}
    old |= {"rope_theta": 5e5, "rope_scaling": scaling}
    old |= {"partial_rotary_factor": 1.0} if model_type == "phi3" else {}
    saved = AutoConfig.for_model(**json.loads(json.dumps(old))).to_dict()
    form = config_forms.model_config(old)
    assert AutoConfig.for_model(**json.loads(json.dumps(form))).to_dict().keys() == saved.keys()
    for key in form.keys() - {"rope_theta", "rope_scaling"}:
        assert form[key] == config_forms.model_config(saved)[key], key
