"""The launchers that a node gets, and the portion of a GPU that a Ray worker holds."""

import pytest

from fma_ray.capacity.launcher_plan import (
    ClusterNode,
    default_cpu_slots,
    plan_launchers,
    worker_portion,
)
from fma_ray.config.schema import Launchers
from fma_ray.errors import FmaError


@pytest.mark.parametrize(
    ("node_gpus", "settings", "expected"),
    [
        (4, {}, [4]),
        (4, {"gpus": 2}, [2]),
        (1, {"gpus": 2}, [1]),
        (5, {"gpus": 2, "per_node": 3}, [2, 2]),
        (1, {"gpus": 0.5}, [0.5]),
        (2, {"gpus": 0.4, "per_node": 9}, [0.4] * 4),
        (1, {"gpus": 0.1, "per_node": 11}, [0.1] * 10),
    ],
)
def test_a_node_gets_the_launchers_that_its_gpus_can_hold(node_gpus, settings, expected):
    plans = plan_launchers(ClusterNode("id", "n", 8, node_gpus), Launchers(**settings), 1)
    assert [plan.gpus for plan in plans] == expected
    assert len({plan.id for plan in plans}) == len(plans)


def test_cpu_slots_are_the_default_only_in_a_cluster_without_gpus():
    plain, with_gpu = ClusterNode("1", "n", 8, 0), ClusterNode("2", "n", 8, 1)
    assert (default_cpu_slots([plain]), default_cpu_slots([plain, with_gpu])) == (1, 0)
    assert [plan.cpu_slots for plan in plan_launchers(plain, Launchers(), 2)] == [2]
    assert plan_launchers(plain, Launchers(), 0) == []


def test_a_head_that_offers_no_cpu_gets_no_launcher():
    assert plan_launchers(ClusterNode("1", "head", 0, 0), Launchers(), 1) == []


@pytest.mark.parametrize(
    ("env", "portion"),
    [
        ({}, 1),
        ({"FMA_GPU_SHARE": "", "GPU_PORTION": "0.25"}, 0.25),
        ({"FMA_GPU_SHARE": "0.5", "GPU_PORTION": "0.25"}, 0.5),
        ({"FMA_GPU_SHARE": "20480"}, 0.25),
        ({"FMA_GPU_SHARE": "20Gi"}, 0.25),
        ({"FMA_GPU_SHARE": "20GiB"}, 0.25),
        ({"FMA_GPU_SHARE": "20G"}, 0.23283),
        ({"FMA_GPU_SHARE": "20000M"}, 0.23283),
        ({"FMA_GPU_SHARE": "2e10"}, 0.23283),
        ({"FMA_GPU_SHARE": "20971520Ki"}, 0.25),
        ({"FMA_GPU_SHARE": "21474836480"}, 0.25),
        ({"FMA_GPU_SHARE": "500m"}, 0.5),
        ({"FMA_GPU_SHARE": "1"}, 1),
        ({"GPU_PORTION": "1.00"}, 1),
    ],
)
def test_a_worker_that_holds_a_fraction_says_so_in_its_environment(env, portion):
    assert worker_portion(env, 80 * 2**30) == portion


def test_a_fraction_that_cannot_be_read_is_not_taken_for_a_whole_gpu():
    with pytest.raises(FmaError, match=r"GPU_PORTION should be .*'NaN'"):
        worker_portion({"GPU_PORTION": "NaN"}, 80 * 2**30)
