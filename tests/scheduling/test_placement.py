"""The devices on which a request's model wakes or starts."""

import pytest

from tests.scheduling.world import TIME_SLICE_S, World

# The devices, the engines that are busy, and the first action for a request for a.
PLACES = {
    "awake before hot": (("a", "A"), "", "admit a1 to a@d1 (awake)"),
    "hot before warm": (("aB", ""), "b", "drain b"),
    "the sleeper on an empty device": (("aB", "a"), "", "wake a@d1"),
    "the sleeper beside an idle model": (("aB", "aC"), "b", "sleep c"),
}


@pytest.mark.parametrize("rule", PLACES)
def test_a_request_takes(rule):
    devices, busy, expected = PLACES[rule]
    world = World(*devices)
    for engine in busy:
        world.set_load(engine, 1)
    assert (world.request("a1") or world.advance(TIME_SLICE_S)) == [expected]


def test_a_start_takes_a_free_device_and_else_the_one_whose_models_are_least_used():
    assert World("A", "").request_and_fetch("b1") == ["start b as e1 on d1"]
    for popular, other in ("ab", "ba"):
        world = World("A", "B")
        world.set_load(popular, 0, 100)
        assert world.request_and_fetch("c1") == [f"sleep {other}"]


def test_warm_is_chosen_over_hot_once_the_wait_looks_longer_than_a_start():
    world = World("aB", "")
    world.set_load("b", 1)
    assert world.request("a1") + world.advance(20) == ["drain b"]
    assert world.advance(80) == ["fetch a on main", "reopen b"]
    assert world.fetched("a") == ["start a as e1 on d1"]


def test_a_waiter_moves_to_whichever_of_its_devices_falls_idle_first():
    world = World("aB", "aC")
    world.set_load("b", 1)
    world.set_load("c", 5)
    assert world.request("a1") + world.advance(TIME_SLICE_S) == ["drain b"]
    assert sorted(world.set_load("c", 0)) == ["reopen b", "sleep c"]
