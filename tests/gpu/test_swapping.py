"""The torch engine's swaps and adapters on a real GPU, compared with transformers and peft.

Each test also runs on a CPU, so that it is itself tested where there is no GPU. The models have
random weights, so nothing is downloaded. Add `-s` to see the times.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["ray", "vllm", "pydantic", "uvicorn"]))  # None may be needed.
from tests.gpu import swapping_code
getattr(swapping_code, sys.argv[1])(*sys.argv[2:])
"""


@pytest.fixture(params=["cpu", "cuda"])
def run(request, tmp_path):
    """Give a function that runs one of the checks in another process."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")

    def run(check):
        command = [sys.executable, "-c", _SCRIPT, check, tmp_path, request.param]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)

    return run


def test_each_fine_tune_comes_back_exactly_and_takes_no_more_of_the_device(run):
    run("check_swaps")


@pytest.mark.skipif(not find_spec("peft"), reason="needs peft")
def test_adapters_survive_sleeps_and_take_none_of_the_device_while_idle(run):
    run("check_adapters")
