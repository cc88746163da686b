"""The simulator gives the expected delays in cases that are small enough to work out on paper."""

import pytest

from fma_ray.errors import FmaError
from fma_ray.simulation.study import fewest_gpus
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest, synthetic
from tests.simulation.runs import config_of, hardware_of, run

# While the first request to `a` runs, from 1 s to 11 s, one arrives for `b` and two more for `a`.
REQUESTS = [
    SimulatedRequest(0, "a", 10),
    SimulatedRequest(2, "b", 1),
    SimulatedRequest(4, "a", 1),
    SimulatedRequest(7, "a", 9),
]
SHORT_BESIDE_LONG = [SimulatedRequest(0, "a", 200), SimulatedRequest(101, "b", 1)]


def test_a_busy_engine_gets_its_time_slice_and_drains_before_the_switch():
    result = run(REQUESTS, can_pause=False)
    assert [(served.model, served.wait_s, served.start) for served in sorted(result.served)] == [
        ("a", 1, "hot"),
        ("b", 11, "hot"),
        ("a", 0, "awake"),
        ("a", 9, "hot"),
    ]
    spans = [(span.model, span.from_s, span.to_s) for span in result.spans]
    assert spans[:2] == [("a", 1, 11), ("b", 13, 14)]


def test_a_long_request_is_paused_for_a_short_one_and_the_pause_counts_as_delay():
    result = run(SHORT_BESIDE_LONG)
    short, long = result.served
    assert short.wait_s < 10
    # It is paused for two switches and for the short request.
    assert (long.wait_s, long.paused_s, long.slowdown) == pytest.approx((1, 5, 1))
    assert result.end_s == pytest.approx(206)
    summary = summarise(result, 1).models["a"]
    assert (summary.wait_max_s, summary.delay_max_s, summary.paused) == (1, 6, 1)


def test_a_pause_includes_the_prefill_of_the_prompt_and_of_the_output_so_far():
    result = run(SHORT_BESIDE_LONG, prompt_tokens=1000, tokens_per_s=10, prefill_tokens_per_s=500)
    ran_s = result.spans[0].to_s - result.spans[0].from_s
    assert result.served[-1].paused_s == pytest.approx(5 + (1000 + 10 * ran_s) / 500)


@pytest.mark.parametrize(
    ("fields", "hardware"),
    [({}, {"can_pause": False}), ({"engine": "own:Engine"}, {}), ({"drain_timeout": "1h"}, {})],
)
def test_behind_an_engine_that_may_not_pause_a_request_waits_for_the_drain(fields, hardware):
    result = run(SHORT_BESIDE_LONG, config_of(**fields), **hardware)
    assert [served.delay_s for served in result.served] == [1, 102]
    assert result.cut_off == 0


@pytest.mark.parametrize(("gpus", "fields"), [(2, {}), (1, {"gpu": 0.5})])
def test_with_room_for_both_models_each_wakes_only_once(gpus, fields):
    summary = summarise(run(REQUESTS, config_of(**fields), gpus=gpus), 1)
    assert (summary.wait_max_s, summary.switches) == (1, 2)


def test_refusals_and_cut_offs_are_counted():
    requests = [*REQUESTS, SimulatedRequest(6.5, "b", 1)]
    summary = summarise(run(requests, config_of(max_queue=1, drain_timeout=2)), 1)
    assert (summary.requests, summary.served, summary.refused, summary.cut_off) == (5, 4, 1, 1)


def test_a_seed_gives_the_same_run_and_another_seed_does_not():
    first, again, other = (run(synthetic("ab", [3, 1], 1, 200, seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_gap_of_months_takes_no_time_to_simulate():
    result = run([*REQUESTS, SimulatedRequest(3e7, "b", 1)])
    assert result.served[-1].wait_s == 2


@pytest.mark.parametrize("seed", range(3))
def test_with_every_limit_at_work_each_request_ends_once(seed):
    names = "abcdef"
    requests = [
        request._replace(duration_s=request.duration_s**2)
        for request in synthetic(names, [9, 5, 3, 2, 1, 1], 0.5, 400, seed)
    ]
    config = config_of(names, {"sleepers_per_gpu": 2, "host_memory": "50GiB"}, gpu=0.5)
    limits = {"switch_s": None, "concurrency": 4, "half_speed_at": 8, "prefill_tokens_per_s": 9000}
    result = run(requests, config, **limits)
    assert sorted(served.at_s for served in result.served) == [each.at_s for each in requests]
    assert result.cut_off == 0
    assert summarise(result, 1).paused > 0


def search(config, requests, target_s, **hardware):
    """Return the fewest GPUs, their result, and the numbers that were tried."""
    tried = []
    found = fewest_gpus(
        config, hardware_of(**hardware), requests, target_s, lambda gpus, _: tried.append(gpus)
    )
    return *found, tried


def test_the_search_doubles_and_bisects_to_the_fewest_gpus():
    requests = [SimulatedRequest(at_s=0, model=name, duration_s=10) for name in "abc"]
    gpus, result, tried = search(config_of("abcdef"), requests, 3)
    assert (gpus, tried) == (3, [1, 2, 4, 3])
    assert summarise(result, gpus).wait_max_s <= 3


def test_the_search_counts_the_time_paused():
    requests = [
        SimulatedRequest(0, "a", 1000),
        *(SimulatedRequest(100 * turn, "b", 1) for turn in range(1, 9)),
    ]
    assert summarise(run(requests), 1).wait_p99_s <= 20
    assert search(config_of(), requests, 20)[0] == 2


def test_the_search_adds_gpus_for_load_unless_replicas_max_is_the_limit():
    requests = [SimulatedRequest(at_s, "a", 10) for at_s in range(600)]  # 10 run at once.
    replicas = {"max": 8, "requests_each": 4}
    assert search(config_of("a", replicas=replicas), requests, 60, concurrency=4)[0] == 3
    with pytest.raises(FmaError, match=r"No number .* replicas.max is the limit.* Raise it for a"):
        search(config_of("a", replicas=replicas | {"max": 2}), requests, 60, concurrency=4)
