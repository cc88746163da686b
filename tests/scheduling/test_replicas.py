"""How many engines of a model are awake: replicas.min, replicas.max and idle_sleep."""

import pytest

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.policy.replicas import GROW_AFTER_S, SHRINK_AFTER_S
from tests.scheduling.world import BROKEN, TIME_SLICE_S, World, policy

PINNED = policy(min_replicas=1)
ELASTIC = policy(max_replicas=2, requests_per_replica=4)


def test_min_replicas_are_woken_at_boot_and_never_preempted():
    world = World("ab", "a", "C", a=policy(min_replicas=2, max_replicas=2))
    assert world.at_boot == ["wake a", "wake a@d1"]
    world.ready("a")
    world.ready("a@d1")
    assert world.request_and_fetch("b1") == ["sleep c"]
    [rejection] = world.command("a", EngineState.ASLEEP)
    assert rejection.startswith("reject command: replicas.min keeps a")


def test_a_model_that_pins_have_locked_out_is_rejected_at_once():
    assert World("Ab", a=PINNED).request("b1") == [
        "reject b1: b needs a whole GPU, but replicas.min holds the devices that it could use."
    ]


def test_a_new_pin_rejects_the_waiters_whose_room_it_takes():
    world = World("Ab")
    world.set_load("a", 1)
    world.request("b1")
    world.advance(TIME_SLICE_S)
    world.request("a1")
    rejection, reopening = world.configure(a=PINNED)
    assert rejection.startswith("reject b1:")
    assert reopening == "reopen a"


def test_pins_are_packed_so_that_whole_devices_stay_free():
    half = policy(0.5, min_replicas=1)
    world = World("", "", a=half, b=half)
    started = world.fetched("a") + world.fetched("b") + world.ready("e1", "warm")
    assert started == ["start a as e1 on d0", "start b as e2 on d0"]


def test_an_awake_engine_is_not_pinned_where_it_would_lock_a_larger_model_out():
    world = World("A", "B", a=policy(0.5), b=policy(0.5))
    half = policy(0.5, min_replicas=1)
    assert world.configure(a=half, b=half) == ["fetch b on main"]
    assert world.fetched("b") == ["start b as e1 on d0"]
    assert world.ready("e1", "warm") == ["sleep b"]
    assert world.slept("b") + world.request_and_fetch("c1") == ["start c as e2 on d1"]


def test_an_idle_sleep_that_waits_for_the_device_is_cancelled_by_a_request():
    world = World("A", a=policy(0.5, idle_sleep_s=5), b=policy(0.5))
    assert world.request_and_fetch("b1") + world.advance(5) == ["start b as e1 on d0", "drain a"]
    assert world.request("a1") == ["reopen a"]


def test_a_pinned_engine_that_dies_is_replaced_and_failed_starts_back_off():
    world = World("A", a=PINNED)
    assert world.exited("a", BROKEN) == ["fetch a on main"]
    assert world.fetched("a", error=BROKEN) + world.advance(1.9) == []
    assert world.advance(0.2) == ["fetch a on main"]


# The devices, the requests in flight on a, and the actions once that has lasted.
GROWTH = {
    "a sleeper wakes, rather than a start on an empty device": (("A", "", "a"), 5, ["wake a@d2"]),
    "with no sleeper, one is started": (("A", ""), 5, ["fetch a on main"]),
    "an idle model is displaced": (("A", "aC"), 5, ["sleep c"]),
    "a busy model is not": (("A", "aB"), 50, []),
    "one replica is enough": (("A", "a"), 4, []),
    "max has been reached": (("A", "A", "a"), 50, []),
}


@pytest.mark.parametrize("rule", GROWTH)
def test_under_load(rule):
    devices, in_flight, expected = GROWTH[rule]
    world = World(*devices, a=ELASTIC)
    if "aB" in devices:
        world.set_load("b", 1)
    world.advance(5)
    assert world.set_load("a", in_flight) + world.advance(GROW_AFTER_S - 0.1) == []
    assert world.advance(0.2) == expected


def test_a_burst_that_passes_adds_no_replica():
    world = World("A", "a", a=ELASTIC)
    assert world.set_load("a", 50) == []
    assert world.advance(0.5) == []
    assert world.set_load("a", 1) == []
    assert world.advance(60) == []


def test_the_least_loaded_replica_gets_the_request_and_is_the_one_to_go():
    world = World("A", "A", a=ELASTIC)
    world.set_load("a", 3)
    assert world.request("a1") == ["admit a1 to a@d1 (awake)"]
    assert world.set_load("a@d1", 0) + world.advance(60) == []
    assert world.set_load("a", 2) + world.advance(SHRINK_AFTER_S - 0.1) == []
    assert (world.advance(0.2), world.routes["a"]) == (["sleep a@d1"], ("a",))
    assert world.slept("a@d1") + world.set_load("a", 0) + world.advance(3600) == []


def test_idle_sleep_counts_from_the_last_request_and_leaves_a_pinned_engine_awake():
    world = World("A", "B", a=policy(idle_sleep_s=60), b=policy(idle_sleep_s=60, min_replicas=1))
    assert world.set_load("a", 1) == []
    assert world.advance(100) == []
    assert world.set_load("a", 0) == []
    assert world.advance(59) == []
    assert world.advance(1) == ["sleep a"]
    assert world.logged["a"] == "sleep: it has been idle for 60.0 s (idle_sleep)"
