"""The bursty traffic, and the number of GPUs that it is given."""

from collections import Counter
from statistics import median

from benchmarks import bursty
from fma_ray.simulation.workload import SimulatedRequest

DAY_S = 24 * 3600


def test_a_model_counts_once_however_many_requests_it_has():
    requests = [
        SimulatedRequest(0, "a", 1000),
        SimulatedRequest(1, "a", 900),
        SimulatedRequest(100, "b", 20),
        SimulatedRequest(110, "c", 5),
    ]
    assert [bursty.busy_models(requests, fraction) for fraction in (0.5, 0.99, 1)] == [1, 2, 3]
    assert bursty.gpus_for(requests) == 4


def test_the_traffic_is_skewed_and_drifts_and_follows_the_day():
    requests = bursty.generate(bursty.FAMILY["sparse"], seed=0)
    by_model = Counter(request.model for request in requests)
    assert max(by_model.values()) > 20 * median(by_model.values())
    days = [Counter(r.model for r in requests if r.at_s // DAY_S == day) for day in range(21)]
    assert len({day.most_common(1)[0][0] for day in days}) > 1
    by_hour = Counter(request.at_s % DAY_S // 3600 for request in requests)
    assert by_hour[12] > 2 * by_hour[0]
    durations_s = sorted(request.duration_s for request in requests)
    assert durations_s[0] == 5
    assert durations_s[-100] > 180
