"""Small simulations with round numbers, whose results can be worked out on paper."""

import math

import pytest

from fma_ray.config import from_data
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.study import simulate

# A sleep and a wake take 1 s each. Load slows nothing down, and prefilling takes no time.
PLAIN = {"gpus": 1, "switch_s": 2, "half_speed_at": math.inf, "prefill_tokens_per_s": math.inf}
GIB = 2**30
# The weights take 1 s over the link, 4 s to pin, and 8 s from or to the disk.
SPEEDS = {
    "switch_s": None,
    "switch_overhead_s": 0,
    "model_bytes": 8 * GIB,
    "process_bytes": GIB,
    "link_bytes_per_s": 8 * GIB,
    "pin_bytes_per_s": 2 * GIB,
    "disk_bytes_per_s": GIB,
}


def config_of(names="ab", budgets=None, **fields):
    models = {name: {"model": name, "preload": True, **fields} for name in names}
    return from_data({"models": models, "budgets": budgets or {}})


def hardware_of(**fields):
    return SimulatedHardware(**(PLAIN | fields))


def run(requests, config=None, **hardware):
    return simulate(config or config_of(), hardware_of(**hardware), requests)


def waits_s(result):
    return pytest.approx([served.wait_s for served in sorted(result.served)])
