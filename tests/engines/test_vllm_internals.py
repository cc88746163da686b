"""The internals of vLLM on which fma-ray relies, checked against the installed vLLM.

No model starts and no GPU is needed. These tests are the first to run for a new release of vLLM.
"""

import json
import subprocess
from pathlib import Path

import pytest

from fma_ray.engines.vllm import driver
from fma_ray.protocol.engine_http import INFERENCE_PATHS, IS_SLEEPING_PATH, SLEEP_PATH, WAKE_PATH
from testkit.processes import SMOL, VLLM_PYTHON, environment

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


def last_line_as_json(command, **options):
    output = subprocess.check_output(command, env=environment(**driver.CPU_ENV), **options)
    return json.loads(output.splitlines()[-1])


def missing_from_vllms_source(texts, file_pattern):
    """Return the texts that are in none of the installed vLLM's files that match the pattern."""
    [package] = VLLM_PYTHON.parents[1].glob("lib/*/site-packages/vllm")
    source = "".join(path.read_text() for path in package.glob(file_pattern))
    return [text for text in texts if text not in source]


def test_the_gpu_worker_copies_out_only_what_changes_and_restores_every_byte(vllm_python, tmp_path):
    report = last_line_as_json([vllm_python, "-m", "testkit.doubles.cuda_driver", tmp_path])
    assert report == {
        "image_bytes": 48 * MIB,
        "why_no_image": None,
        "intact": [True, True, True],
        "copied_out": [2 * MIB, 2 * MIB, 2 * MIB],
    }


def test_the_patches_for_a_gpu_fit_the_installed_vllm(vllm_python, model_directory, tmp_path):
    config = json.loads(Path(model_directory(SMOL), "config.json").read_text())
    for name, changes in {"base": {}, "tuned": {}, "other": {"rope_theta": 5.0}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | changes))
    assert last_line_as_json([vllm_python, "-c", GPU_PATCHES_SCRIPT], cwd=tmp_path) == {
        "looked_up_in_a_fork": True,
        "stock_compile_keys": 3,
        "patched_compile_keys": 2,
        "if_cuda_works": "fork",
        "if_cuda_fails": "spawn",
    }


def test_vllm_has_what_a_pause_relies_on_and_its_settings_decide_what_is_drained(
    vllm_python, model_directory
):
    assert last_line_as_json([vllm_python, "-c", PAUSE_SCRIPT], cwd=model_directory(SMOL)) == {
        "spawned": ["media", "thinking_budget"],
        "forked": ["thinking_budget"],
        "drafting": ["seed", "thinking_budget"],
        "pipeline": "it uses pipeline parallelism",
        "offloading": "a sleep fails while its KV or encoder cache connector is transferring data",
    }


def test_vllms_gpu_worker_has_the_texts_about_memory_that_fma_ray_looks_for():
    texts = [driver.DISTURBED_TEXT, driver.CACHE_SIZE_TEXT, "Memory usage increased"]
    assert missing_from_vllms_source(texts, "v1/worker/gpu_worker.py") == []


def test_vllm_has_the_texts_by_which_the_driver_recognises_a_failure():
    # The texts that begin with "error: " are argparse's.
    failures = [text for text in driver.FAILURES if not text.startswith("error: ")]
    assert missing_from_vllms_source([driver.CRASH_TEXT, *failures], "**/*.py") == []


def test_vllm_has_every_route_that_fma_ray_forwards_or_calls():
    paths = [*INFERENCE_PATHS, SLEEP_PATH, WAKE_PATH, IS_SLEEPING_PATH]
    quoted_paths = [f'"{path}"' for path in paths]
    assert missing_from_vllms_source(quoted_paths, "entrypoints/**/*router*.py") == []


def test_vllm_has_the_variable_that_turns_deepgemm_off():
    assert missing_from_vllms_source(["VLLM_USE_DEEP_GEMM:"], "envs.py") == []
