"""An adapter's config and tensor header show whether it can be served on a base."""

import json
import math
import shutil

import pytest

from fma_ray.model_files import adapter, adapter_shapes
from fma_ray.model_files.adapter_shapes import AdapterError

WEIGHTS = "adapter_model.safetensors"
BASE = {f"model.layers.{n}.self_attn.k_proj.weight": [2, 6] for n in (0, 1)}


def write_tensors(path, shapes):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape)
        header[name] = {"dtype": "U8", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))


def pair(layer="model.layers.1.self_attn.k_proj", inputs=6, outputs=2, rank=4):
    prefix = f"base_model.model.{layer}"
    return {f"{prefix}.lora_A.weight": [rank, inputs], f"{prefix}.lora_B.weight": [outputs, rank]}


@pytest.fixture
def lora(tmp_path):
    """Give a function that writes an adapter with these tensors and further keys in its config."""

    def write(tensors=None, **fields):
        write_tensors(tmp_path / "lora" / WEIGHTS, pair() if tensors is None else tensors)
        config = {"peft_type": "LORA", "r": 4, "base_model_name_or_path": "org/base", **fields}
        (tmp_path / "lora" / adapter.CONFIG_FILE).write_text(json.dumps(config))
        return tmp_path / "lora"

    return write


@pytest.fixture
def base(tmp_path):
    """Give a function that writes a base, and returns its shapes."""

    def write(tensors=BASE, file="model.safetensors", **config):
        write_tensors(tmp_path / "base" / file, tensors)
        (tmp_path / "base/config.json").write_text(json.dumps(config))
        return adapter_shapes.of_base(tmp_path / "base")

    return write


def test_the_rank_is_the_highest_of_any_layer(lora, base):
    directory = lora(pair(rank=32), rank_pattern={"k_proj": 32, "q_proj": 2})
    assert adapter.check(directory, base()) == adapter.AdapterConfig(base="org/base", rank=32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "init_lora_weights": "gaussian"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "rank_pattern": {"c_attn": 12}}),
        ("mixtral", {"target_modules": "all-linear"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_writes_fits_its_own_base_and_no_wider_one(tmp_path, model_type, options):
    import peft
    import transformers

    from testkit.checkpoints import make_base

    own = make_base(tmp_path / "own", model_type)
    model = transformers.AutoModelForCausalLM.from_pretrained(own)
    peft.get_peft_model(model, peft.LoraConfig(r=4, **options)).save_pretrained(tmp_path / "lora")
    assert adapter.check(tmp_path / "lora", adapter_shapes.of_base(own)).base == str(own)
    wider = make_base(tmp_path / "wider", model_type, hidden_size=128)
    with pytest.raises(AdapterError, match="it was made for another base"):
        adapter.check(tmp_path / "lora", adapter_shapes.of_base(wider))


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"peft_type": "IA3"}, 'its peft_type is "IA3", and only "LORA" is served'),
        ({"use_dora": True}, "it uses use_dora, which the engines cannot serve. Merge it"),
        ({"bias": "all"}, "it uses bias: all"),
        ({"init_lora_weights": "pissa_niter_4"}, "it uses init_lora_weights: pissa_niter_4"),
        ({"modules_to_save": ["lm_head"]}, "it uses modules_to_save"),
        ({"r": "4"}, "a rank that is not a positive whole number"),
        ({"rank_pattern": {"k_proj": 0}}, "a rank that is not a positive whole number"),
        ({"r": 2}, "its weights have rank 4, but its config says 2"),
    ],
)
def test_a_config_that_the_engines_cannot_follow_is_refused(lora, fields, problem):
    with pytest.raises(AdapterError, match=problem):
        adapter.check(lora(**fields), {})


@pytest.mark.parametrize(
    ("file", "change", "problem"),
    [
        (WEIGHTS, None, f"it has no {WEIGHTS}"),
        (WEIGHTS, lambda data: data[:-1], "is cut short or damaged"),
        (WEIGHTS, lambda data: data[:20], "is cut short or damaged"),
        (WEIGHTS, lambda data: b"", "is cut short or damaged"),
        (WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (adapter.CONFIG_FILE, None, "it has no adapter_config.json"),
        (adapter.CONFIG_FILE, lambda data: data[:-1], "is not valid JSON"),
        (adapter.CONFIG_FILE, lambda data: data.decode().encode("utf-16"), "is not UTF-8 text"),
        (adapter.CONFIG_FILE, lambda data: b'{"lora_layers": 8}', "not in PEFT's format"),
    ],
)
def test_a_missing_or_damaged_file_is_named(lora, file, change, problem):
    path = lora() / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(AdapterError, match=problem):
        adapter.check(path.parent, {})


def test_a_path_that_is_close_to_an_adapter_gets_advice(lora, base, tmp_path):
    base()
    for step in (500, 1000):
        shutil.copytree(lora(), tmp_path / "run" / f"checkpoint-{step}")
    advice = {
        lora() / WEIGHTS: "Name the directory",
        tmp_path / "run": "but its subdirectory checkpoint-1000 has one$",
        tmp_path / "base": "it is a whole model",
    }
    for path, text in advice.items():
        with pytest.raises(AdapterError, match=text):
            adapter.check(path, {})


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        (pair(inputs=8), "its layer 1.self_attn.k_proj is 2 x 8, and the base's is 2 x 6"),
        (pair("model.layers.2.self_attn.k_proj"), "the base has no layer 2.self_attn.k_proj"),
        (pair("transformer.h.0.attn.c_attn"), "the base has no layers named attn.c_attn"),
        (dict([pair().popitem()]), "only one of the two matrices"),
        ({}, "no LoRA tensors"),
    ],
)
def test_tensors_that_do_not_fit_the_base_are_refused(lora, base, tensors, problem):
    with pytest.raises(AdapterError, match=problem):
        adapter.check(lora(tensors), base())


def test_a_layer_may_have_another_prefix_than_in_the_checkpoint(lora, base):
    adapter.check(lora(pair("model.language_model.layers.1.self_attn.k_proj")), base())


def test_a_base_that_is_quantized_or_half_downloaded_is_not_compared(base, tmp_path):
    assert base(quantization_config={"quant_method": "bitsandbytes"}) == {}
    (tmp_path / "base/model.safetensors").unlink()
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (tmp_path / "base/model.safetensors.index.json").write_text(json.dumps(index))
    assert base(file="model-1.safetensors") == {}
    assert base(file="model-2.safetensors") != {}


@pytest.mark.parametrize(
    ("trained_on", "model", "is_noted"),
    [
        ("org/base", "org/instruct", True),
        ("org/base", "Org/Base", False),
        ("org/base", "/models/copy", False),
        ("/scratch/base", "org/base", False),
        ("", "org/base", False),
    ],
)
def test_only_another_repository_gets_a_note(trained_on, model, is_noted):
    assert bool(adapter.other_base_note(trained_on, model)) == is_noted
