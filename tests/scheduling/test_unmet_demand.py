"""The demand that the scheduler reports for Ray's autoscaler."""

from fractions import Fraction

from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import UnmetDemand, events
from fma_ray.scheduling.policy.unmet_demand import NO_PLACE_MEMORY_S
from tests.scheduling.world import BROKEN, GIB, World, policy


def unmet(world):
    return world.queries.unmet_demand(world.now_s)


def demand(fraction=1, devices=1, engines=1, only_late=False):
    return UnmetDemand(
        fraction=Fraction(fraction), devices=devices, engines=engines, only_late=only_late
    )


def test_a_rejected_request_counts_for_a_while_and_an_unplaced_pin_for_good():
    world = World("A", a=policy(min_replicas=3, max_replicas=3), b=policy(0.25), c=policy(2))
    world.request("b1")
    world.request("c1")
    assert unmet(world) == {"a": demand(engines=2), "b": demand("1/4"), "c": demand(devices=2)}
    world.advance(NO_PLACE_MEMORY_S)
    assert list(unmet(world)) == ["a"]


def test_a_rejected_request_is_forgotten_once_there_is_a_place():
    world = World("A", a=policy(min_replicas=1))
    world.request("b1")
    world.join("x", "n2", "")
    assert unmet(world) == {}
    assert (world.request_and_fetch("b2", "x"), unmet(world)) == (["start b as e1 on x0"], {})


def test_a_request_that_was_served_does_not_ask_for_its_node_again_once_that_is_released():
    world = World("A", a=policy(min_replicas=1))
    world.request("b1", device_wait_s=600)
    world.join("x", "n2", "")
    world.fetched("b", "x")
    assert any("b1" in action for action in world.ready("e1", start="warm"))
    world.send(events.LauncherLost("x"))
    assert unmet(world) == {}


def test_a_model_that_no_such_gpu_could_hold_asks_for_none():
    world = World("", capacity=DeviceCapacity(24 * GIB), a=policy("30GiB"))
    world.request("a1")
    assert unmet(world) == {}


def test_a_model_whose_starts_fail_asks_for_none():
    world = World("A", "", a=policy(max_replicas=2))
    world.set_load("a", 100)
    assert world.advance(5) + world.fetched("a", error=BROKEN) == ["fetch a on main"]
    assert unmet(world) == {}


def test_a_wait_counts_once_it_is_over_max_wait():
    world = World("Ab")
    world.set_load("a", 1)
    world.request("b1")
    world.advance(30)
    assert unmet(world) == {}
    world.advance(1)
    assert unmet(world) == {"b": demand(only_late=True)}
