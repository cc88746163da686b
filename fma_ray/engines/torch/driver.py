"""The torch engine's driver half, which runs in the launcher."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray.cli_flags import flag_value
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.cpu_defaults import dtype_args, thread_env
from fma_ray.engines.driver import (
    COMMON_FAILURES,
    INFO_PATH,
    CacheRoom,
    EngineClient,
    EngineDriver,
    EngineInfo,
)
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.engines.torch import estimate
from fma_ray.engines.torch.support import USE_VLLM, served_kind
from fma_ray.model_files import checkpoint
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelKind, ModelProfile

# The tests show for each of these that a swap gives what a start does. Some other kinds of model
# change their weights as they run, or derive further tensors from them.
SWAPPABLE_MODEL_TYPES = frozenset(
    {
        *("gemma", "gemma2", "gemma3_text", "glm4_moe", "gpt2", "gpt_neox", "granite", "llama"),
        *("mistral", "mixtral", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe"),
        *("smollm3", "bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta"),
    }
)


class TorchDriver(EngineDriver):
    """The driver for `engine: torch`, which runs on one device and always has a weight image."""

    spans_devices = False
    failures = {  # noqa: RUF012
        r"Unrecognized configuration class": (
            f"the torch engine cannot run its architecture. To serve it, {USE_VLLM}"
        ),
        **COMMON_FAILURES,
    }

    def __init__(self) -> None:
        super().__init__(name="torch", server="fma_ray.engines.torch.server:TorchServer")

    def weight_bytes(self, directory: Path, args: Sequence[str]) -> int:
        return checkpoint.read(directory).bytes_in(flag_value(args, "--dtype"))

    def profile(
        self, summary: ModelSummary, args: Sequence[str], hardware: NodeHardware
    ) -> ModelProfile:
        return estimate.profile(summary, args, hardware)

    def check_model(self, summary: ModelSummary) -> None:
        served_kind(summary)

    def why_no_swap(self, directory: Path, args: Sequence[str]) -> str | None:
        stored = checkpoint.read(directory)
        if stored.is_quantized:
            return "its weights are quantised"
        if stored.has_own_code and "--trust-remote-code" in args:
            return "it runs its own code"
        if stored.model_type not in SWAPPABLE_MODEL_TYPES:
            return f"the torch engine cannot swap models of the type {stored.model_type}"
        return None

    def why_no_adapters(self, args: Sequence[str]) -> str | None:
        return None

    def default_env(
        self, hardware: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        return thread_env(hardware, env)

    def default_args(
        self, hardware: NodeHardware, directory: Path, args: Sequence[str]
    ) -> list[str]:
        return dtype_args(hardware, checkpoint.read(directory), args)

    def cache_args(self, room: CacheRoom, args: Sequence[str], env: Mapping[str, str]) -> list[str]:
        # On a CPU, a share that the config gives says nothing about memory.
        if not (room.size_bytes and (room.is_automatic or room.on_gpu)):
            return []
        # A size in `args` comes later and wins. The engine lowers its context to what either holds.
        return ["--kv-cache-memory-bytes", str(room.size_bytes)]

    def has_profiled(self, spec: EngineSpec, log: str) -> bool:
        return True  # The engine keeps to its fraction of the GPU, and never measures free memory.

    def has_metrics(self, args: Sequence[str]) -> bool:
        return True

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        fields = await client.command(INFO_PATH)
        return EngineInfo(kind=ModelKind(fields.pop("kind")), **fields)
