"""vLLM's driver half, which runs in the launcher and never imports vLLM.

It learns some things only from vLLM's log. A test checks that the texts that it looks for are in
the source of the installed vLLM.
"""

import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.cpu_defaults import thread_env
from fma_ray.engines.driver import (
    COMMON_FAILURES,
    INFO_PATH,
    CacheRoom,
    EngineClient,
    EngineDriver,
    EngineInfo,
    RequestedShare,
)
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.engines.vllm import estimate, flags, lora_flags, swap_rules
from fma_ray.engines.vllm.model_options import ModelOptions
from fma_ray.errors import FmaError
from fma_ray.model_files import checkpoint
from fma_ray.model_files.summary import ModelSummary
from fma_ray.model_files.summary import read as read_summary
from fma_ray.protocol.engine_http import KEEP_ALIVE_S, SLEEP_PATH, WAKE_PATH
from fma_ray.protocol.profile import ModelProfile

# Variables

OWNED_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",  # vLLM has sleep routes only in this mode. The gate guards them.
    "VLLM_API_KEY": "",  # The gate does the authentication.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_S),
}
# These keep vLLM off the network. No engine spans nodes, so its processes can meet on loopback.
LOCAL_ENV = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CPU_ENV = {"VLLM_TARGET_DEVICE": "cpu"}
CPU_CACHE_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"  # It is in GiB, and overrides the flag.
_COMMON_ENV = LOCAL_ENV | {
    # Without this, importing vLLM's CUDA wheel starts two more interpreters, of 650 MB each.
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
    "PYTHONFAULTHANDLER": "1",  # This makes a crash in native code show in the log.
}
# DeepGEMM and FlashInfer compile kernels with nvcc, and vLLM chooses them even if there is none.
_NO_NVCC_ENV = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
# A user who sets one of these wants vLLM to bind its threads to cores.
_THREAD_BINDING_VARIABLES = {"VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU"}

# Texts in vLLM's log

DISTURBED_TEXT = "Error in memory profiling"
CACHE_SIZE_TEXT = "Available KV cache memory: "
NO_CACHE_TEXT = "Auto-fit max_model_len: attention-free model"  # Only with --max-model-len auto.
# With the extensible cache, the first size is only an upper bound, and a second size follows.
_CACHE_SIZE = re.compile(rf"(?:{CACHE_SIZE_TEXT}|KV cache blocks \()(-?\d+\.?\d*) GiB(?! physical)")
_CACHE_SIZE_ROUNDING_GIB = 0.01  # The log rounds the size, so it may be too high by up to this.
# The API server exits in the same way whatever has ended its engine core, so only the log tells.
CRASH_TEXT = "EngineCore encountered a fatal error"
_CRASH = re.compile(f"{CRASH_TEXT}|Fatal Python error|Segfault encountered")
# vLLM prints None when it sees a worker's pipe close before the kernel has the exit code.
_WORKER_KILLED = re.compile(r"died unexpectedly \(exit code: (-9|-15|None)\)")
# What vLLM prints when a model does not start, and what that means.
_NO_ROOM_FAILURES = {
    "No available memory for the cache": "its share of memory leaves no room for a KV cache",
    "Cannot auto-fit max_model_len": "its share of memory leaves no room for a KV cache",
    "To serve at least one request": "its KV cache is too small for its --max-model-len",
    "exceeds available Mamba cache": "its KV cache is too small for its --max-num-seqs",
}
FAILURES = _NO_ROOM_FAILURES | {
    "error: unrecognized arguments": "vLLM does not know one of its flags",
    "error: argument ": "vLLM refuses the value of one of its flags",
    "User-specified max_model_len": "its --max-model-len is more than the model allows",
    "is less than desired": "its device has less free memory than its share",
    "is less than requested memory for kv": "its node has less free memory than its KV cache needs",
    "are not supported for now": "vLLM does not know its architecture",
    "does not support LoRA yet": "vLLM cannot serve adapters for its architecture",
    "Cannot find any model weights": "its directory has no weights",
    "weights were not initialized from": "its weight files lack some of its tensors",
    "Invalid repository ID or local directory": "its directory has no config.json",
}

# Flags

# With one of these flags, the weights may take much less GPU memory than their files suggest.
_SHRINKING_FLAG = re.compile(r"quant|offload|load-format|hf-overrides|language-model-only")
_PATH_FLAGS = {"--chat-template", "--tokenizer", "--generation-config", "--hf-config-path"}
_NOT_PATHS = ("", "auto", "vllm")  # As values of those flags, these are keywords.
_FRACTION_ABOVE_ZERO = re.compile(r"0?\.\d*[1-9]\d*|1(\.0*)?")

# vLLM's default for --max-num-seqs is one of these, depending on the size of the GPU.
_SMALL_BATCH, _LARGE_BATCH = 256, 1024

