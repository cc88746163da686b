"""Works out how vLLM will run a model: from its flags, and else from vLLM's own defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.engines.vllm import lora_flags
from fma_ray.engines.vllm.model_options import ModelOptions
from fma_ray.model_files.checkpoint import BYTES_PER_VALUE
from fma_ray.model_files.network_settings import NetworkSettings
from fma_ray.model_files.network_shape import NetworkShape
from fma_ray.model_files.summary import POOLING_FILE, ModelSummary
from fma_ray.protocol.profile import ModelKind, ModelProfile

# From this size of GPU on, vLLM batches this many tokens and sequences by default.
_BATCH_DEFAULTS = ((160 * 2**30, 16384, 1024), (70 * 2**30, 8192, 1024), (0, 2048, 256))
_CPU_BATCH_DEFAULTS = (2048, 128)
_GPU_BLOCK_TOKENS, _CPU_BLOCK_TOKENS = 16, 128


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How vLLM will run a model, once its defaults and the model's flags are applied."""

    on_gpu: bool
    dtype: str  # Of its weights and its activations.
    quantization: str  # The method that a flag names, or an empty string.
    cache_value_bytes: int
    block_tokens: int
    uses_windows: bool  # Otherwise a windowed layer gets as much cache as a full one.
    context: int
    batch_tokens: int
    sampled_tokens: int  # In one step. It is 0 for a model that generates nothing.
    has_cuda_graphs: bool
    encodes_images: bool
    encodes_audio: bool
    lora_ranks: int  # The ranks of all of its adapter slots together.

    @property
    def value_bytes(self) -> int:
        return BYTES_PER_VALUE[self.dtype]

    @property
    def tokens_in_flight(self) -> int:
        """On a GPU, the scheduler prepares one batch while another runs."""
        return self.batch_tokens * (2 if self.on_gpu else 1)


def settings_for(
    known: ModelProfile,
    summary: ModelSummary,
    network: NetworkShape,
    options: ModelOptions,
    hardware: NodeHardware,
) -> RunSettings:
    """Return how vLLM runs a model whose kind and context are `known`."""
    # With `auto`, vLLM loads 32-bit weights as 16-bit ones.
    dtype = options.text("--dtype").replace("auto", "bfloat16")
    if dtype not in BYTES_PER_VALUE:
        raise ValueError(f"{dtype} is not a type that vLLM loads")
    config, context = summary.settings(), known.max_model_len or 0
    tokens, sequences = _batch_defaults(hardware, options)
    if not network.has_cache or not _has_chunked_prefill(summary, options):
        tokens = max(tokens, context)
    tokens = options.size("--max-num-batched-tokens") or tokens
    sequences = options.size("--max-num-seqs") or min(sequences, tokens)
    drafts = NetworkSettings(options.json("--speculative-config"))
    drafted = drafts.number("num_speculative_tokens", options.size("--spec-tokens"))
    samples = known.kind in (ModelKind.GENERATE, ModelKind.TRANSCRIBE, None)
    is_text_only = options.is_on("--language-model-only")
    block_tokens = _GPU_BLOCK_TOKENS if hardware.on_gpu else _CPU_BLOCK_TOKENS
    window_switches = ("--disable-sliding-window", "--disable-hybrid-kv-cache-manager")
    return RunSettings(
        on_gpu=hardware.on_gpu,
        dtype=dtype,
        quantization=options.text("--quantization", "None").replace("None", ""),
        cache_value_bytes=_cache_value_bytes(options, BYTES_PER_VALUE[dtype]),
        block_tokens=options.size("--block-size") or block_tokens,
        uses_windows=not (
            any(map(options.is_on, window_switches)) or options.has("--kv-transfer-config")
        ),
        context=context,
        batch_tokens=tokens,
        sampled_tokens=sequences * (1 + drafted) if samples else 0,
        has_cuda_graphs=hardware.on_gpu and not options.is_on("--enforce-eager"),
        encodes_images=_has_part(config, "vision_config") and not is_text_only,
        encodes_audio=_has_part(config, "audio_config") and not is_text_only,
        lora_ranks=_lora_ranks(options.args),
    )


def _batch_defaults(hardware: NodeHardware, options: ModelOptions) -> tuple[int, int]:
    """Return the tokens and the sequences that vLLM puts in a batch unless a flag says."""
    tokens, sequences = _CPU_BATCH_DEFAULTS
    if hardware.on_gpu:
        _, tokens, sequences = next(r for r in _BATCH_DEFAULTS if hardware.gpu_memory_bytes >= r[0])
    factor = 2 if options.text("--performance-mode") == "throughput" else 1
    return tokens * factor, sequences * factor


def _has_chunked_prefill(summary: ModelSummary, options: ModelOptions) -> bool:
    """Return whether a prompt may be split over steps. Most poolings need all of it in one."""
    pooling = summary.settings(POOLING_FILE)
    takes_last = pooling.get("pooling_mode_lasttoken") or pooling.get("pooling_mode") == "lasttoken"
    is_ruled_out = options.has("--no-enable-chunked-prefill", "--pooler-config")
    return bool(takes_last or not pooling) and not is_ruled_out


def _cache_value_bytes(options: ModelOptions, value_bytes: int) -> int:
    dtype = options.text("--kv-cache-dtype")
    if dtype == "auto" or options.has("--kv-cache-dtype-skip-layers"):
        return value_bytes
    return BYTES_PER_VALUE.get(dtype, 1)  # All the other types have 8 bits or fewer.


def _has_part(config: Mapping[str, Any], name: str) -> bool:
    thinker = config.get("thinker_config")
    return bool(config.get(name) or (isinstance(thinker, Mapping) and thinker.get(name)))


def _lora_ranks(args: Sequence[str]) -> int:
    """Return the ranks of all the adapter slots together, with those that fma-ray would add."""
    added = lora_flags.args_for_rank(args, lora_flags.rank_to_start_with(args, 0))
    options = ModelOptions([*args, *added])
    slots = options.size(lora_flags.SLOTS_FLAG) if lora_flags.is_enabled(args) else 0
    return slots * options.size(lora_flags.RANK_FLAG)
