"""When a busy victim's requests are paused, and what protects them until they resume."""

import pytest

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import (
    AfterDrain,
    DiscoveredEngine,
    DrainIncomplete,
    EngineSlept,
    EngineState,
    WakeDeferred,
)
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import SleeperLimits, events
from tests.scheduling.world import GIB, World, policy


def streaming(*devices, **keywords):
    """Return a world in which a has long been awake, with two requests that can be paused."""
    world = World(*devices or ["Ab"], **keywords)
    world.set_load("a", 2, arrivals=2, pausable=2)
    return world


def switch(world, victim, preemptor, paused=2):
    """Carry out a switch whose sleep and wake take 1 s each. Return what follows the wake."""
    world.advance(1)
    assert world.slept(victim, paused=paused) == [f"wake {preemptor}"]
    world.advance(1)
    return world.ready(preemptor)


def paused_for_b(*devices, **keywords):
    """Return a world in which a holds two paused requests, and b has just begun to serve one."""
    world = streaming(*devices, **keywords)
    assert world.request("b1") == ["pause a"]
    switch(world, "a", "b")
    world.set_load("b", 1, pausable=1)
    return world


def drain_outcomes(world):
    return [action.drain.then for action in world.last_actions if hasattr(action, "drain")]


def test_long_requests_are_paused_at_once_and_resume_when_the_device_is_free():
    world = paused_for_b()
    assert world.logged["a"] == "pause: it holds 2 requests until it wakes"
    assert world.queries.model("a").paused == 2
    assert world.why_waiting("a") == "b is busy, and its time slice is not over"
    assert world.set_load("b", 0) == ["sleep b"]
    assert switch(world, "b", "a", paused=0) == []
    assert world.logged["a"] == "resume: it held 2 requests for 4.0 s"
    assert (world.queries.model("a").paused, world.routes["a"]) == (0, ("a",))


def test_a_time_slice_is_five_switches_long():
    world = paused_for_b()
    assert world.advance(9.9) == []
    assert world.advance(0.2) == ["pause b"]


def test_a_time_slice_makes_up_for_a_short_request_of_the_other_model():
    world = paused_for_b()
    world.set_load("b", 0)
    switch(world, "b", "a", paused=0)
    assert world.request("b2") + world.advance(19.9) == []  # That is five times two switches.
    assert world.advance(0.2) == ["pause a"]


def test_even_an_overdue_preemptor_lets_requests_be_prefilled_and_advance():
    world = paused_for_b(b=policy(max_wait_s=0))
    world.set_load("b", 0)
    switch(world, "b", "a", paused=0)
    world.set_load("a", 2, pausable=2, resume_s=3)
    assert world.request("b2") + world.advance(4.9) == []
    assert world.advance(0.2) == ["pause a"]


def test_requests_that_are_about_to_finish_are_drained_and_an_outlier_is_paused():
    world = World("Ab")
    world.set_load("a", 1, arrivals=1, pausable=1)
    world.advance(2)
    world.set_load("a", 1, arrivals=1, pausable=1)  # The first has taken 2 s.
    assert world.request("b1") + world.advance(5.9) == ["drain a"]
    assert world.advance(0.2) == ["pause a"]


@pytest.mark.parametrize(
    ("fields", "pausable", "why"),
    [
        ({}, 0, ", which its engine cannot pause"),
        ({}, 1, ", of which 1 cannot be paused"),
        ({"drain_timeout_s": 1e6}, 2, ", because a model with a drain_timeout is never paused"),
    ],
)
def test_what_cannot_be_paused_drains_and_the_waiter_is_told_why(fields, pausable, why):
    world = World("Ab", a=policy(**fields))
    world.set_load("a", 2, pausable=pausable)
    assert world.request("b1") + world.advance(3600) == ["drain a"]
    assert world.why_waiting("b") == f"a is finishing 2 requests{why}"
    assert world.set_load("a", 0) == ["sleep a"]
    assert drain_outcomes(world) == [AfterDrain.GIVE_UP]


