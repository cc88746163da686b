"""Which of vLLM's engines and requests can be paused. All others are drained.

A sleep discards the KV cache, so vLLM preempts each paused request, and prefills its prompt and its
output again after the wake. A request can be paused if that neither changes its output nor harms
the engine. vLLM has two model runners. V2 is the default on a GPU, and builds a resumed request
anew. V1 runs on a CPU and for the features that V2 lacks, and keeps state across a preemption.
"""

from dataclasses import dataclass
from typing import Any, Self

from fma_ray.engines.vllm import patches


def why_engine_cannot_pause(config: Any) -> str | None:
    """Return why no request can be paused with this `VllmConfig`, or else None."""
    if config.kv_transfer_config or config.ec_transfer_config:
        return "a sleep fails while its KV or encoder cache connector is transferring data"
    if config.parallel_config.data_parallel_size > 1:
        return "it uses data parallelism"
    if config.parallel_config.pipeline_parallel_size > 1:
        return "it uses pipeline parallelism"
    if config.model_config.is_diffusion:
        return "a diffusion model would lose the block that it is working on"
    if config.scheduler_config.scheduler_cls:
        return "its args choose another scheduler with --scheduler-cls"
    if config.aux_output_config.enabled:
        return "a sleep discards the routed experts that it has recorded"
    return None


def steps_to_prefill(config: Any) -> int:
    """Return how many steps the engine needs to prefill as many requests as it can run at once."""
    scheduler, longest = config.scheduler_config, config.model_config.max_model_len
    cache_tokens = max(config.cache_config.kv_cache_size_tokens or 0, longest)
    tokens = min(cache_tokens, scheduler.max_num_seqs * longest)
    step_tokens = scheduler.long_prefill_token_threshold or scheduler.max_num_batched_tokens
    return int(tokens // step_tokens) + 2


@dataclass(frozen=True, kw_only=True)
class RequestRules:
    """The features of a request that survive a pause, on one engine."""

    generation: bool
    media: bool  # Images, video and audio.
    seed: bool
    thinking_budget: bool

    @classmethod
    def for_engine(cls, config: Any) -> Self:
        """Return the rules for an engine with this `VllmConfig`."""
        media = config.model_config.multimodal_config
        # With this cache, a request holds only its media's address, which a sleep makes invalid.
        has_media_addresses = media is not None and media.mm_processor_cache_type == "shm"
        is_v2 = config.use_v2_model_runner
        return cls(
            # A transcription takes several passes, which share media through a cache that a sleep
            # clears.
            generation=not config.model_config.is_encoder_decoder,
            media=(is_v2 or patches.workers_get_all_media()) and not has_media_addresses,
            # A preemption drops the draft tokens, on which the next random numbers depend.
            seed=config.speculative_config is None,
            # V1 starts to count again, and then counts all of the output as thinking.
            thinking_budget=is_v2,
        )

    def can_pause(self, request: Any) -> bool:
        """Return whether this `EngineCoreRequest` can be paused."""
        sampling = request.sampling_params
        # An embedding or a score has no tokens to pause between.
        if sampling is None or not self.generation:
            return False
        # A beam search sends its prompt again for each token, and leaves out media that vLLM has
        # cached. A sleep clears that cache.
        if request.mm_features and (sampling.max_tokens == 1 or not self.media):
            return False
        if sampling.seed is not None and sampling.temperature > 0 and not self.seed:
            return False
        return sampling.thinking_token_budget is None or self.thinking_budget
