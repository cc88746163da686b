"""Asks the installed vLLM what it makes of some models. This runs under vLLM's interpreter.

One model really runs. The others are built on torch's meta device, which has no memory, so vLLM's
own code gives the sizes of the largest model within a second, from its config alone.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from vllm import LLMEngine, ModelRegistry, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_spec

from fma_ray.engines.vllm import served_kind

# The process group of torch, which has only this process, meets in a file in here.
SCRATCH = tempfile.TemporaryDirectory()
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())


def probe(directory, args):
    """Return a model's kind, its context, and the bytes of its weights and of its least cache."""
    config = _engine_args(directory, args).create_engine_config(UsageContext.OPENAI_API_SERVER)
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            parallel_state.init_distributed_environment(
                1, 0, f"file://{SCRATCH.name}/store", 0, "gloo"
            )
        parallel_state.destroy_model_parallel()  # Only a model with experts has all the groups.
        parallel_state.initialize_model_parallel()
        rotary_embedding._ROPE_DICT.clear()
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            model = initialize_model(config)
        pooler = getattr(model, "pooler", None)
        only_transcribes = getattr(model, "supports_transcription_only", False)
        tasks = ["transcription" if only_transcribes else "generate"]
        return {
            "kind": served_kind.kind_of(
                pooler.get_supported_tasks() if pooler else tasks, config.model_config
            ),
            "max_model_len": config.model_config.max_model_len,
            "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
            "cache_bytes": _least_cache_bytes(config),
        }


def _least_cache_bytes(config):
    """Return the smallest cache with which vLLM starts: one sequence, and the block it keeps."""
    current_platform.update_block_size_for_backend(config)
    register_all_kvcache_specs(config)
    if not (specs := get_kv_cache_spec(config)):
        return 0
    layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], specs.values())
    groups = kv_cache_utils.get_kv_cache_groups(config, specs)
    sequence_bytes = kv_cache_utils._max_memory_usage_bytes_from_groups(config, groups)
    return sequence_bytes + kv_cache_utils._pool_bytes_per_block(config, groups)


def run(directory, args):
    """Start a model, have it answer a prompt that fills a batch, and return what it reports."""
    engine = LLMEngine.from_engine_args(
        _engine_args(directory, args), UsageContext.OPENAI_API_SERVER
    )
    config = engine.vllm_config
    prompt = {"prompt_token_ids": [100] * config.scheduler_config.max_num_batched_tokens}
    engine.add_request("long", prompt, SamplingParams(max_tokens=2, detokenize=False))
    while engine.has_unfinished_requests():
        engine.step()
    # getrusage would count the memory of the process that started this one.
    [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    report = {
        "max_model_len": config.model_config.max_model_len,
        "cache_tokens": config.cache_config.num_gpu_blocks * config.cache_config.block_size,
        "peak_bytes": int(peak_kib) * 1024,
    }
    engine.engine_core.shutdown()
    return report


def _engine_args(directory, args):
    # vLLM would otherwise start a process in which to inspect the model's class.
    [name] = json.loads(Path(directory, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    words = ["--model", directory, "--enforce-eager", "--skip-tokenizer-init", *args]
    return EngineArgs.from_cli_args(PARSER.parse_args(words))


if __name__ == "__main__":
    wanted = json.loads(Path(sys.argv[1]).read_text())
    generators = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    drafts = registry._SPECULATIVE_DECODING_MODELS | registry._TRANSFORMERS_BACKEND_MODELS
    others = generators | drafts | registry._TRANSFORMERS_SUPPORTED_MODELS
    answers = {
        "generators": list(generators),
        "poolers": [name for name in ModelRegistry.models if name not in others],
        "run": run(*wanted["run"]),
        "probes": {name: probe(*case) for name, case in wanted["probes"].items()},
    }
    Path(sys.argv[2]).write_text(json.dumps(answers))
