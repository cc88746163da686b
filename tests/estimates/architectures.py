"""The configs of real models, cut down to the settings that bear on their kind and their memory.

Each is named after its repository on the Hugging Face Hub. As there, some leave out the values that
are their class's defaults, and some give their layers' types only as a pattern.
"""

from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.model_files import checkpoint
from fma_ray.model_files.summary import CONFIG_FILE, ModelSummary

KIB, MIB, GIB = 2**10, 2**20, 2**30
_NODE = {"memory_bytes": 64 * GIB, "cores": 8, "cpu_slots": 1, "numa_nodes": 1}
CPU = NodeHardware(on_gpu=False, has_bfloat16=True, **_NODE)
OLD_CPU = NodeHardware(on_gpu=False, has_bfloat16=False, **_NODE)
L4 = NodeHardware(on_gpu=True, has_bfloat16=True, gpu_memory_bytes=22 * GIB, **_NODE)
H100 = NodeHardware(on_gpu=True, has_bfloat16=True, gpu_memory_bytes=79 * GIB, **_NODE)


def summary_of(config, file_bytes=GIB, files=None):
    """Return the summary of a model with this config, bfloat16 weights, and further JSON files."""
    stored = checkpoint.describe(int(file_bytes), "BF16", config)
    return ModelSummary(checkpoint=stored, configs={CONFIG_FILE: config, **(files or {})})


def _network(model_type, *, layers, hidden, heads, feed_forward, vocabulary, context, **rest):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "intermediate_size": feed_forward,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        **rest,
    }


def _model(architecture, model_type, **sizes):
    return {"architectures": [architecture], **_network(model_type, **sizes)}


# fmt: off

# Dense, with a key and a value for every head

GPT_2_XL = {
    "architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 48, "n_embd": 1600,
    "n_head": 25, "n_positions": 1024, "vocab_size": 50257,
}
OLMO_2_7B = _model(
    "Olmo2ForCausalLM", "olmo2", layers=32, hidden=4096, heads=(32, 32), feed_forward=11008,
    vocabulary=100352, context=4096,
)

# Grouped-query attention

