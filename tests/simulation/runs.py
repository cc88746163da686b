"""Small simulations with round numbers, whose results can be worked out on paper."""

import math

from fma_ray.config import from_data
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.study import simulate

# A sleep and a wake take 1 s each. Load slows nothing down, and prefilling takes no time.
PLAIN = {"gpus": 1, "switch_s": 2, "half_speed_at": math.inf, "prefill_tokens_per_s": math.inf}


def config_of(names="ab", budgets=None, **fields):
    models = {name: {"model": name, "preload": True, **fields} for name in names}
    return from_data({"models": models, "budgets": budgets or {}})


def hardware_of(**fields):
    return SimulatedHardware(**(PLAIN | fields))


def run(requests, config=None, **hardware):
    return simulate(config or config_of(), hardware_of(**hardware), requests)
