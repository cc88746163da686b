"""Claims, growth and idleness; and models that change while they serve."""

import pytest

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling.events import AdminCommand, EngineExited, FetchFinished
from fma_ray.scheduling.replicas import GROW_AFTER_S, SHRINK_AFTER_S
from tests.scheduling.world import BROKEN, TURN_S, World, policy

PINNED = policy(min_replicas=1)
ELASTIC = policy(max_replicas=2, requests_per_replica=4)


def test_min_replicas_are_woken_at_boot_and_never_give_way():
    world = World("ab", "a", "C", a=policy(min_replicas=2, max_replicas=2))
    assert world.at_boot == ["wake a", "wake a@d1"]
    world.awoke("a")
    world.awoke("a@d1")
    assert world.fetched("b1") == ["sleep c"]
    assert world(AdminCommand("o", "a", EngineState.ASLEEP))[0].startswith(
        "refuse o: replicas.min keeps a"
    )


def test_a_model_that_claims_have_locked_out_is_refused_at_once():
    assert World("Ab", a=PINNED).ask("b1") == [
        "refuse b1: b needs a whole GPU, but replicas.min holds the devices that it could use."
    ]


def test_a_new_claim_sends_away_the_waiters_whose_room_it_takes():
    world = World("Ab")
    world.load("a", 1)
    world.ask("b1")
    world.wait(TURN_S)
    world.ask("a1")
    assert [line.split(":")[0] for line in world.configure(a=PINNED)] == [
        "refuse b1",
        "reopengate a",
    ]


def test_claims_are_packed_so_that_whole_devices_stay_free():
    half = policy(0.5, min_replicas=1)
    world = World("", "", a=half, b=half)
    started = (
        world(FetchFinished("h", "a")) + world(FetchFinished("h", "b")) + world.awoke("e1", "warm")
    )
    assert started == ["start a as e1 on d0", "start b as e2 on d0"]


def test_an_awake_engine_is_not_pinned_where_it_would_lock_a_larger_model_out():
    world = World("A", "B", a=policy(0.5), b=policy(0.5))
    half = policy(0.5, min_replicas=1)
    assert world.configure(a=half, b=half) == ["fetch b on h"]
    assert world(FetchFinished("h", "b")) + world.awoke("e1", "warm") == [
        "start b as e1 on d0",
        "sleep b",
    ]
    assert world.slept("b") + world.fetched("c1") == ["start c as e2 on d1"]


def test_an_idle_sleep_that_waits_for_the_device_is_called_off_by_a_request():
    world = World("A", a=policy(0.5, idle_sleep_s=5), b=policy(0.5))
    assert world.fetched("b1") + world.wait(5) == ["start b as e1 on d0", "closegate a"]
    assert world.ask("a1") == ["reopengate a"]


def test_a_pinned_engine_that_dies_is_replaced_and_failed_starts_back_off():
    world = World("A", a=PINNED)
    assert world(EngineExited("a", BROKEN)) == ["fetch a on h"]
    assert world(FetchFinished("h", "a", BROKEN)) + world.wait(1.9) == []
    assert world.wait(0.2) == ["fetch a on h"]


GROWTH = {
    "a sleeper wakes, rather than a start on an empty device": (("A", "", "a"), 5, ["wake a@d2"]),
    "with no sleeper, one is started": (("A", ""), 5, ["fetch a on h"]),
    "an idle model gives way": (("A", "aC"), 5, ["sleep c"]),
    "a busy model does not": (("A", "aB"), 50, []),
    "one replica is enough": (("A", "a"), 4, []),
    "max has been reached": (("A", "A", "a"), 50, []),
}


@pytest.mark.parametrize("rule", GROWTH)
def test_under_load(rule):
    devices, in_flight, expected = GROWTH[rule]
    world = World(*devices, a=ELASTIC)
    if "aB" in devices:
        world.load("b", 1)
    world.wait(5)
    assert world.load("a", in_flight) + world.wait(GROW_AFTER_S - 0.1) == []
    assert world.wait(0.2) == expected


def test_a_burst_that_passes_adds_no_replica():
    world = World("A", "a", a=ELASTIC)
    assert world.load("a", 50) + world.wait(0.5) + world.load("a", 1) + world.wait(60) == []


def test_the_least_loaded_replica_is_granted_and_is_the_one_to_go():
    world = World("A", "A", a=ELASTIC)
    world.load("a", 3)
    assert world.ask("a1") == ["grant a1 a@d1 awake"]
    assert world.load("a@d1", 0) + world.wait(60) == []
    assert world.load("a", 2) + world.wait(SHRINK_AFTER_S - 0.1) == []
    assert (world.wait(0.2), world.routes["a"]) == (["sleep a@d1"], ("a",))
    assert world.slept("a@d1") + world.load("a", 0) + world.wait(3600) == []


def test_idle_sleep_counts_from_the_last_request_and_spares_a_pinned_engine():
    world = World("A", "B", a=policy(idle_sleep_s=60), b=policy(idle_sleep_s=60, min_replicas=1))
    assert world.load("a", 1) + world.wait(100) + world.load("a", 0) + world.wait(59) == []
    assert world.wait(1) == ["sleep a"]
    assert world.notes["a"] == "sleep: it has been idle for 60.0 s (idle_sleep)"


def test_a_change_of_policy_alone_leaves_engines_as_they_are():
    assert World("Ab").configure(a=policy(priority=3), b=policy(max_wait_s=1)) == []


def test_a_changed_model_finishes_its_requests_and_new_ones_get_a_new_engine():
    world = World("A", "a")
    world.load("a", 2)
    assert sorted(world.configure(a=policy(revision="2"))) == ["closegate a", "stop a@d1"]
    world(EngineExited("a@d1"))
    assert world.fetched("a1") == ["start a as e1 on d1"]
    assert world.load("a", 0) == ["stop a"]


def test_a_start_of_the_old_revision_is_stopped_and_its_waiters_get_the_new():
    world = World()
    world.fetched("a1")
    assert world.configure(a=policy(revision="2")) == ["stop e1", "fetch a on h"]
    assert world(FetchFinished("h", "a")) + world(EngineExited("e1")) == ["start a as e2 on d0"]
    assert world.awoke("e2", "warm") == ["grant a1 e2 warm"]


def test_a_removed_model_refuses_its_waiters_and_is_then_forgotten():
    world = World("Ab")
    world.load("a", 1)
    world.ask("b1")
    world.wait(TURN_S)
    gone = "refuse b1: The model b has been removed."
    assert world.configure(b=None) == [gone, "stop b", "reopengate a"]
    world(EngineExited("b"))
    assert "b" not in world.core.books.models
    assert world.ask("b1") == [gone]
