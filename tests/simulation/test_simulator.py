"""The simulator gives the expected waits in cases that are small enough to work out on paper."""

import math

import pytest

from fma_ray.config import from_data
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.study import fewest_gpus, simulate
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest, synthetic

# While the first request to `a` runs, from 1 s to 11 s, one arrives for `b` and two more for `a`.
REQUESTS = [
    SimulatedRequest(0, "a", 10),
    SimulatedRequest(2, "b", 1),
    SimulatedRequest(4, "a", 1),
    SimulatedRequest(7, "a", 9),
]


def run(requests, gpus=1, **fields):
    models = {name: {"model": name, "preload": True, **fields} for name in "ab"}
    return simulate(
        from_data({"models": models}),
        SimulatedHardware(gpus=gpus, switch_s=2, half_speed_at=math.inf),
        requests,
    )


def test_a_busy_engine_gets_its_time_slice_and_drains_before_the_switch():
    result = run(REQUESTS)
    assert [(served.model, served.wait_s, served.start) for served in sorted(result.served)] == [
        ("a", 1, "hot"),
        ("b", 11, "hot"),
        ("a", 0, "awake"),
        ("a", 9, "hot"),
    ]
    spans = [(span.model, span.from_s, span.to_s) for span in result.spans]
    assert spans[:2] == [("a", 1, 11), ("b", 13, 14)]


@pytest.mark.parametrize("options", [{"gpus": 2}, {"gpu": 0.5}])
def test_with_room_for_both_models_each_wakes_only_once(options):
    summary = summarise(run(REQUESTS, **options), 1)
    assert (summary.wait_max_s, summary.switches) == (1, 2)


def test_refusals_and_cut_offs_are_counted():
    requests = [*REQUESTS, SimulatedRequest(6.5, "b", 1)]
    summary = summarise(run(requests, max_queue=1, drain_timeout=2), 1)
    assert (summary.requests, summary.served, summary.refused, summary.cut_off) == (5, 4, 1, 1)


def test_a_seed_gives_the_same_run_and_another_seed_does_not():
    first, again, other = (run(synthetic("ab", [3, 1], 1, 200, seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_gap_of_months_takes_no_time_to_simulate():
    result = run([*REQUESTS, SimulatedRequest(3e7, "b", 1)])
    assert result.served[-1].wait_s == 2


def test_the_search_doubles_and_bisects_to_the_fewest_gpus():
    config = from_data({"models": {name: {"model": name, "preload": True} for name in "abcdef"}})
    requests = [SimulatedRequest(at_s=0, model=name, duration_s=10) for name in "abc"]
    tried = []
    gpus, result = fewest_gpus(
        config, SimulatedHardware(gpus=1, switch_s=2), requests, 3, lambda n, _: tried.append(n)
    )
    assert (gpus, tried) == (3, [1, 2, 4, 3])
    assert summarise(result, gpus).wait_max_s <= 3