def test_no_victim_is_paused_while_another_has_to_drain():
    world = streaming("ACb", a=policy(0.5), c=policy(0.5))
    world.set_load("c", 1)
    assert sorted(world.request("b1") + world.advance(60)) == ["drain a", "drain c"]
    assert world.set_load("c", 0) == ["pause a"]


def test_a_request_that_races_with_a_sleep_holds_up_nothing_else_on_the_device():
    world = World("Abc", a=policy(0.6), b=policy(0.6), c=policy(0.3))
    world.set_load("a", 0)
    assert world.request("b1") + world.request("c1") == ["sleep a"]
    assert world.send(DrainIncomplete("a", world.stats("a", 1))) == ["wake c"]
    world.ready("c")
    assert world.set_load("a", 0) == ["sleep a"]


def test_stats_from_before_a_pause_do_not_hide_its_requests():
    world = streaming()
    world.request("b1")
    world.send(EngineSlept("a", stats=world.stats("a", 2, version=9)))
    world.send(world.stats("a", 0, version=8))
    assert world.queries.model("a").paused == 2


def test_a_sleeper_whose_clients_have_all_left_is_not_woken():
    world = paused_for_b()
    assert world.set_load("a", 0) + world.advance(60) + world.set_load("b", 0) == []


def test_new_requests_and_paused_ones_share_one_wake():
    world = paused_for_b()
    assert world.request("a1") + world.set_load("b", 0) == ["sleep b"]
    assert switch(world, "b", "a", paused=0) == ["admit a1 to a (hot)"]


def test_new_requests_go_to_a_standby_while_paused_ones_finish_where_they_are():
    world = paused_for_b("Ab", "a", b=policy(priority=1))
    assert world.request("a1") == ["wake a@d1"]
    world.ready("a@d1")
    world.set_load("a@d1", 1)
    world.set_load("b", 0)
    assert switch(world, "b", "a", paused=0) == ["drain a@d1"]  # replicas.max is 1.


def test_a_long_request_starts_an_engine_on_an_idle_device_and_takes_whichever_is_free_first():
    world = streaming("Ab", "")
    world.advance(3600)
    for model in "ab":
        world.private_state.models[model].history.record_work(100, 1, world.now_s)
    assert world.request_and_fetch("b1") + world.advance(5) == ["start b as e1 on d1"]
    assert world.set_load("a", 0) == ["sleep a"]
    assert switch(world, "a", "b", paused=0) == ["admit b1 to b (hot)"]
    assert world.ready("e1", "warm") == ["sleep e1"]


def test_a_sleeper_with_paused_requests_is_not_evicted_though_it_is_the_least_used():
    world = paused_for_b("Abd", limits=SleeperLimits(sleepers_per_device=2), c=policy(priority=1))
    for model in "bd":
        world.private_state.models[model].history.record_requests(100, world.now_s)
    world.request_and_fetch("c1")
    assert world.set_load("b", 0) == ["stop d"]


def test_a_victim_that_would_be_evicted_at_once_drains_instead():
    world = streaming("A", limits=SleeperLimits(sleepers_per_device=0))
    assert world.request_and_fetch("b1") + world.advance(600) == ["drain a"]
    assert world.set_load("a", 0) == ["stop a"]


def test_paused_requests_outlast_a_shortage_of_gpu_memory_and_hold_up_nobody_for_long():
    world = paused_for_b(capacity=DeviceCapacity(80 * GIB, reserve=0.1))
    world.set_load("b", 0)
    began_s, seen_at_s = world.now_s, {}
    lines = world.slept("b") + world.request("b2")
    outcomes = {
        "wake a": lambda: world.send(WakeDeferred("a", {}, lacking_bytes=GIB)),
        "wake b": lambda: world.ready("b") + world.set_load("b", 0),
        "sleep b": lambda: world.slept("b"),
    }
    while "stop a" not in seen_at_s and world.now_s < began_s + 1000:
        seen_at_s = dict.fromkeys(lines, world.now_s - began_s) | seen_at_s
        lines = outcomes[lines[-1]]() if lines and lines[-1] in outcomes else world.advance(1)
    assert seen_at_s["wake b"] == 10
    assert 590 < seen_at_s["stop a"] < 650


