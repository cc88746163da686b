"""fma-ray's use of vLLM's flags, checked with the installed vLLM's own parser. No model starts."""

import json
import re
import subprocess

import pytest
import yaml

from fma_ray import EngineSpec
from fma_ray.engines.vllm import flags
from fma_ray.engines.vllm.server import command_line
from testkit.processes import FMA, SMOL, environment
from testkit.vllm_scripts import run_in_vllm

pytestmark = pytest.mark.slow

# This runs under vLLM's interpreter. It parses and validates each command line that it is given.
PARSE_SCRIPT = """
import json, sys
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = make_arg_parser(FlexibleArgumentParser())
parsed = [parser.parse_args(words) for words in json.loads(sys.argv[1])]
for args in parsed:
    validate_parsed_serve_args(args)
report = {"known_flags": list(parser._option_string_actions), "parsed": list(map(vars, parsed))}
print(json.dumps(report, default=str))
"""


def gpu_command_line(*args, device_count):
    spec = EngineSpec(
        names=["a", "org/b"],
        model="/m",
        args=args,
        device="cuda",
        memory_fraction=0.85,
        device_count=device_count,
    )
    return command_line(spec, "127.0.0.1", 1234)


def test_vllms_own_parser_accepts_the_command_lines_for_a_gpu():
    command_lines = [
        gpu_command_line(flags.CACHE_SIZE_FLAG, "1000", device_count=1),
        gpu_command_line("--gpu_memory_utilization=0.3", device_count=2),
        gpu_command_line(flags.MEMORY_FLAG, "0.99", "-pp", "2", device_count=2),
    ]
    report = run_in_vllm(PARSE_SCRIPT, json.dumps(command_lines))
    parsed = report["parsed"]
    assert [args["gpu_memory_utilization"] for args in parsed] == [0.85, 0.3, 0.85]
    assert [args["tensor_parallel_size"] for args in parsed] == [1, 2, 1]
    assert parsed[0]["kv_cache_memory_bytes"] == 1000
    assert parsed[0]["enable_sleep_mode"] is True
    assert parsed[0]["served_model_name"] == ["a", "org/b"]
    assert parsed[0]["middleware"] == ["fma_ray.engines.vllm.middleware.VllmGate"]
    # Every owned flag exists, and no other flag of vLLM's is mistaken for a prefix of one.
    assert set(filter(flags.is_owned, report["known_flags"])) == flags.OWNED_FLAGS


def test_fma_check_asks_vllm_about_each_models_flags(tmp_path, vllm_python):
    models = {
        "good": {"model": SMOL, "args": "--max-model-len 4k -O0"},
        "typo": {"model": SMOL, "args": "--max-model-lenn 8"},
        "bad": {"model": SMOL, "args": "--dtype f8"},
    }
    path = tmp_path / "config.yaml"
    path.write_text(
        yaml.safe_dump({"models": models, "engines": {"vllm": {"python": vllm_python}}})
    )
    result = subprocess.run([FMA, "check", path], env=environment(), capture_output=True, text=True)
    assert result.returncode == 1
    assert re.findall(r"models\.(\w+)", result.stderr) == ["bad", "typo"]
