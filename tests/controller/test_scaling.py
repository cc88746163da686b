"""From demand that is not met to GPUs asked of Ray, and from idleness to nodes given up."""

from fractions import Fraction

import pytest

from fma_ray.config.schema import Autoscaling
from fma_ray.controller.scaling import LATE_FOR_S, GpuNode, Scaling
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import shortage
from fma_ray.scheduling.events import FetchFinished
from fma_ray.scheduling.shortage import ResourceDemand
from tests.scheduling.world import BROKEN, GIB, World, policy

BUSY, IDLE = GpuNode("n", 4, in_use=True), GpuNode("m", 1, in_use=False)
WHOLE = {"a": ResourceDemand(Fraction(1), 1, 1, only_late=False)}
LATE = {"a": ResourceDemand(Fraction(1), 1, 1, only_late=True)}


def scaling(**settings):
    return Scaling(Autoscaling(**{"enabled": True, "idle_time": 100, "cooldown": 30} | settings))


def wants(world):
    found = shortage.wants(world.core.books, world.now_s)
    return {
        name: (round(float(w.part), 3), w.devices, w.engines, w.only_late)
        for name, w in found.items()
    }


def test_refusals_are_remembered_for_a_while_and_unmet_claims_for_good():
    world = World("A", a=policy(min_replicas=3, max_replicas=3), b=policy(0.25), c=policy(2))
    world.ask("b1")
    world.ask("c1")
    assert wants(world) == {"a": (1, 1, 2, False), "b": (0.25, 1, 1, False), "c": (1, 2, 1, False)}
    world.wait(shortage.REFUSAL_MEMORY_S)
    assert list(wants(world)) == ["a"]


def test_a_refusal_is_forgotten_once_there_is_a_place():
    world = World("A", a=policy(min_replicas=1))
    world.ask("b1")
    world.join("x", "n2", "")
    assert wants(world) == {}
    assert (world.fetched("b2", "x"), wants(world)) == (["start b as e1 on x0"], {})


def test_a_model_that_no_such_gpu_could_hold_asks_for_none():
    world = World("", capacity=DeviceCapacity(24 * GIB), a=policy("30GiB"))
    world.ask("a1")
    assert wants(world) == {}


def test_a_model_whose_starts_fail_asks_for_none():
    world = World("A", "", a=policy(max_replicas=2))
    world.load("a", 100)
    assert world.wait(5) + world(FetchFinished("h", "a", BROKEN)) == ["fetch a on h"]
    assert wants(world) == {}


def test_a_wait_counts_once_it_is_over_its_bound():
    world = World("Ab")
    world.load("a", 1)
    world.ask("b1")
    world.wait(30)
    assert wants(world) == {}
    world.wait(1)
    assert wants(world) == {"b": (1, 1, 1, True)}


@pytest.mark.parametrize(
    ("part", "devices", "engines", "extra"),
    [("0.6", 1, 3, [1, 1, 1]), ("0.1", 1, 20, [1, 1]), ("1", 2, 2, [2, 2])],
)
def test_whole_gpus_are_asked_for_beyond_those_that_there_are(part, devices, engines, extra):
    state = scaling()
    state.step({"a": ResourceDemand(Fraction(part), devices, engines, False)}, [BUSY], 0)
    assert state.bundles == [*extra, 4]
    assert state.note.startswith(f"{sum(extra)} more GPUs are needed, for a. They are asked of Ray")


def test_lateness_has_to_last_though_it_may_come_and_go():
    state = scaling()
    for now_s, seen in [(0, LATE), (1, {}), (40, LATE), (45, {})]:
        state.step(seen, [BUSY], now_s)
        assert state.bundles == []
    state.step(LATE, [BUSY], 40 + LATE_FOR_S)
    assert state.bundles == [1, 4]


def test_a_new_node_gets_a_cool_down_before_more_are_asked_for_and_the_request_then_lapses():
    state, both = scaling(), [BUSY, GpuNode("new", 1, in_use=True)]
    steps = [(0, WHOLE, [BUSY], [1, 4]), (5, WHOLE, both, [1, 4]), (35, WHOLE, both, [1, 1, 4])]
    steps += [(64, {}, both, [1, 1, 4]), (65, {}, both, [])]
    for now_s, seen, nodes, bundles in steps:
        state.step(seen, nodes, now_s)
        assert state.bundles == bundles


def test_demand_that_a_new_node_does_not_meet_brings_no_further_one():
    state, nodes = scaling(), [BUSY]
    for now_s in range(1000):
        state.step(WHOLE, nodes, now_s)
        nodes += [GpuNode(str(now_s), 1, in_use=False)] * (len(state.bundles) > len(nodes))
    assert len(nodes) == 2


def test_a_shortage_keeps_no_idle_node_that_is_too_small_for_it_and_the_head_always_stays():
    state, head = scaling(idle_time=0), GpuNode("head", 1, in_use=False, may_go=False)
    for now_s in range(3):
        state.step({"a": ResourceDemand(Fraction(1), 8, 1, False)}, [BUSY, IDLE, head], now_s)
    assert (state.dormant, state.bundles) == ({"m"}, [1, 4, 8])


def test_an_idle_node_is_given_up_and_is_the_first_to_be_taken_back():
    state = scaling()
    for now_s, dormant in [(0, set()), (99, set()), (100, {"m"})]:
        state.step({}, [BUSY, IDLE], now_s)
        assert state.dormant == dormant
    for now_s in (101, 102):
        state.step(WHOLE, [BUSY, IDLE], now_s)
        assert (state.dormant, state.bundles) == (set(), [])


def test_with_the_autoscaler_off_it_only_says_what_is_missing():
    state = scaling(enabled=False)
    state.step(WHOLE, [IDLE], 0)
    assert state.note.startswith("1 more GPU is needed, for a. Add a node")
    state.step({}, [IDLE], 1000)
    assert (state.bundles, state.dormant, state.note) == ([], set(), None)
