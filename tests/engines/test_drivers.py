"""The flags and variables that each driver chooses, its estimates, and how it reads logs."""

import json
import struct
from dataclasses import replace
from itertools import pairwise

import pytest

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import CacheRoom
from fma_ray.engines.driver_registry import TORCH, VLLM, driver_for
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.engines.vllm.server import command_line
from fma_ray.protocol.profile import CacheShape, ModelProfile

GIB = 2**30
CPU = NodeHardware(
    on_gpu=False, memory_bytes=24 * GIB, cores=8, cpu_slots=1, numa_nodes=1, has_bfloat16=False
)
GPU = replace(CPU, on_gpu=True)


def write_checkpoint(directory, stored="BF16", gib=1, **config):
    """Write a model whose weights have the dtype `stored`. The file is sparse, so it is small."""
    header = {
        "__metadata__": {},
        "bias": {"dtype": "F32", "data_offsets": [0, 8]},
        "weight": {"dtype": stored, "data_offsets": [0, gib * GIB]},
    }
    text = json.dumps(header).encode()
    with (directory / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(gib * GIB)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize(
    ("engine", "stored", "config", "args", "gib"),
    [
        ("vllm", "BF16", {}, "", 2),
        ("vllm", "BF16", {"text_config": {"dtype": "bfloat16"}}, "", 2),
        ("vllm", "BF16", {"dtype": "float32"}, "", 2),
        ("vllm", "F32", {}, "", 1),
        ("vllm", "F32", {}, "--dtype float32", 2),
        ("vllm", "F32", {"quantization_config": {"bits": 4}}, "", 2),
        ("vllm", "BF16", {}, "--quantization fp8", 0),
        ("torch", "F32", {}, "", 2),
        ("torch", "BF16", {}, "--dtype=float32", 4),
        ("my.engines:Mine", "F32", {}, "", 2),
    ],
)
def test_weights_are_estimated_in_the_dtype_in_which_their_engine_loads_them(
    tmp_path, engine, stored, config, args, gib
):
    directory = write_checkpoint(tmp_path, stored, gib=2, **config)
    assert driver_for(engine).weight_bytes(directory, args.split()) == gib * GIB


@pytest.mark.parametrize("config", ["", "[]", '{"text_config": 1}', '{"dtype": ["a"]}', "\0"])
def test_weights_that_cannot_be_parsed_are_estimated_at_their_files_size(tmp_path, config):
    (tmp_path / "model.safetensors").write_bytes(b"\xff" * 100)
    (tmp_path / "config.json").write_text(config)
    assert VLLM.weight_bytes(tmp_path, []) == 100


@pytest.mark.parametrize(
    ("hardware", "files", "args", "uses_float32"),
    [
        (CPU, {}, [], True),
        (CPU, {"stored": "F32"}, [], True),
        (CPU, {}, ["--dtype=auto"], False),
        (CPU, {"gib": 5}, [], False),
        (CPU, {"quantization_config": {"bits": 4}}, [], False),
        (replace(CPU, has_bfloat16=True), {}, [], False),
        (replace(CPU, has_bfloat16=True), {"stored": "F16"}, [], True),
        (GPU, {}, [], False),
    ],
)
def test_float32_is_chosen_where_it_is_faster_and_fits(
    tmp_path, hardware, files, args, uses_float32
):
    directory = write_checkpoint(tmp_path, **files)
    for driver in (VLLM, TORCH):
        assert ("float32" in driver.default_args(hardware, directory, args)) == uses_float32


@pytest.mark.parametrize(
    ("architecture", "stored", "args", "uses_float32"),
    [
        ("BertModel", "F32", "", True),
        ("BertForSequenceClassification", "F32", "", True),
        ("LlamaForCausalLM", "F32", "--convert embed", True),
        ("LlamaForCausalLM", "F32", "", False),
        ("BertModel", "BF16", "", False),
        ("BertModel", "F32", "--pooler-config [", False),
    ],
)
def test_a_pooling_model_that_vllm_would_convert_to_float16_stays_in_float32_on_any_cpu(
    tmp_path, architecture, stored, args, uses_float32
):
    directory = write_checkpoint(tmp_path, stored, architectures=[architecture])
    defaults = VLLM.default_args(replace(CPU, has_bfloat16=True), directory, args.split())
    assert ("float32" in defaults) == uses_float32


@pytest.mark.parametrize(
    ("hardware", "args", "expected"),
    [
        (GPU, "", "--max-model-len auto"),
        (GPU, "--max_model_len=8", ""),
        (CPU, "", "--max-model-len auto --enforce-eager"),
        (CPU, "-O3", "--max-model-len auto"),
        (CPU, "-cc.mode=3", "--max-model-len auto"),
        (CPU, "--no_enforce_eager", "--max-model-len auto"),
    ],
)
def test_vllms_defaults_leave_the_users_choices_alone(tmp_path, hardware, args, expected):
    assert VLLM.default_args(hardware, tmp_path, args.split()) == expected.split()


@pytest.mark.parametrize(
    ("devices", "args", "log", "expected"),
    [
        (1, "", "Loading weights", False),
        (1, "", "Available KV cache memory: 3.5 GiB", True),
        (2, "", "Available KV cache memory: 3.5 GiB", False),
        (1, "", "Auto-fit max_model_len: attention-free model, using derived", True),
        (1, "--kv-cache-memory=5", "", True),
        (1, "--kv-cache-memory-bytes None", "", False),
    ],
)
def test_vllm_needs_its_gpu_to_itself_only_until_it_has_a_cache_size(devices, args, log, expected):
    spec = EngineSpec(names=["m"], model="m", args=args.split(), device_count=devices)
    assert VLLM.has_profiled(spec, log) == expected


ROOM = CacheRoom(
    size_bytes=3 * GIB, max_model_len=8192, is_lowered=False, is_automatic=True, on_gpu=False
)


@pytest.mark.parametrize(
    ("room", "args", "sizes"),
    [
        (ROOM, "", [3 * GIB]),
        (replace(ROOM, is_automatic=False), "", [GIB]),
        (ROOM, "--worker-cls my.Worker", [GIB]),
        (ROOM, "--kv-cache-memory=5", []),
    ],
)
def test_on_a_cpu_vllms_cache_is_that_of_an_automatic_share_or_else_one_gib(room, args, sizes):
    all_args = [*VLLM.cache_args(room, args.split(), {}), *args.split()]
    words = command_line(EngineSpec(names=["m"], model="m", args=all_args), "127.0.0.1", 1)
    assert [int(b) for a, b in pairwise(words) if a == "--kv-cache-memory-bytes"] == sizes


@pytest.mark.parametrize(
    ("block_mib", "args", "expected"),
    [
        (0, "", ""),
        (1, "", ""),
        (2, "", "--max-num-seqs 256"),
        (20, "", "--max-num-seqs 64"),
        (4096, "", "--max-num-seqs 1"),
        (20, "--max_num_seqs 512", ""),
    ],
)
def test_on_a_gpu_a_batch_is_limited_to_the_recurrent_states_that_fit(block_mib, args, expected):
    profile = ModelProfile(cache=CacheShape(state_block_bytes=block_mib * 2**20))
    room = replace(ROOM, profile=profile, on_gpu=True)
    assert VLLM.cache_args(room, args.split(), {}) == expected.split()


def test_kernels_that_need_nvcc_are_off_without_it(tmp_path):
    env = {"CUDA_HOME": str(tmp_path)}
    assert VLLM.default_env(GPU, [], env)["VLLM_USE_DEEP_GEMM"] == "0"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert "VLLM_USE_DEEP_GEMM" not in VLLM.default_env(GPU, [], env)
    assert "VLLM_USE_DEEP_GEMM" not in VLLM.default_env(GPU, [], {"PATH": f"{tmp_path}/bin"})


@pytest.mark.parametrize(
    ("hardware", "args", "env", "threads"),
    [
        (CPU, [], {}, "8"),
        (replace(CPU, cpu_slots=3), [], {}, "2"),
        (replace(CPU, cpu_slots=9), [], {}, "1"),
        (replace(CPU, numa_nodes=2), [], {}, None),
        (CPU, ["-tp", "2"], {}, None),
        (CPU, [], {"VLLM_CPU_OMP_THREADS_BIND": "0-3"}, None),
        (GPU, [], {}, None),
    ],
)
def test_cpu_slots_divide_the_cores_unless_vllm_is_to_bind_them(hardware, args, env, threads):
    assert VLLM.default_env(hardware, args, env).get("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("exit_code", "log", "is_a_crash"),
    [
        (0, "EngineCore encountered a fatal error.", True),
        (-11, "Fatal Python error: Segmentation fault", True),
        (-9, "", False),
        (0, "Shutting down", False),
        (0, "died unexpectedly (exit code: -9)\nEngineCore encountered a fatal error.", False),
        (1, "died unexpectedly (exit code: None)\nEngineCore encountered a fatal error.", False),
        (1, "Fatal Python error: Aborted\ndied unexpectedly (exit code: None)", True),
        (1, "died unexpectedly (exit code: -6)\nEngineCore encountered a fatal error.", True),
    ],
)
def test_a_vllm_that_was_killed_does_not_count_as_crashed(exit_code, log, is_a_crash):
    assert VLLM.has_crashed(exit_code, log) == is_a_crash


def test_files_that_flags_name_are_part_of_the_revision():
    args = ["--chat-template=t.jinja", "--generation-config", "vllm", "--lora-modules", "a=./a"]
    assert VLLM.input_paths([*args, '{"name": "b", "path": "./b"}']) == ["t.jinja", "./a", "./b"]
