"""The llama.cpp engine's driver half, which runs in the launcher and chooses the flags."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.command.driver import CommandDriver
from fma_ray.engines.cpu_defaults import thread_env
from fma_ray.engines.driver import CacheRoom, EngineClient, EngineInfo
from fma_ray.engines.llama_cpp import estimate, flags
from fma_ray.engines.llama_cpp.kv_cache import PADDING_TOKENS
from fma_ray.engines.llama_cpp.network import Network
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.model_files import gguf_files
from fma_ray.model_files.gguf_files import GgufModel
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelKind, ModelProfile

_OUT_OF_MEMORY = r"(?i)out of memory|(unable|failed) to allocate"
# What llama-server prints when a model does not start, and what that means.
FAILURES = {
    r"error: invalid argument|error while handling": "llama-server refuses one of its flags",
    r"unknown (model architecture|pre-tokenizer type)": (
        "llama-server does not know its architecture or its tokenizer. Install a newer llama.cpp"
    ),
    _OUT_OF_MEMORY: "it ran out of memory",
    r"failed to load multimodal model": (
        "its vision projector cannot be loaded. Add --no-mmproj to its args, or name another with "
        "--mmproj"
    ),
    r"failed to load lora adapter": "the adapter in its --lora cannot be loaded",
    r"chat template (is not supported|parsing error)|failed to initialize chat template": (
        "llama-server cannot parse its chat template. Give another with --chat-template-file"
    ),
    r"error loading model": "its GGUF file is damaged, or is of a kind that llama.cpp cannot load",
}


class LlamaCppDriver(CommandDriver):
    """The driver for llama-server. Unlike with a user's command, the model's header tells much."""

    failures: Mapping[str, str] = {**FAILURES, **CommandDriver.failures}

    def __init__(self) -> None:
        super().__init__(name="llama.cpp", server="fma_ray.engines.llama_cpp.server:LlamaCppServer")

    def check_args(self, args: Sequence[str]) -> None:
        for reason, refused in flags.REFUSED.items():
            for word in args:
                if flags.spelling_of(word) in refused:
                    raise ValueError(f"cannot hold {flags.spelling_of(word)}, because {reason}")

    def profile(
        self, summary: ModelSummary, args: Sequence[str], hardware: NodeHardware
    ) -> ModelProfile:
        if summary.gguf is None:
            return ModelProfile()
        return estimate.profile(summary.gguf, args, on_gpu=hardware.on_gpu)

    def input_paths(self, args: Sequence[str]) -> list[str]:
        return flags.paths(args, flags.INPUT_FILES)

    def why_no_adapters(self, args: Sequence[str]) -> str | None:
        return "llama-server takes adapters only as GGUF files, with --lora in `args`"

    def default_env(
        self, hardware: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        if hardware.on_gpu:
            return {}
        # Otherwise it copies up to 8 GiB of idle slots' caches, for which its share has no room.
        # An older build would refuse the flag for this, but ignores the variable.
        defaults = {"LLAMA_ARG_CACHE_RAM": "0"}
        if "OMP_WAIT_POLICY" not in env:
            # conda-forge's build has LLVM's OpenMP, whose threads otherwise spin for 200 ms.
            defaults["KMP_BLOCKTIME"] = "1"
        return thread_env(hardware, env) | defaults

    def default_args(
        self, hardware: NodeHardware, directory: Path, args: Sequence[str]
    ) -> list[str]:
        defaults = []
        if not hardware.on_gpu:
            # A build with Vulkan ignores CUDA_VISIBLE_DEVICES, and would take any GPU.
            defaults += flags.unless_given(args, flags.DEVICE, "none")
            threads = max(1, hardware.cores // hardware.cpu_slots)
            defaults += flags.unless_given(args, flags.THREADS, threads)
            # On a CPU it takes as long as a token, and the request that is waiting gains nothing.
            defaults += flags.unless_given(args, flags.WARM_UP)
        if gguf_files.wants_projector(args) and (projector := gguf_files.projector_of(directory)):
            defaults += [flags.PROJECTOR[0], str(projector)]
        model = gguf_files.describe(directory)
        return defaults + (_pooling_args(model, args) if model else [])

    def cache_args(self, room: CacheRoom, args: Sequence[str], env: Mapping[str, str]) -> list[str]:
        context = room.max_model_len or 0
        if room.is_lowered:
            context = max(context - context % PADDING_TOKENS, PADDING_TOKENS)
        sized = flags.unless_given(args, flags.CONTEXT, context * flags.cache_count(args))
        if room.on_gpu and not flags.is_given(args, flags.GPU_LAYERS):
            sized += [flags.GPU_LAYERS[0], str(_gpu_layers(room, context))]
        return sized

    def lacked_memory(self, log: str) -> bool:
        return bool(re.search(_OUT_OF_MEMORY, log))

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        # The engine accepts its first connection once its server is healthy, so this waits for it.
        _, slots = await client.get("/slots")
        context = re.search(r'"n_ctx":(\d+)', slots)
        return EngineInfo(
            kind=estimate.kind_by_flags(spec.args),
            max_model_len=int(context[1]) if context else None,
            notes=await _layer_notes(spec),
        )


def _pooling_args(model: GgufModel, args: Sequence[str]) -> list[str]:
    """Return the flags without which llama-server would treat an embedder as a chat model."""
    kind, network = estimate.kind_of(model, args), Network(model.metadata)
    if kind is ModelKind.GENERATE:
        return []
    defaults = flags.unless_given(args, flags.RERANK if kind is ModelKind.RERANK else flags.EMBED)
    if kind is ModelKind.EMBED and not estimate.pooling_of(network):
        defaults += flags.unless_given(
            args, flags.POOLING, "mean" if network.is_encoder else "last"
        )
    # By default it refuses any text of over 512 tokens.
    size = estimate.micro_batch_of(model, [*defaults, *args])
    defaults += flags.unless_given(args, flags.MICRO_BATCH, size)
    return defaults + flags.unless_given(args, flags.BATCH, size)


def _gpu_layers(room: CacheRoom, context: int) -> int:
    """Return how many layers fit the share, each with its part of the weights and of the cache."""
    cache_bytes = room.profile.cache.sequence_bytes(context, room.devices)
    if cache_bytes <= room.spare_bytes:
        return flags.ALL_LAYERS
    weight_bytes = room.profile.weight_bytes // room.devices
    layers = room.profile.cache.max_split
    return layers * max(0, weight_bytes + room.spare_bytes) // (weight_bytes + cache_bytes)


async def _layer_notes(spec: EngineSpec) -> list[str]:
    """Say so if a model on a GPU computes some of its layers on the CPU."""
    if spec.device != "cuda" or flags.number(spec.args, flags.GPU_LAYERS) in (
        None,
        flags.ALL_LAYERS,
    ):
        return []
    model = await asyncio.to_thread(gguf_files.describe, Path(spec.model))
    network = Network(model.metadata if model else {})
    left_out = estimate.layers_left_out(network, spec.args)
    note = f"runs {left_out} of its {network.layers} layers on the CPU, which is slower"
    return [note] if left_out else []
