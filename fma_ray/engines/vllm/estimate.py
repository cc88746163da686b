"""Profiles a model as vLLM would run it, from its files and its flags. Nothing here does I/O."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fma_ray.engines.cpu_defaults import dtype_args
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.engines.vllm import flags, footprint, run_settings, weight_layout
from fma_ray.engines.vllm.context_length import context_length
from fma_ray.engines.vllm.model_options import ModelOptions, merged
from fma_ray.model_files import kinds
from fma_ray.model_files.network_shape import shape_of
from fma_ray.model_files.summary import CONFIG_FILE, ModelSummary
from fma_ray.protocol.profile import CacheShape, ModelKind, ModelProfile

# With one of these, vLLM runs another model than the files describe.
_REPLACING_FLAGS = ("--hf-config-path", "--model-class-overrides", "--io-processor-plugin")
# With one of these, the files do not tell how much of a device the model takes.
_RESIZING_FLAGS = (
    *("--cpu-offload-gb", "--offload-group-size", "--num-gpu-blocks-override", "--spec-model"),
    *("--quantization-config", "--mm-encoder-only"),
)
_OTHER_PARALLEL_FLAGS = (
    *(flags.DATA_PARALLEL_FLAG, "--pipeline-parallel-size"),
    *("--prefill-context-parallel-size", "--decode-context-parallel-size"),
)
_GENERATING_KINDS = (ModelKind.GENERATE, ModelKind.TRANSCRIBE)
_DRAFTLESS_METHODS = ("ngram", "ngram_gpu", "suffix")  # These speculate with no second model.


def profile(summary: ModelSummary, args: Sequence[str], hardware: NodeHardware) -> ModelProfile:
    """Return as much of the model's kind, context and memory as its files and flags tell.

    The result is the same whether or not `args` already has the defaults that fma-ray adds.
    """
    options = ModelOptions([*default_dtype_args(summary, args, hardware), *args])
    known = ModelProfile()
    if options.has(*_REPLACING_FLAGS):
        return known
    # A flag or a setting may not be valid, which the start will report.
    with suppress(ValueError, RecursionError):
        config = merged(summary.settings(), options.json("--hf-overrides"))
        summary = replace(summary, configs={**summary.configs, CONFIG_FILE: config})
        known = ModelProfile(kind=_kind(summary, options))
        given = options.size("--max-model-len")
        has_window = not options.is_on("--disable-sliding-window")
        context = given or context_length(summary, has_sliding_window=has_window)
        known = replace(known, max_model_len=context, is_length_fixed=bool(given))
        if _can_be_sized(summary, options):
            return _with_memory(known, summary, options, hardware)
    return known


def default_dtype_args(
    summary: ModelSummary, args: Sequence[str], hardware: NodeHardware
) -> list[str]:
    """Return the `--dtype` that fma-ray adds, if any.

    vLLM converts float32 to float16 for a pooling model, and to bfloat16 for any other.
    """
    is_pooling = False
    with suppress(ValueError, RecursionError):
        is_pooling = _kind(summary, ModelOptions(args)) not in (*_GENERATING_KINDS, None)
    return dtype_args(hardware, summary.checkpoint, args, float32_becomes_float16=is_pooling)


def _kind(summary: ModelSummary, options: ModelOptions) -> ModelKind | None:
    """Return the model's kind, once the flags that choose its task are applied."""
    kind = kinds.kind_of(summary)
    runner, convert = options.text("--runner"), options.text("--convert")
    generates = kind in _GENERATING_KINDS
    if options.json("--pooler-config").get("task") or options.text("--model-impl") == "terratorch":
        return None
    if runner not in ("auto", "pooling"):
        return kind if generates and runner == "generate" else None
    if convert == "classify":
        return kinds.classifier_kind(summary)
    if convert == "embed" or (runner == "pooling" and generates):
        return ModelKind.EMBED if generates or kind is ModelKind.EMBED else None
    return kind


def _can_be_sized(summary: ModelSummary, options: ModelOptions) -> bool:
    speculation = options.json("--speculative-config")
    method = speculation.get("method", options.text("--spec-method", ""))
    has_draft_model = bool(speculation or method) and method not in _DRAFTLESS_METHODS
    is_resized = any(options.text(name, "0") != "0" for name in _RESIZING_FLAGS)
    is_resized |= any(options.size(name) > 1 for name in _OTHER_PARALLEL_FLAGS)
    return not (has_draft_model or is_resized)


def _with_memory(
    known: ModelProfile, summary: ModelSummary, options: ModelOptions, hardware: NodeHardware
) -> ModelProfile:
    network = shape_of(summary.settings())
    run = run_settings.settings_for(known, summary, network, options, hardware)
    if not (weight_bytes := weight_layout.loaded_bytes(summary, network, run)):
        return known
    devices = options.size(flags.TENSOR_PARALLEL_FLAG)
    sized = replace(
        known,
        weight_bytes=weight_bytes,
        overhead_bytes=footprint.overhead_bytes(network, run),
        cache=footprint.cache_shape(network, run),
        device_counts=(devices,) if devices else weight_layout.device_counts(summary, network),
    )
    if cache_bytes := options.size(flags.CACHE_SIZE_FLAG):  # Then its cache is a fixed cost.
        return replace(sized, overhead_bytes=sized.overhead_bytes + cache_bytes, cache=CacheShape())
    return sized
