"""Where a request goes, and the engines that are started ahead of need."""

import pytest

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import SleeperLimits
from fma_ray.scheduling.events import EngineExited, FetchFinished, LauncherLost
from tests.scheduling.world import BROKEN, TURN_S, World, policy

PLACES = {
    "awake before hot": (("a", "A"), "", "grant a1 a@d1 awake"),
    "hot before warm": (("aB", ""), "b", "closegate b"),
    "the copy on an empty device": (("aB", "a"), "", "wake a@d1"),
    "the copy beside an idle model": (("aB", "aC"), "b", "sleep c"),
}


@pytest.mark.parametrize("rule", PLACES)
def test_a_request_takes(rule):
    devices, busy, expected = PLACES[rule]
    world = World(*devices)
    for engine in busy:
        world.load(engine, 1)
    assert (world.ask("a1") or world.wait(TURN_S)) == [expected]


def test_a_start_takes_a_free_device_and_else_the_one_whose_models_are_least_used():
    assert World("A", "").fetched("b1") == ["start b as e1 on d1"]
    for popular, other in ("ab", "ba"):
        world = World("A", "B")
        world.load(popular, 0, 100)
        assert world.fetched("c1") == [f"sleep {other}"]


def test_warm_is_chosen_over_hot_once_the_wait_looks_longer_than_a_start():
    world = World("aB", "")
    world.load("b", 1)
    assert world.ask("a1") + world.wait(20) == ["closegate b"]
    assert world.wait(80) == ["fetch a on h", "reopengate b"]
    assert world(FetchFinished("h", "a")) == ["start a as e1 on d1"]


def test_a_waiter_moves_to_whichever_of_its_devices_falls_idle_first():
    world = World("aB", "aC")
    world.load("b", 1)
    world.load("c", 5)
    assert world.ask("a1") + world.wait(TURN_S) == ["closegate b"]
    assert sorted(world.load("c", 0)) == ["reopengate b", "sleep c"]


def test_preloads_go_one_to_a_device_at_a_time_and_then_sleep():
    world = World("", "", **dict.fromkeys("abc", policy(preload=True)))
    assert world.at_boot == ["fetch a on h", "fetch b on h"]
    assert world(FetchFinished("h", "a")) + world.awoke("e1", "warm") == [
        "start a as e1 on d0",
        "sleep e1",
    ]
    assert world.core.preloading(world.now_s)
    assert world.slept("e1") == ["fetch c on h"]


def test_a_preload_evicts_nobody_and_displaces_no_busy_model():
    full = World("a", limits=SleeperLimits(sleepers_per_device=0), b=policy(preload=True))
    assert (full.at_boot + full.wait(60), full.core.preloading(full.now_s)) == ([], False)
    world = World("A")
    world.load("a", 1)
    assert world.configure(b=policy(preload=True)) + world.wait(60) == []
    assert world.load("a", 0) + world.wait(10) == ["fetch b on h"]


def test_a_request_shares_a_preloads_start_and_keeps_it_awake():
    world = World(a=policy(preload=True))
    world(FetchFinished("h", "a"))
    assert world.ask("a1") + world.awoke("e1", "warm") == ["grant a1 e1 warm"]


def test_a_preload_that_fails_is_tried_again_after_longer_and_longer_pauses():
    world = World(a=policy(preload=True))
    for number, pause_s in enumerate([4, 16, 64], 1):
        assert world(FetchFinished("h", "a")) == [f"start a as e{number} on d0"]
        assert world(EngineExited(f"e{number}", BROKEN)) + world.wait(pause_s - 0.1) == []
        assert world.wait(0.2) == ["fetch a on h"]
    world(FetchFinished("h", "a"))
    assert world.awoke("e4", "warm") + world.slept("e4") + world.wait(1000) == ["sleep e4"]


def test_a_preloaded_model_is_loaded_again_when_its_host_is_lost():
    world = World("a", a=policy(preload=True))
    assert world.at_boot + world.join("x", "n2", "") == []
    assert world(LauncherLost("h")) == ["fetch a on x"]


def contended(other_device, **limits):
    """`a` has had to wait for `b`. Return the world, and what follows."""
    world = World("aB", other_device, limits=SleeperLimits(**limits))
    world.load("b", 1)
    world.ask("a1")
    world.wait(9)
    world.load("b", 0)
    world.slept("b")
    world.awoke("a")
    world.load("a", 1, 20)
    return world, world.wait(5)


def test_a_model_that_has_waited_for_another_gets_a_copy_on_a_quiet_device():
    world, actions = contended("c")
    assert actions + world(FetchFinished("h", "a")) == ["fetch a on h", "start a as e1 on d1"]
    assert world.awoke("e1", "warm") == ["sleep e1"]
    assert world.routes["a"] == ("a",)


@pytest.mark.parametrize("limits", [{"sleepers_per_device": 1}, {"spare_copies": False}])
def test_a_copy_takes_no_models_only_place_and_can_be_turned_off(limits):
    assert contended("cd", **limits)[1] == []


def test_a_switch_between_idle_models_earns_no_copy():
    world = World("aB", "", limits=SleeperLimits())
    world.ask("a1")
    world.slept("b")
    assert world.awoke("a") + world.load("a", 0, 100) + world.wait(60) == ["grant a1 a hot"]


@pytest.mark.parametrize(("part_done", "expected"), [(0.5, ["stop e1"]), (0.9, [])])
def test_a_copys_start_gives_way_to_a_request_unless_it_is_nearly_done(part_done, expected):
    world, _ = contended("c")
    world(FetchFinished("h", "a"))
    world.wait(part_done * world.core.books.models["a"].history.cost_s[EngineState.STARTING])
    assert world.ask("c1") == expected
    assert world.wait(10) == ["stop e1"] * (not expected)  # It was not as near as it seemed.
    assert world(EngineExited("e1")) == ["wake c"]
