"""The simpler ways to share a GPU, against which the scheduler's waits are judged."""

import pytest

from benchmarks import baselines
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.workload import SimulatedRequest

# While `a` runs from 1 s to 11 s, `b` comes, and then `a` twice more.
REQUESTS = [
    SimulatedRequest(0, "a", 10),
    SimulatedRequest(2, "b", 1),
    SimulatedRequest(4, "a", 1),
    SimulatedRequest(7, "a", 9),
]


@pytest.mark.parametrize(
    ("rule", "waits"),
    [(baselines.arrival_order, [1, 9, 11, 12]), (baselines.until_idle, [0, 0, 1, 16])],
)
def test_each_baseline_gives_the_waits_that_its_rule_implies(rule, waits):
    hardware = SimulatedHardware(gpus=1, switch_s=2)
    assert baselines.waits_under(rule, ["a", "b"], REQUESTS, hardware, 8) == waits
