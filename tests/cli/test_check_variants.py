"""What `fma check` says about fine-tunes, adapters and presets."""

import json

import numpy
import pytest
import yaml
from safetensors.numpy import save_file

LAYER = "model.layers.0.self_attn.q_proj"


def write_model(directory, width=8, **config):
    directory.mkdir()
    (directory / "config.json").write_text(
        json.dumps({"architectures": ["LlamaForCausalLM"], **config})
    )
    weights = {f"{LAYER}.weight": numpy.zeros((width, width), "float32")}
    save_file(weights, directory / "model.safetensors")


def write_adapter(directory, *, width=8, rank=2, base="./base"):
    directory.mkdir()
    config = {"peft_type": "LORA", "r": rank, "base_model_name_or_path": base}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": (rank, width), "B": (width, rank)}
    weights = {f"{LAYER}.lora_{key}.weight": numpy.zeros(shapes[key], "float32") for key in shapes}
    save_file(weights, directory / "adapter_model.safetensors")


@pytest.fixture
def check(fma, tmp_path):
    write_model(tmp_path / "base")

    def run(models):
        (tmp_path / "c.yaml").write_text(yaml.safe_dump({"models": models}, sort_keys=False))
        return fma("check", "c.yaml")

    return run


def on_vllm(model, **keys):
    return {"model": model, "engine": "vllm", **keys}


def test_it_shows_the_groups_briefly_and_why_a_similar_model_is_apart(check, tmp_path):
    write_model(tmp_path / "long", rope_theta=5)
    write_model(tmp_path / "wide", width=16)
    models = {
        "long": on_vllm("./long"),
        **{f"t{number}": on_vllm("./base") for number in range(100)},
        "private": on_vllm("./base", share_engine=False),
        "wide": on_vllm("./wide", share_engine=False),
        "later": on_vllm("./later"),
    }
    code, output = check(models)
    assert output.splitlines()[len(models) + 1 :][:6] == [
        "The models on each line share an engine:",
        "  t0, t1, t2, t3, t4, t5 and 94 more",
        "These are similar to other models, but do not share their engine:",
        "  long: it differs from t0 in config.json (rope_theta)",
        "  private: it sets share_engine to false",
        "Not compared for a shared engine, because the weights are not here yet: later",
    ]
    assert code == 0


def test_it_lists_adapters_and_presets_briefly(check, tmp_path):
    write_adapter(tmp_path / "sql")
    adapters = {f"a{number}": "./sql" for number in range(50)}
    code, output = check(
        {"a": on_vllm("./base", adapters=adapters, presets={"p": {}}), "x": "./sql"}
    )
    assert output.partition("\nThe plan")[0].splitlines() == [
        "The config is valid. It has 1 model:",
        "  a: ./base (engine vllm)",
        "    51 adapters: a0, a1, a2, a3, a4, a5 and 45 more",
        "    1 preset: p",
    ]
    assert code == 0


def test_it_finds_each_fault_of_an_adapter_and_names_its_key(check, tmp_path):
    write_adapter(tmp_path / "wide", width=16)
    write_adapter(tmp_path / "high", rank=32)
    write_adapter(tmp_path / "empty")
    (tmp_path / "empty/adapter_model.safetensors").unlink()
    adapters = {name: f"./{name}" for name in ("wide", "high", "empty", "absent")}
    base = {"model": "./base", "engine": "vllm", "args": "--max-lora-rank 16"}
    code, output = check({"a": base | {"adapters": adapters | {"remote": "org/remote"}}})
    for expected in (
        "models.a.adapters.wide: it was made for another base",
        "models.a.adapters.high: its rank of 32 is too high",
        "models.a.adapters.empty: it has no adapter_model.safetensors",
        "models.a.adapters.absent: its directory is not on this machine",
        "models.a.adapters.remote: it could not be fetched",
    ):
        assert expected in output
    assert code == 1


def test_an_engine_of_ones_own_has_no_adapters(check):
    code, output = check({"a": {"model": "m", "engine": "my:Engine", "adapters": {"x": "./x"}}})
    assert "models.a.adapters: cannot be served, because its engine does not" in output
    assert code == 1


def test_the_engine_is_asked_about_the_flags_that_it_will_start_with(check, tmp_path, monkeypatch):
    asked = {}
    monkeypatch.setattr(
        "fma_ray.cli.check.refused_flags", lambda config, *_, **__: asked.update(config.models)
    )
    write_adapter(tmp_path / "sql", rank=32)
    check({"a": {"model": "./base", "engine": "vllm", "args": "--seed 1"}, "x": "./sql"})
    assert " ".join(asked["a"].args) == "--enable-lora --max-lora-rank 32 --max-loras 8 --seed 1"
