"""What time slices achieve over many switches, in the simulator."""

import math

import pytest

from fma_ray.config import Config
from fma_ray.simulation.hardware import SimulatedHardware
from fma_ray.simulation.simulator import Simulator
from fma_ray.simulation.summary import summarise
from fma_ray.simulation.workload import SimulatedRequest, synthetic


def simulate(requests, models, **fields):
    settings = {name: {"model": name, "preload": True, **fields} for name in models}
    hardware = SimulatedHardware(gpus=1, switch_s=2, half_speed_at=math.inf)
    return Simulator(Config.model_validate({"models": settings}), hardware).run(sorted(requests))


@pytest.mark.parametrize("others", ["b", "bcd"])
@pytest.mark.parametrize(("times_s", "duration_s"), [(range(1, 1000, 3), 0.1), ([1], 1000)])
def test_switching_takes_a_fifth_of_a_contended_device_at_most(others, times_s, duration_s):
    requests = [SimulatedRequest(at_s, model, duration_s) for model in others for at_s in times_s]
    result = simulate([SimulatedRequest(0, "a", 1000), *requests], "a" + others, max_wait=600)
    # These are whole cycles, each from the end of one of a's time slices to the end of the next.
    began_s, *_, ended_s = [s.to_s for s in result.spans if s.model == "a" and s.to_s < 1000]
    contended = [span for span in result.spans if began_s < span.to_s <= ended_s]
    awake_s = sum(span.to_s - span.from_s for span in contended)
    assert len(contended) > 50
    assert awake_s / (ended_s - began_s) >= 0.8


def test_with_no_max_wait_at_all_every_long_request_still_ends():
    requests = [SimulatedRequest(0, model, 300) for model in "abcd"]
    result = simulate(requests, "abcd", max_wait=0)
    assert (len(result.served), result.cut_off) == (4, 0)
    assert max(served.wait_s for served in result.served) < 4 * (2 + 2 + 1)


@pytest.mark.parametrize(("models", "per_s"), [("ab", 0.5), ("abcd", 1)])
def test_fast_switches_delay_short_requests_no_more_than_draining_does(models, per_s):
    requests = synthetic(models, [1] * len(models), per_s, span_s=1000, seed=0)

    def delay_p99_s(**fields):
        settings = {name: {"model": name, "preload": True, **fields} for name in models}
        simulator = Simulator(
            Config.model_validate({"models": settings}), SimulatedHardware(gpus=1)
        )
        return summarise(simulator.run(requests), gpus=1).delay_p99_s

    assert delay_p99_s() <= 1.1 * delay_p99_s(drain_timeout=3600)
