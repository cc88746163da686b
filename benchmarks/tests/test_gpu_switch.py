"""The GPU benchmark, as far as it can run without a GPU."""

import subprocess
import sys

import pytest

from benchmarks import gpu_switch
from testkit.processes import ROOT

pytestmark = pytest.mark.slow


def test_it_runs_and_misses_its_target_when_a_sleep_frees_nothing():
    switch, freed = gpu_switch.compare(4 * 2**20, "cpu", lambda: 0)
    assert switch.value > 0
    assert not freed.met


def test_it_imports_no_server_library():
    script = "import sys, benchmarks.gpu_switch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"ray", "vllm", "aiohttp", "pydantic", "uvicorn"} & set(loaded)
