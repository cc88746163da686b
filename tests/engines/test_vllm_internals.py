"""The internals of vLLM on which fma-ray relies, checked against the installed vLLM.

No model starts and no GPU is needed. These tests are the first to run for a new release of vLLM.
"""

import json
from pathlib import Path

import pytest

from fma_ray.engines.vllm import driver, lora_flags
from fma_ray.protocol.engine_http import INFERENCE_PATHS, IS_SLEEPING_PATH, SLEEP_PATH, WAKE_PATH
from testkit.processes import SMOL, VLLM_PYTHON
from testkit.vllm_scripts import run_in_vllm

pytestmark = pytest.mark.slow

MIB = 2**20
# This runs under vLLM's interpreter, in a directory that has three models' configs.
GPU_PATCHES_SCRIPT = """
import json, os
from vllm.config import ModelConfig, PassConfig
from vllm.utils import system_utils
from vllm.utils.import_utils import resolve_obj_by_qualname
from fma_ray.engines.vllm import patches, server

resolve_obj_by_qualname(server.WORKER_CLASSES["cuda"])  # vLLM finds the worker class in this way.

# The replacement for the lookup returns the id of the process in which it ran.
PassConfig.default_fi_allreduce_fusion_max_size_mb  # This fails if vLLM has no such lookup.
PassConfig.default_fi_allreduce_fusion_max_size_mb = staticmethod(lambda: {2: os.getpid()})
patches.fork_children(on_gpu=True)
report = {"looked_up_in_a_fork": PassConfig().flashinfer_max_size(2) != os.getpid() * 2**20}

configs = [ModelConfig(os.path.abspath(name)) for name in ("base", "tuned", "other")]
report["stock_compile_keys"] = len({config.compute_hash() for config in configs})
patches.share_compile_cache()
report["patched_compile_keys"] = len({config.compute_hash() for config in configs})

for key, cuda_status in {"if_cuda_works": 0, "if_cuda_fails": 3}.items():
    patches.cuda_status_after_fork = lambda: cuda_status
    report[key] = system_utils.get_mp_context().get_start_method()
print(json.dumps(report))
"""
# This also runs under vLLM's interpreter. It reports whether each shutdown leaves the heap frozen.
SHUTDOWN_SCRIPT = """
import gc, json
from unittest.mock import MagicMock
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.gpu_worker import Worker
from fma_ray.engines.vllm import patches

def stays_frozen(owner):
    gc.freeze()
    owner.shutdown(MagicMock())
    return gc.get_freeze_count() > 0

patches.fork_children(on_gpu=False)
owners = (EngineCore, Worker)
print(json.dumps([patches.run_in_fork(lambda: stays_frozen(owner)) for owner in owners]))
"""
# This also runs under vLLM's interpreter. It computes on two threads, and then again in a fork.
THREADS_SCRIPT = """
import json, os, signal, torch
from fma_ray.engines.vllm import patches

def compute():
    signal.alarm(60)
    return [torch.get_num_threads(), int(torch.ones(2**20).sum())]

patches.fork_children(on_gpu=False)
torch.set_num_threads(2)
before = compute()
os.environ["OMP_NUM_THREADS"] = "3"  # As vLLM sets it for a worker.
print(json.dumps([before, patches.run_in_fork(compute)]))
"""
# This also runs under vLLM's interpreter, in a model's directory. It reports what can be paused.
PAUSE_SCRIPT = """
import json, os, pkgutil
from dataclasses import asdict
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.system_utils import get_mp_context
from fma_ray.engines.vllm import patches, pause_rules, pauser

for name in pauser.PRIVATE_NAMES:
    pkgutil.resolve_name(name)

def rules(**args):
    config = EngineArgs(os.getcwd(), enforce_eager=True, **args).create_engine_config()
    get_mp_context()  # vLLM chooses between fork and spawn here, as it starts its engine core.
    assert pause_rules.steps_to_prefill(config) > 0
    reason = pause_rules.why_engine_cannot_pause(config)
    allowed = asdict(pause_rules.RequestRules.for_engine(config))
    return reason or [feature for feature, is_allowed in allowed.items() if not is_allowed]

report = {"spawned": rules()}
patches.fork_children(on_gpu=False)
patches.give_workers_all_media()
report["forked"] = rules()
report["drafting"] = rules(speculative_config={"method": "ngram", "num_speculative_tokens": 2})
report["pipeline"] = rules(pipeline_parallel_size=2)
report["offloading"] = rules(kv_offloading_size=1)
print(json.dumps(report))
"""
# This also runs under vLLM's interpreter, in a model's directory. It reports what can swap.
SWAP_SCRIPT = """
import json, os, pkgutil, sys, typing
from vllm import ModelRegistry
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import EngineArgs
from fma_ray.engines.vllm import swap_rules

for name in sys.argv[1:]:
    pkgutil.resolve_name(name)

def reason(**args):
    config = EngineArgs(os.getcwd(), enforce_eager=True, **args).create_engine_config()
    return swap_rules.why_engine_cannot_swap(config)

print(json.dumps({
    "plain": reason(enable_lora=True),
    "pooling": reason(runner="pooling"),
    "drafting": reason(speculative_config={"method": "ngram", "num_speculative_tokens": 2}),
    "parallel": reason(pipeline_parallel_size=2),
    "offloading": reason(kv_offloading_size=1),
    "unknown": sorted(set(swap_rules.ARCHITECTURES) - set(ModelRegistry.get_supported_archs())),
    "ranks": typing.get_args(MaxLoRARanks),
}))
"""
# The private names of classes on which swaps and adapters rely.
SWAP_AND_ADAPTER_NAMES = [
    "vllm.entrypoints.openai.models.serving:OpenAIServingModels.model_name",
    "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA",
    "vllm.lora.layers.logits_processor:LogitsProcessorWithLoRA",
    "vllm.lora.model_manager:LoRAModelManager.get_adapter",
    "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU._apply_expand",
    "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU._apply_shrink",
    "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.add_lora_embedding",
    "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.add_lora_logits",
    "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.sampler_indices",
    "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU.token_lora_indices",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
    "vllm.platforms.cpu:CpuPlatform.get_punica_wrapper",
    "vllm.v1.engine.async_llm:AsyncLLM.remove_lora",
    "vllm.v1.engine.async_llm:AsyncLLM.reset_encoder_cache",
    "vllm.v1.engine.async_llm:AsyncLLM.reset_mm_cache",
    "vllm.v1.engine.async_llm:AsyncLLM.reset_prefix_cache",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.add_lora",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict",
    "vllm.v1.worker.gpu_worker:Worker.add_lora",
    "vllm.v1.worker.gpu_worker:Worker.remove_lora",
]
# The attributes of objects on which they rely, by the file that sets them.
SWAP_AND_ADAPTER_ATTRIBUTES = {
    "entrypoints/openai/models/serving.py": "base_model_paths lora_id_counter lora_requests",
    "entrypoints/openai/responses/serving.py": "background_tasks event_store msg_store",
    "lora/layers/base_linear.py": "lora_a_stacked lora_b_stacked n_slices tp_size",
    "lora/model_manager.py": "_is_moe is_pooling_model modules supports_mm",
    "lora/worker_manager.py": "_adapter_manager",
    "v1/engine/output_processor.py": "lora_request request_states",
    "v1/worker/lora_model_runner_mixin.py": "lora_manager",
}


