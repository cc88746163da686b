"""The flags and variables that each driver chooses, and the sizes that it foresees."""

import json
import struct
from dataclasses import replace

import pytest

from fma_ray import EngineSpec, FmaError, devices
from fma_ray.engines.machine import NodeHardware
from fma_ray.engines.registry import TORCH, VLLM, driver_for
from fma_ray.engines.torch import TorchServer
from fma_ray.engines.vllm.server import command_line
from fma_ray.launcher import node

GIB = 2**30
CPU = NodeHardware(
    on_gpu=False, memory_bytes=24 * GIB, cores=8, cpu_slots=1, numa_nodes=1, has_bfloat16=False
)
GPU = replace(CPU, on_gpu=True)


def checkpoint(folder, stored="BF16", gib=1, **config):
    """The file is sparse, and takes no room on the disk."""
    tensors = {"bias": ("F32", 8), "weight": (stored, gib * GIB)}
    header = {name: {"dtype": d, "data_offsets": [0, size]} for name, (d, size) in tensors.items()}
    text = json.dumps({"__metadata__": {}, **header}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(gib * GIB)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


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
def test_weights_are_sized_as_their_engine_loads_them(tmp_path, engine, stored, config, args, gib):
    folder = checkpoint(tmp_path, stored, 2, **config)
    assert driver_for(engine).weight_bytes(folder, args.split()) == gib * GIB


@pytest.mark.parametrize("config", ["", "[]", '{"text_config": 1}', '{"dtype": ["a"]}', "\0"])
def test_unreadable_files_count_at_their_size(tmp_path, config):
    (tmp_path / "model.safetensors").write_bytes(b"\xff" * 100)
    (tmp_path / "config.json").write_text(config)
    assert VLLM.weight_bytes(tmp_path, []) == 100


@pytest.mark.parametrize(
    ("machine", "files", "args", "is_widened"),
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
def test_float32_is_chosen_where_it_is_faster_and_fits(tmp_path, machine, files, args, is_widened):
    folder = checkpoint(tmp_path, **files)
    for driver in (VLLM, TORCH):
        assert ("float32" in driver.default_args(machine, folder, args)) == is_widened


@pytest.mark.parametrize(
    ("machine", "args", "expected"),
    [
        (GPU, "", "--max-model-len auto"),
        (GPU, "--max_model_len=8", ""),
        (CPU, "", "--max-model-len auto --enforce-eager"),
        *(
            (CPU, flag, "--max-model-len auto")
            for flag in ("-O3", "-cc.mode=3", "--no_enforce_eager")
        ),
    ],
)
def test_vllms_defaults_leave_the_users_choices_alone(tmp_path, machine, args, expected):
    assert VLLM.default_args(machine, tmp_path, args.split()) == expected.split()


def test_kernels_that_need_nvcc_are_off_without_it(tmp_path):
    env = {"CUDA_HOME": str(tmp_path)}
    assert VLLM.default_env(GPU, [], env)["VLLM_USE_DEEP_GEMM"] == "0"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert "VLLM_USE_DEEP_GEMM" not in VLLM.default_env(GPU, [], env)
    assert "VLLM_USE_DEEP_GEMM" not in VLLM.default_env(GPU, [], {"PATH": f"{tmp_path}/bin"})


@pytest.mark.parametrize(
    ("machine", "args", "env", "threads"),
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
def test_cpu_slots_divide_the_cores_unless_vllm_is_to_bind_them(machine, args, env, threads):
    assert VLLM.default_env(machine, args, env).get("OMP_NUM_THREADS") == threads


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
def test_a_vllm_that_somebody_killed_has_not_crashed(exit_code, log, is_a_crash):
    assert VLLM.has_crashed(exit_code, log) == is_a_crash


def test_files_that_flags_name_are_a_part_of_the_revision():
    args = ["--chat-template=t.jinja", "--generation-config", "vllm", "--lora-modules", "a=./a"]
    assert VLLM.input_paths([*args, '{"name": "b", "path": "./b"}']) == ["t.jinja", "./a", "./b"]


def test_a_containers_quota_limits_the_cores(tmp_path):
    for name, text in {"proc/cpuinfo": "flags: amx_bf16", "sys/fs/cgroup/cpu.max": "5 10"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    machine = node.describe(devices.cpu_slots(1, "test"), tmp_path)
    assert (machine.cores, machine.has_bfloat16) == (1, True)


def test_a_folder_in_memory_is_no_disk():
    assert node.free_disk_bytes(node.image_folder({"XDG_CACHE_HOME": "/dev/shm/new"})) == 0


def test_an_adapters_folder_is_named_as_such(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FmaError, match="holds a LoRA adapter"):
        TorchServer.fetch(str(tmp_path), [], print)


def test_vllm_gets_the_home_folder_for_a_tilde_that_begins_a_path(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    args = ["--chat-template", "~/t", "--tokenizer=~/k", "--lora-modules", "a=~/a", "b=/b~/", "~"]
    line = command_line(EngineSpec(names=["a"], model="/m", args=args), "127.0.0.1", 1)
    assert " ".join(line[: len(args)]) == (
        "--chat-template /home/me/t --tokenizer=/home/me/k --lora-modules a=/home/me/a b=/b~/ ~"
    )