# vLLM 0.32's own sleep copies each block to pinned memory, rounded up to a power of two. So the
# copy may take up to this many times the size of the weights.
_STOCK_BACKUP_FACTOR = 2


class VllmDriver(EngineDriver):
    """The driver for `engine: vllm`."""

    owned_env = OWNED_ENV
    failures = FAILURES | COMMON_FAILURES

    def __init__(self) -> None:
        super().__init__(name="vllm", server="fma_ray.engines.vllm.server:VllmServer")

    def check_args(self, args: Sequence[str]) -> None:
        owned = sorted(name for name in set(map(flag_name, args)) if flags.is_owned(name))
        if owned:
            raise ValueError(flags.owned_flags_error(owned))
        fraction = flag_value(args, flags.MEMORY_FLAG)
        if fraction is not None and not _FRACTION_ABOVE_ZERO.fullmatch(fraction):
            raise ValueError(f"should give {flags.MEMORY_FLAG} a number above 0 and at most 1")

    def requested_share(self, args: Sequence[str]) -> RequestedShare:
        fraction = Fraction(flag_value(args, flags.MEMORY_FLAG) or 1)
        return RequestedShare(
            devices=flags.parallel_device_count(args), fraction=fraction if fraction < 1 else None
        )

    def weight_bytes(self, directory: Path, args: Sequence[str]) -> int:
        # -q is the short form of --quantization.
        if any(_SHRINKING_FLAG.search(flag_name(word)) or word.startswith("-q") for word in args):
            return 0
        dtype = flag_value(args, "--dtype") or "auto"
        # With `auto`, vLLM loads 32-bit weights as 16-bit ones.
        return checkpoint.read(directory).bytes_in("bfloat16" if dtype == "auto" else dtype)

    def profile(
        self, summary: ModelSummary, args: Sequence[str], hardware: NodeHardware
    ) -> ModelProfile:
        return estimate.profile(summary, args, hardware)

    def input_paths(self, args: Sequence[str]) -> list[str]:
        _, given_flags = flags.parse(args)
        paths = [path for flag in given_flags if flag.name in _PATH_FLAGS for path in flag.values]
        paths += lora_flags.lora_modules(args).values()
        return [path for path in paths if path not in _NOT_PATHS]

    def why_no_swap(self, directory: Path, args: Sequence[str]) -> str | None:
        return swap_rules.why_model_cannot_swap(directory, args)

    def why_no_adapters(self, args: Sequence[str]) -> str | None:
        return lora_flags.why_no_adapters(args)

    def lora_rank(self, args: Sequence[str], highest_rank: int) -> int:
        return lora_flags.rank_to_start_with(args, highest_rank)

    def lora_args(self, args: Sequence[str], lora_rank: int) -> list[str]:
        return lora_flags.args_for_rank(args, lora_rank)

    def default_env(
        self, hardware: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        if hardware.on_gpu:
            return _COMMON_ENV | ({} if _has_nvcc(env) else _NO_NVCC_ENV)
        # vLLM gives its worker a process of its own in order to bind it to a NUMA node, and keeps
        # a core free to poll it. Where there is nothing to bind, the engine core runs the model.
        needs_binding = hardware.numa_nodes > 1 or (flags.parallel_device_count(args) or 1) > 1
        if needs_binding or _THREAD_BINDING_VARIABLES & env.keys():
            return _COMMON_ENV | CPU_ENV
        no_worker_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        return _COMMON_ENV | CPU_ENV | thread_env(hardware, env) | no_worker_process

    def default_args(
        self, hardware: NodeHardware, directory: Path, args: Sequence[str]
    ) -> list[str]:
        defaults = estimate.default_dtype_args(read_summary(directory), args, hardware)
        if not flags.is_given(args, "--max-model-len"):
            # vLLM then takes the longest context that fits, where it would otherwise fail.
            defaults += ["--max-model-len", "auto"]
        if not (hardware.on_gpu or flags.chooses_compilation(args)):
            # On a CPU, compiling takes minutes and needs a C++ compiler.
            defaults += ["--enforce-eager"]
        return defaults

    def cache_args(self, room: CacheRoom, args: Sequence[str], env: Mapping[str, str]) -> list[str]:
        if not (room.is_automatic and room.size_bytes):
            return []
        if room.on_gpu:  # There vLLM measures the room by itself.
            return _batch_args(room, args)
        is_chosen = CPU_CACHE_VARIABLE in env or flags.is_given(args, flags.CACHE_SIZE_FLAG)
        # Any other worker than fma-ray's holds all of its cache, even while it sleeps.
        has_other_worker = flags.is_given(args, flags.WORKER_FLAG)
        if is_chosen or has_other_worker:
            return []
        return [flags.CACHE_SIZE_FLAG, str(room.size_bytes)]

    def was_disturbed(self, log: str) -> bool:
        return DISTURBED_TEXT in log

    def has_profiled(self, spec: EngineSpec, log: str) -> bool:
        # vLLM charges itself with every change in the GPU's free memory, from before it loads the
        # weights until it logs the size of its KV cache. It measures nothing if it is given that
        # size, or if the model has no cache, like most embedders.
        given_size = ModelOptions(spec.args).text(flags.CACHE_SIZE_FLAG, "0")
        if given_size not in ("0", "None") or NO_CACHE_TEXT in log:
            return True
        # Only the first worker logs its size, and an extensible cache is measured a second time.
        is_extensible = flags.is_given(spec.args, flags.EXTENSIBLE_CACHE_FLAG)
        return spec.device_count == 1 and not is_extensible and CACHE_SIZE_TEXT in log

    def measured_args(self, args: Sequence[str], log: str) -> list[str]:
        size_bytes = _smallest_cache_bytes(log) or 0
        if size_bytes <= 0 or flags.is_given(args, flags.EXTENSIBLE_CACHE_FLAG):
            return []
        return [flags.CACHE_SIZE_FLAG, str(size_bytes)]

    def measured_cache_bytes(self, log: str) -> int | None:
        return _smallest_cache_bytes(log)

    def lacked_memory(self, log: str) -> bool:
        return super().lacked_memory(log) or any(text in log for text in _NO_ROOM_FAILURES)

    def has_metrics(self, args: Sequence[str]) -> bool:
        return True

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        info = await client.command(INFO_PATH)
        notes = []
        if reason := info["why_no_image"]:
            notes += [f"has no image of its weights, and uses vLLM's own sleep, because {reason}"]
        if reason := info["why_no_pause"]:
            notes += [f"cannot pause its requests, so a switch waits for them, because {reason}"]
        described = EngineInfo(
            forked=info["forked"],
            notes=notes,
            kind=info["kind"],
            max_model_len=info["max_model_len"],
        )
        if not info["why_no_image"]:
            can_swap = not info["why_no_swap"]
            return replace(described, image_bytes=info["image_bytes"], can_swap=can_swap)
        backup_bytes = weight_bytes * _STOCK_BACKUP_FACTOR if spec.device == "cuda" else 0
        return replace(described, backup_bytes=backup_bytes)

    async def sleep(self, client: EngineClient) -> None:
        # If requests are paused, `VllmGate` answers this itself, and keeps them. Otherwise any
        # request that vLLM still has was cut off, and with mode=abort vLLM does not finish it.
        # vLLM's level 2 is never used: its reload of the weights fails with most loaders, and does
        # not restore the sampler's state.
        await client.command(f"{SLEEP_PATH}?level=1&mode=abort")

    async def wake(self, client: EngineClient) -> None:
        response = await client.command(WAKE_PATH)
        if response.get("status", "awake") != "awake":
            raise FmaError("engine_failed", "vLLM reports that it is still asleep")

    def has_crashed(self, exit_code: int, log: str) -> bool:
        # The engine core also fails after its worker is killed, so only a crash before such a kill
        # counts. A worker that crashes by itself prints its traceback first.
        log_before_kill = _WORKER_KILLED.split(log, maxsplit=1)[0]
        return super().has_crashed(exit_code, log) and bool(_CRASH.search(log_before_kill))


def _batch_args(room: CacheRoom, args: Sequence[str]) -> list[str]:
    """Return the flag that limits a batch to the recurrent states that the cache can hold.

    With CUDA graphs, vLLM refuses to start such a model unless it has a block for each sequence.
    """
    shape = room.profile.cache
    block_bytes = shape.state_block_bytes // min(room.devices, shape.max_split)
    if not block_bytes or flags.is_given(args, flags.BATCH_FLAG):
        return []
    # A running sequence takes at least two blocks, so a larger batch could not be filled anyway.
    sequences = max(room.size_bytes // block_bytes // 2, 1)
    if sequences >= _LARGE_BATCH:
        return []
    return [flags.BATCH_FLAG, str(min(_SMALL_BATCH, 2 ** (sequences.bit_length() - 1)))]


def _smallest_cache_bytes(log: str) -> int | None:
    """Return the least room for a KV cache that vLLM has logged, or None if it has logged none."""
    sizes_gib = [float(size) for size in _CACHE_SIZE.findall(log)]
    return int((min(sizes_gib) - _CACHE_SIZE_ROUNDING_GIB) * 2**30) if sizes_gib else None


def _has_nvcc(env: Mapping[str, str]) -> bool:
    """Return whether CUDA's compiler is in the places where DeepGEMM and FlashInfer look for it."""
    cuda_home = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    path = f"{cuda_home}/bin" if cuda_home else f"{env.get('PATH', '')}:/usr/local/cuda/bin"
    return shutil.which("nvcc", path=path) is not None
