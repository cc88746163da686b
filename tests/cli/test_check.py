"""`fma check` describes a valid config, and says why an invalid one cannot be served."""

from typing import NamedTuple

import pytest

from fma_ray import devices
from fma_ray.engines.vllm import installation


def test_it_lists_the_models_and_notes_a_missing_directory(fma, tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "installed_version", lambda: None)
    (tmp_path / "c.yaml").write_text("models: {a: org/a, '[red]b': ./absent}")
    code, output = fma("check", "c.yaml")
    assert code == 0
    assert "is valid. It has 2 models:\n  a: org/a (engine torch)\n  [red]b: ./absent" in output
    assert f"there is no directory {tmp_path}/absent" in output


def test_it_says_that_a_drain_timeout_turns_pausing_off(fma, tmp_path):
    (tmp_path / "c.yaml").write_text("models: {a: org/a, b: {model: org/b, drain_timeout: 0}}")
    a, b = fma("check", "c.yaml").output.splitlines()[1:3]
    assert ("never paused" in a, "never paused" in b) == (False, True)


@pytest.mark.parametrize(
    ("vllm_version", "settings", "options", "engine"),
    [
        ("0.32.0", "", "--gpus 1", "vllm"),
        ("0.32.0", "launchers: {cpu_devices: 1}", "", "torch"),
        ("0.32.0+cpu", "launchers: {cpu_devices: 1}", "", "vllm"),
        (None, "engines: {vllm: {python: python3}}", "", "vllm"),
    ],
)
def test_it_prints_the_engine_that_will_serve(
    fma, tmp_path, monkeypatch, vllm_version, settings, options, engine
):
    monkeypatch.setattr(installation, "installed_version", lambda: vllm_version)
    (tmp_path / "c.yaml").write_text(f"models: {{a: hf.co/org/a/tree/v2}}\n{settings}")
    output = fma("check", "c.yaml", *options.split()).output
    assert f"a: org/a (engine {engine}, revision v2)" in output


@pytest.mark.parametrize(
    ("file", "model", "expected"),
    [
        ("m/small.gguf", "./m/small.gguf", "small.gguf is not a GGUF file"),
        ("m/small.gguf", "./m", "small.gguf is not a GGUF file"),
        ("m/epoch-3.safetensors", "m/epoch-3.safetensors", "is a file. Name the directory"),
        ("m/adapter_config.json", "./m", "holds a LoRA adapter"),
        ("m/checkpoint-5/config.json", "./m", "no config.json. Did you mean {}/m/checkpoint-5?"),
    ],
)
def test_it_says_why_a_path_holds_no_model(fma, tmp_path, file, model, expected):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    code, output = fma("check", model)
    assert expected.format(tmp_path) in output
    assert code == 1


class TooLarge(NamedTuple):
    config: str
    expected: str
    options: str = ""


TOO_LARGE = {
    "a size beyond the GPU's": TooLarge(
        config="models: {a: {model: m, gpu: 22GB}}",
        options="--gpu-memory 24GB",
        expected="it needs 22.0 GiB, and the most that a launcher has is 20.0 GiB of a 24.0",
    ),
    "more GPUs than a node has": TooLarge(
        config="models: {a: {model: m, gpu: 4}}",
        options="--gpus 16 --gpus-per-node 2",
        expected="is 2.",
    ),
    "a share below a CUDA context": TooLarge(
        config="models: {a: {model: m, gpu: 0.01}}", options="--gpus 1", expected="needs 1.2 GiB"
    ),
    "weights beyond the share": TooLarge(
        config="models: {a: {model: ./large, gpu: 9GiB}}", expected="10.0 GiB of weights"
    ),
    "more than a launcher's portion": TooLarge(
        config="models: {a: {model: m, gpu: 0.6}}\nlaunchers: {gpus: 0.5}", expected="0.5 of one"
    ),
    "too many replicas": TooLarge(
        config="models: {a: {model: m, replicas: {min: 3}}}",
        options="--gpus 2",
        expected="room for 2",
    ),
    "no room beside a pinned model": TooLarge(
        config="models: {a: {model: m, replicas: {min: 1}}, b: m}",
        options="--gpus 1",
        expected="replicas.min holds",
    ),
}


@pytest.mark.parametrize("case", TOO_LARGE.values(), ids=TOO_LARGE)
def test_it_refuses_a_model_that_can_never_fit_and_gives_the_sizes(fma, tmp_path, case):
    (tmp_path / "large").mkdir()
    (tmp_path / "large/config.json").write_text("{}")
    with (tmp_path / "large/model.safetensors").open("wb") as weights:
        weights.truncate(10 * 2**30)  # The file is sparse, so it takes no disk space.
    (tmp_path / "c.yaml").write_text(case.config)
    code, output = fma("check", "c.yaml", *case.options.split())
    assert case.expected in output
    assert code == 1


def test_it_uses_this_machines_gpus_unless_others_are_described(fma, tmp_path, two_gpus):
    (tmp_path / "c.yaml").write_text("models: {a: {model: m, gpu: 30GiB}}")
    assert "of a 24.0 GiB GPU" in fma("check", "c.yaml").output
    assert fma("check", "c.yaml", "--gpu-memory", "40GiB").code == 0


def test_it_names_a_lost_gpu_and_counts_only_the_other(fma, tmp_path, monkeypatch, two_gpus):
    monkeypatch.setenv("LOST_GPU", "0")
    (tmp_path / "c.yaml").write_text("models: {a: {model: m, gpu: 2}}")
    output = fma("check", "c.yaml").output
    assert "GPU 0 is not used" in output
    assert "can never fit" in output
    assert [gpu.index for gpu in devices.find_gpus(["GPU-bbbb-1"])] == [1]
