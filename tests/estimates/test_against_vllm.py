"""The estimates against what the installed vLLM reports. One process of vLLM answers for all."""

import json
import subprocess
from pathlib import Path

import pytest

from fma_ray.capacity import needs
from fma_ray.capacity.needs import Memory
from fma_ray.engines.vllm import driver, estimate
from fma_ray.model_files import summary
from fma_ray.model_files.kinds import kind_of
from fma_ray.protocol.profile import ModelKind
from testkit.processes import SMOL, VLLM_PYTHON, environment
from tests.estimates import architectures as real
from tests.estimates.architectures import CPU, GIB, summary_of

pytestmark = pytest.mark.slow

DOWNLOADED = {
    "smol": (SMOL, ""),
    "smol in float32": (SMOL, "--dtype float32 --max-model-len 1000"),
    "smol as an embedder": (SMOL, "--convert embed"),
    "embedder": ("sentence-transformers/all-MiniLM-L6-v2", ""),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", ""),
    "whisper": ("openai/whisper-tiny", ""),
}
# vLLM's CPU build cannot build quantised layers, vision towers or Nemotron's experts.
CONFIGS = {
    "dense": (real.GPT_2_XL, ""),
    "grouped": (real.LLAMA_3_1_8B, "--block-size 32 --max-model-len 8k"),
    "unused window": (real.QWEN_2_5_7B, ""),
    "experts": (real.QWEN_3_30B_A3B, ""),
    "latent": (real.DEEPSEEK_V2_LITE, ""),
    "windows": (real.MISTRAL_7B_V0_1, ""),
    "windows turned off": (real.MISTRAL_7B_V0_1, "--disable-sliding-window"),
    "some windows": (real.GEMMA_2_9B, "--max-num-batched-tokens 512"),
    "some windows, allocated whole": (real.GEMMA_3_270M, "--disable-hybrid-kv-cache-manager"),
    "padded windows": (
        real.GEMMA_3_27B["text_config"] | {"architectures": ["Gemma3ForCausalLM"]},
        "",
    ),
    "delta network": (real.QWEN_3_NEXT_80B, ""),
    "mamba": (real.NEMOTRON_3_NANO_30B | {"hybrid_override_pattern": "M-M-M-M*-M-M-" * 4}, ""),
    "converted reranker": (real.QWEN_3_0_6B, "--convert classify --hf-overrides.num_labels 1"),
}
RUN_ARGS = ["--dtype", "float32", "--max-model-len", "auto", "--max-num-batched-tokens", "256"]


@pytest.fixture(scope="module")
def models(tmp_path_factory, model_directory):
    """The directory and the flags of each case."""
    found = {
        case: (model_directory(name), args.split()) for case, (name, args) in DOWNLOADED.items()
    }
    for case, (config, args) in CONFIGS.items():
        directory = tmp_path_factory.mktemp("config")
        (directory / "config.json").write_text(json.dumps(config))
        found[case] = (str(directory), args.split())
    return found


@pytest.fixture(scope="module")
def running(model_directory):
    """The profile of the model that really runs, and the cache that it is given for its context."""
    profile = estimate.profile(summary.read(Path(model_directory(SMOL))), RUN_ARGS, CPU)
    return profile, profile.cache.sequence_bytes(profile.max_model_len)


@pytest.fixture(scope="module")
def reported(tmp_path_factory, model_directory, models, running):
    directory = tmp_path_factory.mktemp("probe")
    asked, answered = directory / "asked.json", directory / "answered.json"
    run = (model_directory(SMOL), [*RUN_ARGS, "--kv-cache-memory-bytes", str(running[1])])
    probes = {
        case: (path, [*estimate.default_dtype_args(summary.read(Path(path)), args, CPU), *args])
        for case, (path, args) in models.items()
    }
    asked.write_text(json.dumps({"run": run, "probes": probes}))
    env = driver.LOCAL_ENV | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    env |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [VLLM_PYTHON, "-m", "tests.estimates.vllm_probe", asked, answered]
    subprocess.run(command, env=environment(**env), check=True, timeout=300)
    return json.loads(answered.read_text())


def estimated(models, case):
    directory, args = models[case]
    model = summary_of(CONFIGS[case][0]) if case in CONFIGS else summary.read(Path(directory))
    return estimate.profile(model, args, CPU)


@pytest.mark.parametrize("case", DOWNLOADED | CONFIGS)
def test_the_kind_and_the_context_are_vllms(models, reported, case):
    profile, theirs = estimated(models, case), reported["probes"][case]
    assert (profile.kind, profile.max_model_len) == (theirs["kind"], theirs["max_model_len"])


@pytest.mark.parametrize("case", [case for case in DOWNLOADED | CONFIGS if case != "whisper"])
def test_the_cache_for_a_context_is_what_vllm_requires_or_a_little_more(models, reported, case):
    profile, required = estimated(models, case), reported["probes"][case]["cache_bytes"]
    assert required <= profile.cache.sequence_bytes(profile.max_model_len) <= 1.12 * required


def test_a_healthy_cache_has_the_room_that_whisper_requires_for_a_batch_of_audio(models, reported):
    healthy = needs.healthy_cache_bytes(estimated(models, "whisper"), Memory.of_cpu_slot(GIB, 1))
    assert reported["probes"]["whisper"]["cache_bytes"] <= healthy


@pytest.mark.parametrize("case", DOWNLOADED)
def test_the_weights_are_as_large_as_in_vllm(models, reported, case):
    loaded = reported["probes"][case]["weight_bytes"]
    assert estimated(models, case).weight_bytes == pytest.approx(loaded, rel=0.01)


def test_a_running_model_has_its_whole_context_in_the_estimated_cache(running, reported):
    profile, cache_bytes = running
    assert reported["run"]["max_model_len"] == profile.max_model_len == 8192
    assert reported["run"]["cache_tokens"] * profile.cache.bytes_per_token == cache_bytes


def test_a_running_model_takes_about_the_estimated_memory(running, reported):
    profile, cache_bytes = running
    total = profile.weight_bytes + profile.overhead_bytes + cache_bytes
    assert 0.7 * total <= reported["run"]["peak_bytes"] <= total


def test_no_architecture_that_vllm_knows_gets_a_kind_that_it_does_not_have(reported):
    def kinds(names):
        return {kind_of(summary_of({"architectures": [name]})) for name in names}

    assert kinds(reported["generators"]) == {ModelKind.GENERATE, ModelKind.TRANSCRIBE, None}
    pooling_kinds = {ModelKind.EMBED, ModelKind.RERANK, ModelKind.CLASSIFY, None}
    assert kinds(reported["poolers"]) == pooling_kinds
