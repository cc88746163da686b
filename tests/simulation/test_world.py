"""Cases small enough to work out by hand, for the simulator and the benchmark's baselines."""

import pytest

from benchmarks import baselines
from fma_ray.config import from_data
from fma_ray.simulation.simulator import Hardware
from fma_ray.simulation.study import simulate
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import Request, synthetic

# While `a` runs from 1 s to 11 s, `b` comes, and then `a` twice more.
REQUESTS = [Request(0, "a", 10), Request(2, "b", 1), Request(4, "a", 1), Request(7, "a", 9)]


def run(requests, gpus=1, **fields):
    config = from_data({"models": {m: {"model": m, "preload": True, **fields} for m in "ab"}})
    return simulate(config, Hardware(gpus=gpus), requests)


def test_a_turn_a_drain_and_two_switches():
    record = run(REQUESTS)
    assert [served[1:] for served in sorted(record.served)] == [
        ("a", 1, "hot"),
        ("b", 11, "hot"),
        ("a", 0, "awake"),
        ("a", 9, "hot"),
    ]
    assert [(s.model, s.from_s, s.to_s) for s in record.spans][:2] == [("a", 1, 11), ("b", 13, 14)]


@pytest.mark.parametrize(
    ("rule", "waits"),
    [(baselines.arrival_order, [1, 9, 11, 12]), (baselines.until_idle, [0, 0, 1, 16])],
)
def test_the_baselines(rule, waits):
    assert baselines.waits_under(rule, ["a", "b"], REQUESTS, Hardware(gpus=1), 8) == waits


@pytest.mark.parametrize("options", [{"gpus": 2}, {"gpu": 0.5}])
def test_with_room_for_both_nobody_switches(options):
    summary = summarise(run(REQUESTS, **options), 1)
    assert (summary.wait_max_s, summary.switches) == (1, 2)


def test_refusals_and_cut_offs_are_counted():
    requests = [*REQUESTS, Request(6.5, "b", 1)]
    summary = summarise(run(requests, max_queue=1, drain_timeout=2), 1)
    assert (summary.requests, summary.served, summary.refused, summary.cut_off) == (5, 4, 1, 1)


def test_a_seed_gives_the_same_run_and_another_seed_does_not():
    first, again, other = (run(synthetic("ab", [3, 1], 1, 200, seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_gap_of_months_takes_no_time_to_simulate():
    record = run([*REQUESTS, Request(3e7, "b", 1)])
    assert record.served[-1].wait_s == 2