def missing_from_vllms_source(texts, file_pattern):
    """Return the texts that are in none of the installed vLLM's files that match the pattern."""
    [package] = VLLM_PYTHON.parents[1].glob("lib/*/site-packages/vllm")
    source = "".join(path.read_text() for path in package.glob(file_pattern))
    return [text for text in texts if text not in source]


def test_the_gpu_worker_copies_out_only_what_changes_and_restores_every_byte(tmp_path):
    script = "import runpy; runpy.run_module('testkit.doubles.cuda_driver', run_name='__main__')"
    assert run_in_vllm(script, str(tmp_path)) == {
        "quantised": {
            "image_bytes": 48 * MIB,
            "why_no_image": None,
            "why_no_swap": "some of its weights are not in its image",
        },
        "plain": {"image_bytes": 49 * MIB, "why_no_image": None, "why_no_swap": None},
        "swapped": {"awake": True, "asleep": True},
        "intact": [True, True, True],
        "copied_out": [2 * MIB, 2 * MIB, 2 * MIB],
    }


def test_the_patches_for_a_gpu_fit_the_installed_vllm(model_directory, tmp_path):
    config = json.loads(Path(model_directory(SMOL), "config.json").read_text())
    for name, changes in {"base": {}, "tuned": {}, "other": {"rope_theta": 5.0}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | changes))
    assert run_in_vllm(GPU_PATCHES_SCRIPT, cwd=tmp_path) == {
        "looked_up_in_a_fork": True,
        "stock_compile_keys": 3,
        "patched_compile_keys": 2,
        "if_cuda_works": "fork",
        "if_cuda_fails": "spawn",
    }


