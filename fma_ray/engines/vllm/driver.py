"""The launcher's side of vLLM."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import (
    INFO_PATH,
    EngineClient,
    EngineDriver,
    EngineInfo,
    RequestedShare,
)
from fma_ray.engines.machine import NodeHardware, dtype_args, thread_env
from fma_ray.engines.vllm import flags
from fma_ray.errors import FmaError
from fma_ray.model_files import checkpoint
from fma_ray.protocol.engine_http import KEEP_ALIVE_S

OWNED_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",  # Opens /sleep and /wake_up; the gate guards them.
    "VLLM_API_KEY": "",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_S),
}
# No engine spans nodes, so its processes find each other on loopback.
LOCAL_ENV = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# The cache is in GiB. Unset, each engine would take nearly all of the machine's memory.
CPU_ENV = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1"}

DISTURBED_TEXT = "Error in memory profiling"
CACHE_SIZE_TEXT = "Available KV cache memory: "
# With the extensible cache, the first figure is only a bound, and a second one follows.
_CACHE_SIZE = re.compile(rf"(?:{CACHE_SIZE_TEXT}|KV cache blocks \()(\d+\.?\d*) GiB(?! physical)")
# With these, a GPU may hold much less than the files do.
_SHRINKING = re.compile(r"quant|offload|load-format|hf-overrides|language-model-only")
_THREAD_SETTINGS = {"VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU"}
# The stock sleep of release 0.32 pins each block rounded up to a power of two.
_STOCK_BACKUP_FACTOR = 2
# What vLLM prints when a model does not start, and what that means.
FAILURES = {
    "error: unrecognized arguments": "vLLM does not know one of its flags",
    "error: argument ": "vLLM refuses the value of one of its flags",
    "User-specified max_model_len": "its --max-model-len is more than the model allows",
    "No available memory for the cache": "its share of memory leaves no room for a KV cache",
    "To serve at least one request": "its KV cache is too small for its --max-model-len",
    "is less than desired": "its device has less free memory than its share",
    "are not supported for now": "vLLM does not know its architecture",
    "Cannot find any model weights": "its folder has no weights",
    "weights were not initialized from": "its weight files lack some of its tensors",
    "Invalid repository ID or local directory": "its folder has no config.json",
}
# The API server exits in the same way whatever has ended its engine core, so only the log tells.
CRASH_TEXT = "EngineCore encountered a fatal error"
_CRASH = re.compile(f"{CRASH_TEXT}|Fatal Python error|Segfault encountered")
# vLLM prints None when it sees a worker's pipe close before the kernel has the exit code.
_WORKER_KILLED = re.compile(r"died unexpectedly \(exit code: (-9|-15|None)\)")
_INPUT_FLAGS = {"--chat-template", "--tokenizer", "--generation-config", "--hf-config-path"}


class VllmDriver(EngineDriver):
    owned_env = OWNED_ENV
    failures = FAILURES | dict(EngineDriver.failures)

    def __init__(self) -> None:
        super().__init__("vllm", "fma_ray.engines.vllm.server:VllmServer")

    def check_args(self, args: Sequence[str]) -> None:
        if owned := sorted(filter(flags.is_owned, set(map(flag_name, args)))):
            raise ValueError(flags.why_owned(owned))
        memory = flag_value(args, flags.MEMORY_FLAG)
        if memory is not None and not re.fullmatch(r"0?\.\d*[1-9]\d*|1(\.0*)?", memory):
            raise ValueError(f"should give {flags.MEMORY_FLAG} a number above 0 and at most 1")

    def requested_share(self, args: Sequence[str]) -> RequestedShare:
        fraction = Fraction(flag_value(args, flags.MEMORY_FLAG) or 1)
        return RequestedShare(
            devices=flags.devices_named(args), fraction=fraction if fraction < 1 else None
        )

    def weight_bytes(self, folder: Path, args: Sequence[str]) -> int:
        if any(_SHRINKING.search(flag_name(arg)) or arg.startswith("-q") for arg in args):
            return 0
        dtype = flag_value(args, "--dtype") or "auto"  # Which loads 32-bit weights as 16-bit ones.
        return checkpoint.read(folder).bytes_in("bfloat16" if dtype == "auto" else dtype)

    def input_paths(self, args: Sequence[str]) -> list[str]:
        paths = []
        for flag in flags.parse(args)[1]:
            if flag.name in _INPUT_FLAGS:
                paths += flag.values
            elif flag.name == "--lora-modules":
                paths += map(_adapter_path, flag.values)
        return [path for path in paths if path not in ("", "auto", "vllm")]  # Those are keywords.

    def default_env(
        self, machine: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        # Importing the CUDA wheel would start two more interpreters, of 650 MB each.
        defaults = LOCAL_ENV | {"HUMMING_DISABLE_PARALLEL_BUILD": "1"}
        defaults["PYTHONFAULTHANDLER"] = "1"  # So that a crash in native code shows in the log.
        if machine.on_gpu:
            # Both compile kernels with CUDA's toolkit, and vLLM picks them even without one.
            off = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
            return defaults if _has_nvcc(env) else defaults | off
        # vLLM gives its worker a process of its own in order to bind it to a NUMA node, and keeps
        # a core free to poll it. Where there is nothing to bind, the engine core runs the model.
        is_spread = machine.numa_nodes > 1 or (flags.devices_named(args) or 1) > 1
        if is_spread or _THREAD_SETTINGS & env.keys():
            return defaults | CPU_ENV
        in_core = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        return defaults | CPU_ENV | thread_env(machine, env) | in_core

    def default_args(self, machine: NodeHardware, folder: Path, args: Sequence[str]) -> list[str]:
        defaults = dtype_args(machine, checkpoint.read(folder), args)
        if not flags.is_given(args, "--max-model-len"):
            defaults += ["--max-model-len", "auto"]  # The longest that fits, rather than a failure.
        if not (machine.on_gpu or flags.chooses_compilation(args)):
            defaults += ["--enforce-eager"]  # On a CPU, compiling takes minutes and a C++ compiler.
        return defaults

    def was_disturbed(self, log: str) -> bool:
        return DISTURBED_TEXT in log

    def measured_args(self, args: Sequence[str], log: str) -> list[str]:
        sizes_gib = [float(size) for size in _CACHE_SIZE.findall(log)]
        size = int((min(sizes_gib, default=0) - 0.01) * 2**30)  # It was rounded.
        if size <= 0 or flags.is_given(args, flags.MEASURING_FLAG):
            return []
        return [flags.CACHE_SIZE_FLAG, str(size)]

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        reply = await client.command(INFO_PATH)
        if why := reply["why_no_image"]:
            return EngineInfo(
                backup_bytes=weight_bytes * _STOCK_BACKUP_FACTOR if spec.device == "cuda" else 0,
                forked=reply["forked"],
                notes=[f"has no image of its weights, and uses vLLM's own sleep, because {why}"],
            )
        return EngineInfo(image_bytes=reply["image_bytes"], forked=reply["forked"])

    async def sleep(self, client: EngineClient) -> None:
        # The gate has drained, so what is left was cut off, and vLLM would otherwise finish it.
        # Never vLLM's level 2: its reload fails with most loaders, and misses the sampler's state.
        await client.command("/sleep?level=1&mode=abort")

    async def wake(self, client: EngineClient) -> None:
        if (await client.command("/wake_up")).get("status", "awake") != "awake":
            raise FmaError("engine_failed", "it says that it is still asleep")

    def has_crashed(self, exit_code: int, log: str) -> bool:
        # The core fails after its worker is killed, so only a crash before that counts. A worker
        # that crashes by itself prints its traceback first.
        before_any_kill = _WORKER_KILLED.split(log, maxsplit=1)[0]
        return super().has_crashed(exit_code, log) and bool(_CRASH.search(before_any_kill))


def _adapter_path(module: str) -> str:
    """Return the path in a value of --lora-modules, which is NAME=PATH or a JSON object."""
    try:
        return str(json.loads(module)["path"])
    except (ValueError, KeyError, TypeError):
        return module.partition("=")[2]


def _has_nvcc(env: Mapping[str, str]) -> bool:
    """Look where DeepGEMM and FlashInfer do."""
    home = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    path = f"{home}/bin" if home else f"{env.get('PATH', '')}:/usr/local/cuda/bin"
    return shutil.which("nvcc", path=path) is not None