LLAMA_3_1_8B = _model(
    "LlamaForCausalLM", "llama", layers=32, hidden=4096, heads=(32, 8), feed_forward=14336,
    vocabulary=128256, context=131072,
    rope_scaling={
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)
LLAMA_3_3_70B = LLAMA_3_1_8B | {
    "num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64,
    "intermediate_size": 28672,
}
QWEN_2_5_7B = _model(  # It names a window that it does not use.
    "Qwen2ForCausalLM", "qwen2", layers=28, hidden=3584, heads=(28, 4), feed_forward=18944,
    vocabulary=152064, context=32768, sliding_window=131072, use_sliding_window=False,
)
QWEN_3_0_6B = _model(  # Its heads together are wider than its hidden size.
    "Qwen3ForCausalLM", "qwen3", layers=28, hidden=1024, heads=(16, 8), feed_forward=3072,
    vocabulary=151936, context=40960, head_dim=128, tie_word_embeddings=True,
)
QWEN_3_8B = _model(
    "Qwen3ForCausalLM", "qwen3", layers=36, hidden=4096, heads=(32, 8), feed_forward=12288,
    vocabulary=151936, context=40960, head_dim=128,
)
PHI_4 = _model(
    "Phi3ForCausalLM", "phi3", layers=40, hidden=5120, heads=(40, 10), feed_forward=17920,
    vocabulary=100352, context=16384, sliding_window=None,
)

# Mixtures of experts

MIXTRAL_8X7B = _model(
    "MixtralForCausalLM", "mixtral", layers=32, hidden=4096, heads=(32, 8), feed_forward=14336,
    vocabulary=32000, context=32768, num_local_experts=8, num_experts_per_tok=2,
    sliding_window=None,
)
QWEN_3_30B_A3B = _model(
    "Qwen3MoeForCausalLM", "qwen3_moe", layers=48, hidden=2048, heads=(32, 4), feed_forward=6144,
    vocabulary=151936, context=40960, head_dim=128, num_experts=128, num_experts_per_tok=8,
    moe_intermediate_size=768,
)

# Latent attention (MLA)

_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_FP8_BLOCKS = {
    "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
}
DEEPSEEK_V2_LITE = _model(
    "DeepseekV2ForCausalLM", "deepseek_v2", layers=27, hidden=2048, heads=(16, 16),
    feed_forward=10944, vocabulary=102400, context=163840, n_routed_experts=64, n_shared_experts=2,
    num_experts_per_tok=6, moe_intermediate_size=1408, first_k_dense_replace=1, q_lora_rank=None,
    rope_scaling=_YARN, **_LATENT,
)
DEEPSEEK_V3_1 = _model(
    "DeepseekV3ForCausalLM", "deepseek_v3", layers=61, hidden=7168, heads=(128, 128),
    feed_forward=18432, vocabulary=129280, context=163840, n_routed_experts=256,
    num_experts_per_tok=8, moe_intermediate_size=2048, rope_scaling=_YARN,
    quantization_config=_FP8_BLOCKS, **_LATENT,
)

# Sliding windows

MISTRAL_7B_V0_1 = _model(
    "MistralForCausalLM", "mistral", layers=32, hidden=4096, heads=(32, 8), feed_forward=14336,
    vocabulary=32000, context=32768, sliding_window=4096,
)
GEMMA_2_9B = _model(
    "Gemma2ForCausalLM", "gemma2", layers=42, hidden=3584, heads=(16, 8), feed_forward=14336,
    vocabulary=256000, context=8192, head_dim=256, sliding_window=4096,
)
GEMMA_3_270M = _model(
    "Gemma3ForCausalLM", "gemma3_text", layers=18, hidden=640, heads=(4, 1), feed_forward=2048,
    vocabulary=262144, context=32768, head_dim=256, sliding_window=512,
    layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 3,
)

# Recurrent layers beside attention

QWEN_3_NEXT_80B = _model(
    "Qwen3NextForCausalLM", "qwen3_next", layers=48, hidden=2048, heads=(16, 2), feed_forward=5120,
    vocabulary=151936, context=262144, head_dim=256, num_experts=512, num_experts_per_tok=10,
    moe_intermediate_size=512, full_attention_interval=4, linear_conv_kernel_dim=4,
    linear_key_head_dim=128, linear_num_key_heads=16, linear_value_head_dim=128,
    linear_num_value_heads=32,
)
NEMOTRON_3_NANO_30B = _model(
    "NemotronHForCausalLM", "nemotron_h", layers=52, hidden=2688, heads=(32, 2), feed_forward=1856,
    vocabulary=131072, context=262144, head_dim=128, n_routed_experts=128, num_experts_per_tok=6,
    moe_intermediate_size=1856, conv_kernel=4, expand=2, mamba_head_dim=64, mamba_num_heads=64,
    n_groups=8, ssm_state_size=128, mamba_ssm_cache_dtype="float32",
    hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
)

# Quantised

GPT_OSS_20B = _model(
    "GptOssForCausalLM", "gpt_oss", layers=24, hidden=2880, heads=(64, 8), feed_forward=2880,
    vocabulary=201088, context=131072, head_dim=64, num_local_experts=32, num_experts_per_tok=4,
    sliding_window=128, layer_types=["sliding_attention", "full_attention"] * 12,
    rope_scaling={
        "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
        "beta_fast": 32.0, "beta_slow": 1.0,
    },
    quantization_config={"quant_method": "mxfp4"},
)
QWEN_3_235B_FP8 = _model(
    "Qwen3MoeForCausalLM", "qwen3_moe", layers=94, hidden=4096, heads=(64, 4), feed_forward=12288,
    vocabulary=151936, context=40960, head_dim=128, num_experts=128, num_experts_per_tok=8,
    moe_intermediate_size=1536, quantization_config=_FP8_BLOCKS,
)
LLAMA_3_1_8B_W4A16 = LLAMA_3_1_8B | {
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128},
}

# Vision

GEMMA_3_27B = {
    "architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text", "num_hidden_layers": 62, "hidden_size": 5376,
        "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128,
        "intermediate_size": 21504, "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 27},
}
MISTRAL_SMALL_3_1 = {
    "architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3",
    "text_config": _network(
        "mistral", layers=40, hidden=5120, heads=(32, 8), feed_forward=32768, vocabulary=131072,
        context=131072, head_dim=128, sliding_window=None,
    ),
    "vision_config": {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 24},
}
LLAMA_4_SCOUT = {
    "architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4",
    "text_config": _network(
        "llama4_text", layers=48, hidden=5120, heads=(40, 8), feed_forward=8192, vocabulary=202048,
        context=10485760, head_dim=128, num_local_experts=16, num_experts_per_tok=1,
        attention_chunk_size=8192,
    ),
    "vision_config": {"hidden_size": 1408, "num_attention_heads": 16, "num_hidden_layers": 34},
}

# Encoders, and speech

MINILM_L6 = {
    "architectures": ["BertModel"], "model_type": "bert", "num_hidden_layers": 6,
    "hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536, "vocab_size": 30522,
    "max_position_embeddings": 512, "position_embedding_type": "absolute",
}
MINILM_L6_RERANKER = MINILM_L6 | {
    "architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"},
}
WHISPER_TINY = {
    "architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper", "d_model": 384,
    "encoder_layers": 4, "decoder_layers": 4, "num_hidden_layers": 4, "encoder_attention_heads": 6,
    "decoder_attention_heads": 6, "encoder_ffn_dim": 1536, "decoder_ffn_dim": 1536,
    "max_source_positions": 1500, "max_target_positions": 448, "vocab_size": 51865,
    "is_encoder_decoder": True,
}

# fmt: on
