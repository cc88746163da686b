"""Says as which kind the torch engine serves a model, or that the model needs vLLM."""

from fma_ray.errors import FmaError
from fma_ray.model_files.kinds import architecture_of, has_pooling_module, kind_of
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelKind

# The end of every message about something that this engine cannot do.
USE_VLLM = "install vLLM (fma-ray's `vllm` extra) and run the model on it"

_GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def served_kind(summary: ModelSummary) -> ModelKind:
    """Return the kind as which the engine loads a model, or raise FmaError if it cannot."""
    architecture = architecture_of(summary)
    kind = kind_of(summary) or _likely_kind(summary, architecture)
    if kind is ModelKind.TRANSCRIBE:
        task = "transcribe speech"
    elif kind is ModelKind.GENERATE and summary.settings().get("is_encoder_decoder"):
        task = "generate text with an encoder-decoder model"
    elif architecture.endswith("ForTokenClassification"):
        task = "classify each token of a text"
    else:
        return kind
    message = f"The torch engine cannot {task}. To serve this model, {USE_VLLM}."
    raise FmaError("engine_start_failed", message)


def _likely_kind(summary: ModelSummary, architecture: str) -> ModelKind:
    """Return the kind to try for a model whose files leave a doubt."""
    if has_pooling_module(summary):
        return ModelKind.EMBED
    own_classes = summary.settings().get("auto_map")
    has_own_head = isinstance(own_classes, dict) and "AutoModelForCausalLM" in own_classes
    generates = has_own_head or not architecture or architecture.endswith(_GENERATIVE_SUFFIXES)
    return ModelKind.GENERATE if generates else ModelKind.EMBED
