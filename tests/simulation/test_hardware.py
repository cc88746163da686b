"""Each of the simulator's assumptions about engines, memory and switches has its effect."""

import pytest

from fma_ray.config import ConfigError
from fma_ray.scheduling.actions import EventKind
from fma_ray.simulation.workload import SimulatedRequest
from tests.simulation.runs import GIB, SPEEDS, config_of, run, waits_s

IN_TURN = [SimulatedRequest(0, "a", 1), SimulatedRequest(50, "b", 1)]


@pytest.mark.parametrize(
    ("fields", "hardware"), [({}, {"concurrency": 2}), ({"args": "--max-num-seqs 2"}, {})]
)
def test_requests_beyond_an_engines_limit_wait_in_its_queue(fields, hardware):
    result = run([SimulatedRequest(0, "a", 10)] * 5, config_of(**fields), **hardware)
    assert waits_s(result) == [1, 1, 11, 11, 21]


def test_a_request_is_slowed_only_while_others_run_beside_it():
    result = run([SimulatedRequest(0, "a", 10), SimulatedRequest(3, "a", 2)], half_speed_at=1)
    assert [served.slowdown for served in result.served] == pytest.approx([2, 1.2])
    assert result.end_s == pytest.approx(13)


def test_models_that_share_a_gpu_share_its_compute():
    requests = [SimulatedRequest(0, "a", 10), SimulatedRequest(3, "b", 2)]
    shared, apart = (run(requests, config_of(gpu=0.5)), run(requests, gpus=2))
    assert [served.slowdown for served in shared.served] == pytest.approx([2, 1.2])
    assert [served.slowdown for served in apart.served] == pytest.approx([1, 1])


def test_a_wake_takes_the_size_of_the_weights_over_the_speed_of_the_links():
    assert waits_s(run(IN_TURN, measured_weights={"b": 24 * GIB}, **SPEEDS)) == [1, 3]
    assert waits_s(run(IN_TURN, config_of(gpu=2), gpus=2, **SPEEDS)) == [0.5, 0.5]


def test_a_first_sleep_has_to_store_the_weights():
    assert waits_s(run(IN_TURN, config_of(preload=False), **SPEEDS)) == [30, 4 + 30]


def test_weights_beyond_the_host_memory_budget_wake_from_the_disk():
    config = config_of(budgets={"host_memory": "50%"})
    assert waits_s(run(IN_TURN, config, host_bytes=36 * GIB, **SPEEDS)) == [1, 1]
    assert waits_s(run(IN_TURN, config, host_bytes=34 * GIB, **SPEEDS)) == [1, 8]


def test_without_room_on_the_disk_either_a_model_has_to_start():
    result = run(IN_TURN, host_bytes=16 * GIB, disk_bytes=8 * GIB, **SPEEDS)
    assert result.event_counts[EventKind.START] > 0


def test_only_weights_that_were_measured_can_be_too_large():
    assert len(run(IN_TURN, gpu_bytes=8 * GIB).served) == 2
    with pytest.raises(ConfigError, match="never fit"):
        run(IN_TURN, gpu_bytes=8 * GIB, measured_weights={"a": 15 * GIB})


def test_a_wake_beside_a_start_waits_only_for_the_profiling():
    requests = [SimulatedRequest(0, "cold", 1), SimulatedRequest(1, "a", 1)]
    config = config_of(["a", "cold"], gpu=0.5)
    config.models["cold"] = config.models["cold"].model_copy(update={"preload": False})
    assert waits_s(run(requests, config, profile_fraction=0.5)) == [30, 15]
