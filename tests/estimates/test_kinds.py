"""A model's kind, from its files and its flags. A wrong kind would refuse good requests."""

import pytest

from fma_ray.engines.vllm import estimate
from fma_ray.model_files.kinds import kind_of
from fma_ray.model_files.summary import MODULES_FILE, ModelSummary
from fma_ray.protocol.profile import ModelKind
from tests.estimates import architectures as real
from tests.estimates.architectures import H100, summary_of

POOLED = {MODULES_FILE: [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
AS_RERANKER = (  # As vLLM's examples serve Qwen3-Reranker.
    '--hf-overrides {"architectures":["Qwen3ForSequenceClassification"],'
    '"classifier_from_token":["no","yes"],"is_original_qwen3_reranker":true}'
)
AS_RERANKER_BY_FIELD = (
    "--hf-overrides.architectures+ Qwen3ForSequenceClassification "
    "--hf-overrides.classifier_from_token+ no,yes"
)


def named(architecture, files=None, **config):
    return summary_of({"architectures": [architecture], **config}, files=files)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (named("LlamaForCausalLM"), "generate"),
        (named("GPT2LMHeadModel"), "generate"),
        (named("Qwen2_5_VLForConditionalGeneration"), "generate"),
        (named("InternVLChatModel", auto_map={}), "generate"),
        (named("BertModel"), "embed"),
        (named("XLMRobertaForMaskedLM"), "embed"),
        (named("Qwen3ForCausalLM", POOLED), "embed"),
        (named("NomicBertModel", POOLED, auto_map={}), "embed"),
        (named("BertForSequenceClassification", **ONE_LABEL), "rerank"),
        (named("ModernBertForSequenceClassification", POOLED, num_labels=1), "rerank"),
        (named("JinaVLForRanking"), "rerank"),  # vLLM gives it one label.
        (named("BertForSequenceClassification"), "classify"),  # By default it has two labels.
        (named("BertForTokenClassification"), "classify"),
        (named("WhisperForConditionalGeneration"), "transcribe"),
    ],
)
def test_the_files_tell_the_kind(model, kind):
    assert kind_of(model) == ModelKind(kind)


@pytest.mark.parametrize(
    "model",
    [
        ModelSummary(),
        summary_of([]),
        summary_of({"architectures": "BertModel"}),
        named("VoxtralForConditionalGeneration"),  # It both chats and transcribes.
        named("Gemma4ForConditionalGeneration", audio_config={"hidden_size": 8}),
        named("ChatGLMModel"),  # It generates text.
        named("SomeNewModel", auto_map={}),
        named("Qwen2ForRewardModel"),
        named("HF_ColBERT"),
        named("Wav2Vec2ForCTC"),
    ],
)
def test_a_model_in_doubt_has_no_kind(model):
    assert kind_of(model) is None


@pytest.mark.parametrize(
    ("config", "args", "kind"),
    [
        (real.QWEN_3_0_6B, "--runner pooling", "embed"),
        (real.QWEN_3_0_6B, "--convert embed", "embed"),
        (real.QWEN_3_0_6B, "--convert=classify", "classify"),
        (real.QWEN_3_0_6B, "--convert classify --hf-overrides.num_labels 1", "rerank"),
        (real.QWEN_3_0_6B, AS_RERANKER, "rerank"),
        (real.QWEN_3_0_6B, AS_RERANKER_BY_FIELD, "rerank"),
        ({"architectures": ["JinaVLForRanking"]}, "--convert classify", "rerank"),
        (real.QWEN_3_0_6B, "--runner generate --convert none", "generate"),
        (real.MINILM_L6_RERANKER, "--runner pooling", "rerank"),
        (real.MINILM_L6, "--runner generate", None),
        (real.MINILM_L6, "--pooler-config.task token_embed", None),
        (real.MINILM_L6, '--hf-overrides {"architectures":["BgeM3EmbeddingModel"]}', "embed"),
        (real.MINILM_L6, "--hf-overrides not-json", None),
    ],
)
def test_vllms_flags_change_the_kind(config, args, kind):
    assert estimate.profile(summary_of(config), args.split(), H100).kind == kind
