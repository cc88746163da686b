"""Tells from a model's files what it does: generate, embed, rerank, classify or transcribe.

The gateway refuses a request that a model's kind cannot serve. So a model that may do more than one
of these things, or whose files leave a doubt, has no kind.
"""

import re
from collections.abc import Mapping

from fma_ray.model_files.summary import MODULES_FILE, ModelSummary
from fma_ray.protocol.profile import ModelKind

# The models that only turn speech into text.
_TRANSCRIBER = re.compile(
    r"(Whisper|CohereAsr|FireRedASR2|FunASR|MossTranscribeDiarize)ForConditionalGeneration"
)
# Any other model that takes audio may both chat and transcribe, as Voxtral and Qwen3-Omni do.
_HEARS_AUDIO = re.compile(r"Audio|Speech|ASR|Asr|Omni|Voxtral|Ultravox|Gemma3n\w*Conditional|Kimia")
_GENERATOR = re.compile(r"\w+(ForCausalLM|ForConditionalGeneration|LMHeadModel|ChatModel)")
# A network with no head, or with only the one that it was pretrained with.
_BARE_NETWORK = re.compile(r"\w+(Model|ForMaskedLM)")
# These have such a name, but generate text, or give a score or a vector for each token.
_NOT_EMBEDDER = re.compile(r"ChatGLM|LMModel|Reward|Draft|Medusa|Classification|^(Ops)?Col|Splade")
_JINA_RERANKER = "JinaVLForRanking"  # vLLM gives it one label, whatever its config says.


def kind_of(summary: ModelSummary) -> ModelKind | None:
    """Return what the model does when no flag says otherwise, or None if that is not certain."""
    config = summary.settings()
    architecture = architecture_of(summary)
    if architecture.endswith("ForSequenceClassification") or architecture == _JINA_RERANKER:
        return classifier_kind(summary)
    if architecture.endswith("ForTokenClassification"):
        return ModelKind.CLASSIFY
    if _TRANSCRIBER.fullmatch(architecture):
        return ModelKind.TRANSCRIBE
    if _GENERATOR.fullmatch(architecture):
        if has_pooling_module(summary):  # As in Qwen3-Embedding.
            return ModelKind.EMBED
        hears_audio = _HEARS_AUDIO.search(architecture) or config.get("audio_config")
        return None if hears_audio else ModelKind.GENERATE
    if not _BARE_NETWORK.fullmatch(architecture) or _NOT_EMBEDDER.search(architecture):
        return None
    # A model with code of its own may give any name to a network that generates text.
    is_in_doubt = "auto_map" in config or _HEARS_AUDIO.search(architecture)
    return ModelKind.EMBED if has_pooling_module(summary) or not is_in_doubt else None


def classifier_kind(summary: ModelSummary) -> ModelKind:
    """Return the kind of a sequence classifier. One with a single label scores pairs of texts."""
    if architecture_of(summary) == _JINA_RERANKER:
        return ModelKind.RERANK
    config = summary.settings()
    labels = config.get("id2label")
    count = config.get("num_labels", len(labels) if isinstance(labels, Mapping) else None)
    # vLLM makes a head with one label from the logits of two tokens, as for Qwen3-Reranker.
    is_reranker = count == 1 or config.get("classifier_from_token")
    return ModelKind.RERANK if is_reranker else ModelKind.CLASSIFY


def architecture_of(summary: ModelSummary) -> str:
    """Return the name of the model's class in `transformers`, or an empty string."""
    match summary.settings().get("architectures"):
        case [str(name), *_]:
            return name
    return ""


def has_pooling_module(summary: ModelSummary) -> bool:
    """Return whether sentence-transformers would pool the model's output into one vector."""
    modules = summary.configs.get(MODULES_FILE)
    return isinstance(modules, list) and any(
        isinstance(module, Mapping) and str(module.get("type")).endswith(".Pooling")
        for module in modules
    )
