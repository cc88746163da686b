"""Unmet demand becomes a request to Ray for GPUs, and idle nodes are released."""

from fractions import Fraction

import pytest

from fma_ray.config.schema import Autoscaling
from fma_ray.controller.launchers.autoscaler import LATE_FOR_S, Autoscaler, GpuNode
from fma_ray.scheduling import UnmetDemand

BUSY = GpuNode(id="busy", gpus=4, in_use=True)
IDLE = GpuNode(id="idle", gpus=1, in_use=False)


def demand(fraction="1", devices=1, engines=1, only_late=False):
    unmet = UnmetDemand(
        fraction=Fraction(fraction), devices=devices, engines=engines, only_late=only_late
    )
    return {"a": unmet}


ONE_GPU = demand()
LATE = demand(only_late=True)


def make_autoscaler(**settings):
    return Autoscaler(Autoscaling(**{"enabled": True, "idle_time": 100, "cooldown": 30} | settings))


@pytest.mark.parametrize(
    ("fraction", "devices", "engines", "extra"),
    [("0.6", 1, 3, [1, 1, 1]), ("0.1", 1, 20, [1, 1]), ("1", 2, 2, [2, 2])],
)
def test_whole_gpus_are_requested_on_top_of_those_present(fraction, devices, engines, extra):
    autoscaler = make_autoscaler()
    autoscaler.update(demand(fraction, devices, engines), [BUSY], 0)
    assert autoscaler.bundles == [*extra, 4]
    expected = f"{sum(extra)} more GPUs are needed, for a. They are requested from Ray"
    assert autoscaler.note.startswith(expected)


def test_lateness_counts_only_once_it_has_lasted_though_it_may_come_and_go():
    autoscaler = make_autoscaler()
    for now_s, unmet in [(0, LATE), (1, {}), (40, LATE), (45, {})]:
        autoscaler.update(unmet, [BUSY], now_s)
        assert autoscaler.bundles == []
    autoscaler.update(LATE, [BUSY], 40 + LATE_FOR_S)
    assert autoscaler.bundles == [1, 4]


def test_a_new_node_starts_a_cool_down_and_the_request_lapses_after_the_shortage():
    autoscaler = make_autoscaler()
    both = [BUSY, GpuNode(id="new", gpus=1, in_use=True)]
    for now_s, unmet, nodes, bundles in [
        (0, ONE_GPU, [BUSY], [1, 4]),
        (5, ONE_GPU, both, [1, 4]),
        (35, ONE_GPU, both, [1, 1, 4]),
        (64, {}, both, [1, 1, 4]),
        (65, {}, both, []),
    ]:
        autoscaler.update(unmet, nodes, now_s)
        assert autoscaler.bundles == bundles


def test_demand_that_a_new_node_does_not_meet_brings_no_further_node():
    autoscaler = make_autoscaler()
    nodes = [BUSY]
    for now_s in range(1000):
        autoscaler.update(ONE_GPU, nodes, now_s)
        if len(autoscaler.bundles) > len(nodes):
            nodes.append(GpuNode(id=str(now_s), gpus=1, in_use=False))
    assert len(nodes) == 2


def test_a_shortage_keeps_no_idle_node_that_is_too_small_for_it_and_the_head_always_stays():
    autoscaler = make_autoscaler(idle_time=0)
    head = GpuNode(id="head", gpus=1, in_use=False, releasable=False)
    for now_s in range(3):
        autoscaler.update(demand(devices=8), [BUSY, IDLE, head], now_s)
    assert autoscaler.released_nodes == {"idle"}
    assert autoscaler.bundles == [1, 4, 8]


def test_an_idle_node_is_released_and_is_the_first_to_be_taken_back():
    autoscaler = make_autoscaler()
    for now_s, released in [(0, set()), (99, set()), (100, {"idle"})]:
        autoscaler.update({}, [BUSY, IDLE], now_s)
        assert autoscaler.released_nodes == released
    for now_s in (101, 102):
        autoscaler.update(ONE_GPU, [BUSY, IDLE], now_s)
        assert (autoscaler.released_nodes, autoscaler.bundles) == (set(), [])


def test_with_autoscaling_off_it_only_says_what_is_missing():
    autoscaler = make_autoscaler(enabled=False)
    autoscaler.update(ONE_GPU, [IDLE], 0)
    assert autoscaler.note.startswith("1 more GPU is needed, for a. Add a node")
    autoscaler.update({}, [IDLE], 1000)
    assert (autoscaler.bundles, autoscaler.released_nodes, autoscaler.note) == ([], set(), None)
