"""`fma check` prints the plan for real architectures, whose weights are sparse files here."""

import json

import pytest
import yaml

from fma_ray.engines.vllm import installation
from tests.docs.output import missing_lines
from tests.docs.pages import code_blocks, examples
from tests.estimates import architectures as real

# Each model's config, and the bytes of its weights.
MODELS = {
    "Llama-3.1-8B": (real.LLAMA_3_1_8B, 16_060_522_496),
    "Qwen3-8B": (real.QWEN_3_8B, 16_381_470_720),
    "Llama-3.3-70B": (real.LLAMA_3_3_70B, 141_107_412_992),
    "all-MiniLM-L6-v2": (real.MINILM_L6, 45_000_000),
    "ms-marco-MiniLM-L6-v2": (real.MINILM_L6_RERANKER, 45_000_000),
    "whisper-tiny": (real.WHISPER_TINY, 75_000_000),
}
ON_A_CPU = "launchers: {cpu_devices: 1}"


@pytest.fixture
def check(fma, tmp_path, monkeypatch):
    """Give a function that checks a config, and returns the plan's lines with single spaces."""
    monkeypatch.setattr(installation, "installed_version", lambda: "0.32.0")
    for name, (config, size) in MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        with (tmp_path / name / "model.safetensors").open("wb") as weights:
            weights.truncate(size)

    def run(config, options=""):
        (tmp_path / "models.yaml").write_text(config)
        code, output = fma("check", "models.yaml", *options.split())
        assert code == 0, output
        return [" ".join(line.split()) for line in output.partition("The plan")[2].splitlines()]

    return run


def test_the_manual_shows_what_it_prints(check, fma):
    [config], [example] = code_blocks("docs/shares.md", "yaml"), examples("docs/shares.md")
    _, _, _, *options = example.command.split()
    shown = [
        " ".join(line.split()) for line in example.output.partition("The plan")[2].splitlines()
    ]
    assert check(config, " ".join(options)) == shown
    assert missing_lines(example.output, fma(*example.command.split()[1:]).output) == []


def test_a_model_that_is_alone_gets_the_whole_gpu_and_says_that_its_context_is_lowered(check):
    _, _, row = check("models: {a: ./Llama-3.1-8B}", "--gpus 1 --gpu-memory 24GiB")
    assert row.startswith("a generate vllm a whole GPU ")
    assert " of 131072 15.0 GiB" in row


def test_chat_models_that_fit_are_awake_together(check):
    config = "models: {a: ./Llama-3.1-8B, b: ./Qwen3-8B}"
    *_, a, b, verdict = check(config, "--gpus 1 --gpu-memory 80GiB")
    assert " GiB 131072 " in a
    assert " GiB 40960 " in b
    assert verdict == "All of the models can be awake together."


def test_a_large_model_gets_as_many_gpus_as_it_needs(check):
    _, _, row = check("models: {a: ./Llama-3.3-70B}", "--gpus 8 --gpu-memory 48GiB")
    assert row.startswith("a generate vllm 4 GPUs ")


def test_it_warns_of_a_context_in_the_flags_that_does_not_fit(check, fma):
    model = "{model: ./Llama-3.1-8B, args: --max-model-len 131072}"
    check(f"models: {{a: {model}}}", "--gpus 1 --gpu-memory 24GiB")
    for memory, warns in (("24GiB", True), ("48GiB", False)):
        output = fma("check", "models.yaml", "--gpus", "1", "--gpu-memory", memory).output
        assert ("a may not start: it needs about" in output) == warns


def test_a_share_in_the_config_is_kept(check):
    models = {"a": {"model": "./Qwen3-8B", "gpu": 1}, "b": "./all-MiniLM-L6-v2"}
    plan = check(yaml.safe_dump({"models": models}), "--gpus 1 --gpu-memory 80GiB")
    assert plan[2].startswith("a generate vllm a whole GPU 40960 ")
    assert plan[-1] == "one of a, b, alone"


def test_a_command_takes_a_whole_gpu_and_nothing_else_is_known_of_it(check):
    _, _, row = check("models: {a: {command: 'sleep ${PORT}'}}", "--gpus 1")
    assert row == "a unknown command a whole GPU unknown unknown"


def test_small_models_share_a_cpu_slot(check):
    models = "models: {a: ./all-MiniLM-L6-v2, b: ./ms-marco-MiniLM-L6-v2}"
    title, _, a, b, verdict = check(f"{models}\n{ON_A_CPU}")
    assert title.startswith("for 1 CPU slot")
    assert (a.split()[1:3], b.split()[1:3]) == (["embed", "torch"], ["rerank", "torch"])
    assert verdict == "All of the models can be awake together."


def test_a_speech_model_is_refused_where_it_would_get_the_built_in_engine(check, fma, monkeypatch):
    monkeypatch.setattr(installation, "installed_version", lambda: None)
    code, output = fma("check", "./whisper-tiny")
    assert (code, "cannot transcribe speech" in output, "install vLLM" in output) == (1, True, True)
    assert check("models: {a: ./whisper-tiny}", "--gpus 1")[2].startswith("a transcribe ")
