"""Models of one group take turns in one engine, at the costs that the simulator assumes."""

import pytest

from fma_ray.config import from_data
from fma_ray.simulation.groups import assume_groups
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest, synthetic
from tests.simulation.runs import GIB, SPEEDS, config_of, run, waits_s


def in_turn(names):
    return [SimulatedRequest(100 * turn, name, 1) for turn, name in enumerate(names)]


def run_shared(requests, config, **hardware):
    return run(requests, config, groups=assume_groups(config.models, 1), **SPEEDS | hardware)


def test_a_first_load_reads_the_checkpoint_and_a_later_swap_only_copies_the_image():
    result = run_shared(in_turn("abcab"), config_of("abc", preload=False))
    first_load_s = 8 + 1 + 4
    # The first swap also waits for the engine's own image.
    assert waits_s(result) == [30, 4 + first_load_s, first_load_s, 1, 1]
    summary = summarise(result, 1)
    assert (summary.swaps, summary.first_loads, summary.starts, summary.switches) == (4, 2, 1, 5)
    assert [span.model for span in result.spans] == list("abcab")


def test_a_swap_in_an_awake_engine_needs_no_sleep():
    result = run_shared(in_turn("abab"), config_of(preload=False), switch_overhead_s=6)
    assert [served.wait_s for served in result.served[2:]] == pytest.approx([3 + 1, 3 + 1])


@pytest.mark.parametrize(("share_engine", "engines"), [(True, 1), (False, 5)])
def test_preloaded_fine_tunes_need_one_engine_unless_they_opt_out(share_engine, engines):
    result = run_shared(in_turn("abcde"), config_of("abcde", share_engine=share_engine))
    assert waits_s(result) == [1] * 5
    assert result.peak_engines == engines


def test_an_image_that_the_budgets_cannot_keep_has_to_be_loaded_again():
    config = config_of("abc", {"host_memory": "20GiB", "disk": "0%"}, preload=False)
    summary = summarise(run_shared(in_turn("abc" * 3), config), 1)
    assert (summary.starts, summary.peak_engines) == (1, 1)
    assert summary.first_loads > 2
    assert summary.drops > 0


@pytest.mark.parametrize("seed", range(3))
def test_with_every_limit_at_work_each_request_ends_once(seed):
    names = "abcdefgh"
    requests = [
        request._replace(duration_s=request.duration_s**2)
        for request in synthetic(names, [9, 5, 3, 2, 1, 1, 1, 1], 0.2, 1500, seed)
    ]
    config = config_of(names, {"sleepers_per_gpu": 2, "host_memory": "40GiB"}, gpu=0.5)
    result = run_shared(requests, config, disk_bytes=40 * GIB)
    assert sorted(served.at_s for served in result.served) == [each.at_s for each in requests]
    assert result.cut_off == 0
    assert result.swaps


def test_assumed_groups_follow_the_models_order_and_their_settings():
    keys = [{}, {}, {}, {}, {"args": "--dtype half"}, {"gpu": 0.5}]
    keys += [{"share_engine": False}, {"gpu": 2}, {"engine": "own:Engine"}]
    models = {name: {"model": name} | each for name, each in zip("abcdefghi", keys, strict=True)}
    config = from_data({"models": models})
    groups = assume_groups(config.models, 2)
    members = {"".join(n for n in groups if groups[n] == group) for group in groups.values()}
    assert members == {"ac", "bd", "e", "f"}
    assert assume_groups(config.models, 0) == {}