def test_an_idle_or_pausable_engine_is_preempted_rather_than_one_that_has_to_drain():
    world = World("ACb", **dict.fromkeys("abc", policy(0.5)))
    world.set_load("a", 1)
    world.set_load("c", 1)
    assert world.request("b1") + world.advance(60) == ["drain a"]
    assert sorted(world.set_load("c", 1, pausable=1)) == ["pause c", "reopen a"]


def test_a_victim_does_not_pass_the_model_for_which_it_was_paused():
    world = streaming(a=policy(max_wait_s=0), b=policy(max_wait_s=120))
    assert world.request("b1") + world.slept("a", paused=2) == ["pause a", "wake b"]


def test_a_new_requester_has_no_request_cut_off():
    world = paused_for_b()
    world.send(events.ReservationsListed(frozenset()))
    world.send(ReservationRequested("r", "b", ()))
    world.send(ReservationRequested("r", "b", (), engine="b"))
    assert world.advance(3600) == ["drain b"]


def test_two_models_that_pause_each_other_do_not_keep_a_pin_from_their_device():
    world = paused_for_b("Abc")
    assert world.configure(c=policy(min_replicas=1)) + world.advance(3600) == ["drain b"]


@pytest.mark.parametrize(("target", "last"), [("asleep", "sleep a"), ("stopping", "stop a")])
def test_a_command_waits_for_paused_requests_and_their_engine_takes_no_new_ones(target, last):
    world = paused_for_b()
    assert world.command("a", EngineState(target)) + world.set_load("b", 0) == ["sleep b"]
    world.request("a1")
    assert switch(world, "b", "a", paused=0) == ["drain a"]
    assert world.set_load("a", 0) == [last]
    assert "confirm command" in (world.slept("a") if target == "asleep" else world.exited("a"))


def test_a_command_to_sleep_is_confirmed_when_the_last_paused_client_leaves():
    world = paused_for_b()
    assert world.command("a", EngineState.ASLEEP) == []
    assert world.set_load("a", 0) == ["confirm command"]


def test_a_removed_models_requests_are_paused_for_others_and_still_finish():
    world = streaming()
    assert world.configure(a=None) + world.request("b1") == ["drain a", "pause a"]
    switch(world, "a", "b")
    assert world.set_load("b", 0) == ["sleep b"]
    assert switch(world, "b", "a", paused=0) + world.set_load("a", 0) == ["drain a", "stop a"]


def test_a_pin_waits_for_the_paused_requests_whose_room_it_would_take():
    world = paused_for_b()
    assert world.configure(b=policy(min_replicas=1)) == []
    assert not world.queries.engine("b").pinned
    assert world.set_load("b", 0) == ["sleep b"]
    switch(world, "b", "a", paused=0)
    assert world.advance(600) == ["drain a"]
    assert world.why_waiting("b") is None
    assert world.set_load("a", 0) + world.slept("a") + world.ready("b") == ["sleep a", "wake b"]
    assert world.queries.engine("b").pinned


def test_a_restarted_controller_wakes_a_sleeper_that_has_paused_requests():
    found = DiscoveredEngine(
        engine="old", model="a", devices=("x0",), state=EngineState.ASLEEP, paused=1
    )
    joined = events.LauncherJoined("x", "n2", {"x0": DeviceCapacity()}, (found,))
    assert World().send(joined) == ["wake old"]


def test_a_start_holds_up_wakes_until_it_has_profiled_and_other_starts_until_it_ends():
    world = World("b", **dict.fromkeys("abc", policy(0.3)))
    assert world.request_and_fetch("a1") == ["start a as e1 on d0"]
    assert world.request_and_fetch("c1") + world.request("b1") == []
    assert world.send(world.stats("e1", 0, profiled=True)) == ["wake b"]
    assert world.ready("b") == ["admit b1 to b (hot)"]
    assert world.why_waiting("c") == "a is starting on its device"
    assert world.ready("e1", "warm", SleeperMemory())[-1] == "start c as e2 on d0"
