"""The GPU benchmark, as far as it can run without a GPU."""

import subprocess
import sys
from itertools import count

import pytest

from benchmarks import gpu_switch, gpu_variants
from benchmarks.figure import Figure
from fma_ray.engines.torch.network import Network
from testkit.processes import ROOT

pytestmark = pytest.mark.slow


def test_it_runs_and_misses_its_target_when_a_sleep_frees_nothing():
    switch, freed = gpu_switch.compare(4 * 2**20, "cpu", lambda: 0)
    assert switch.value > 0
    assert not freed.met


def test_it_times_swaps_and_adapters_and_notices_device_memory_that_grows(tmp_path):
    free_bytes = count(2**30, -(2**20))
    found = gpu_variants.compare(tmp_path, "cpu", lambda: next(free_bytes))
    swap, memory, _first_request, _loaded = (each for each in found if isinstance(each, Figure))
    assert swap.value > 0
    assert not memory.met


def test_it_fails_when_a_swap_leaves_the_old_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(Network, "swap", lambda *_: "")
    with pytest.raises(RuntimeError, match="tuned-0 did not come from its weights"):
        list(gpu_variants.compare(tmp_path, "cpu", lambda: 0))


def test_it_imports_no_server_library():
    script = "import sys, benchmarks.gpu_switch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"ray", "vllm", "aiohttp", "pydantic", "uvicorn"} & set(loaded)