def test_a_forked_engine_core_and_worker_shut_down_without_collecting_the_zygotes_objects():
    assert run_in_vllm(SHUTDOWN_SCRIPT) == [True, True]


def test_a_child_computes_on_its_own_threads_although_its_parent_had_some():
    assert run_in_vllm(THREADS_SCRIPT) == [[2, 2**20], [3, 2**20]]


def test_vllm_has_what_a_pause_relies_on_and_its_settings_decide_what_is_drained(model_directory):
    assert run_in_vllm(PAUSE_SCRIPT, cwd=model_directory(SMOL)) == {
        "spawned": ["media", "thinking_budget"],
        "forked": ["thinking_budget"],
        "drafting": ["seed", "thinking_budget"],
        "pipeline": "it uses pipeline parallelism",
        "offloading": "a sleep fails while its KV or encoder cache connector is transferring data",
    }


def test_vllm_has_what_swaps_and_adapters_rely_on_and_its_settings_decide_what_can_swap(
    model_directory,
):
    assert run_in_vllm(SWAP_SCRIPT, *SWAP_AND_ADAPTER_NAMES, cwd=model_directory(SMOL)) == {
        "plain": None,
        "pooling": "it does not generate text",
        "drafting": "it has a draft model",
        "parallel": "it runs on several devices",
        "offloading": "it keeps a cache outside the engine",
        "unknown": [],
        "ranks": [1, 8, *lora_flags.RANKS],
    }
    for file, names in SWAP_AND_ADAPTER_ATTRIBUTES.items():
        assert missing_from_vllms_source([f"self.{name}" for name in names.split()], file) == []


def test_vllms_model_runners_score_prompts_from_slices_of_the_hidden_states():
    calls = {
        "gpu_model_runner.py": ["prompt_hidden_states = hidden_states[offset : offset + "],
        "gpu/model_runner.py": [
            "self.prompt_logprobs_worker.compute_prompt_logprobs(",
            "self.prompt_logprobs_worker.compute_prompt_token_id_logprobs(",
        ],
        "gpu/sample/prompt_logprob.py": [
            "hidden_states[: input_batch.num_tokens],",
            "logits_fn(prompt_hidden_states[start_idx:end_idx])",
            "logits_fn(hidden_states[base + a : base + b])",
        ],
    }
    for file, texts in calls.items():
        assert missing_from_vllms_source(texts, f"v1/worker/{file}") == []


def test_vllms_gpu_worker_has_the_texts_about_memory_that_fma_ray_looks_for():
    texts = [driver.DISTURBED_TEXT, driver.CACHE_SIZE_TEXT, "Memory usage increased"]
    assert missing_from_vllms_source(texts, "v1/worker/gpu_worker.py") == []


def test_vllm_says_when_a_model_needs_no_cache():
    assert missing_from_vllms_source([driver.NO_CACHE_TEXT], "v1/core/kv_cache_utils.py") == []


def test_vllm_has_the_texts_by_which_the_driver_recognises_a_failure():
    # The texts that begin with "error: " are argparse's.
    failures = [text for text in driver.FAILURES if not text.startswith("error: ")]
    assert missing_from_vllms_source([driver.CRASH_TEXT, *failures], "**/*.py") == []


@pytest.mark.parametrize("file", ["gpu_model_runner.py", "gpu/pool/pooling_runner.py"])
def test_the_driver_recognises_vllms_own_report_of_a_warm_up_without_memory(file):
    text = "CUDA out of memory occurred when warming up"
    assert missing_from_vllms_source([text], f"v1/worker/{file}") == []
    assert driver.VllmDriver().lacked_memory(text)


def test_vllm_has_every_route_that_fma_ray_forwards_or_calls():
    paths = [*INFERENCE_PATHS, SLEEP_PATH, WAKE_PATH, IS_SLEEPING_PATH]
    quoted_paths = [f'"{path}"' for path in paths]
    assert missing_from_vllms_source(quoted_paths, "entrypoints/**/*router*.py") == []


def test_vllm_has_the_variable_that_turns_deepgemm_off():
    assert missing_from_vllms_source(["VLLM_USE_DEEP_GEMM:"], "envs.py") == []
