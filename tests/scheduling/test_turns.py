"""Who has the device, and for how long."""

import pytest

from fma_ray.scheduling.actions import Drain
from fma_ray.scheduling.events import RequestCancelled
from tests.scheduling.world import World, policy


def just_woken(switch_s=2, **policies):
    """`a` has woken this moment, after a measured switch, and is busy."""
    world = World("Cab", **policies)
    for model, before in ("bc", "ab"):  # Each is measured, so the costs are known.
        world.ask(f"{model}0", manual=True)
        world.wait(switch_s / 2)
        world.slept(before)
        world.wait(switch_s / 2)
        world.awoke(model)
    world.load("a", 3)
    return world


TURNS = {
    "twice the cost of a switch": (2, {}, 4, "its turn is over, and b waits"),
    "longer where switches are dearer": (10, {}, 20, "its turn is over, and b waits"),
    "never past the rival's max_wait": (10, {"b": policy(max_wait_s=7)}, 7, "b has waited its"),
    "a higher priority holds on until then": (2, {"a": policy(priority=1)}, 30, "b has waited its"),
}


@pytest.mark.parametrize("rule", TURNS)
def test_a_busy_model_keeps_admitting_for(rule):
    switch_s, policies, turn_s, reason = TURNS[rule]
    world = just_woken(switch_s, **policies)
    assert world.ask("b1") + world.wait(turn_s - 0.01) == []
    assert world.why_waiting("b") == "a is busy, and its turn is not over"
    assert world.wait(0.02) == ["closegate a"]
    assert world.notes["a"].startswith(f"drain: {reason}")
    assert world.why_waiting("b") == "a is finishing 3 requests"
    assert world.load("a", 0) == ["sleep a"]


def test_a_turn_runs_only_while_a_rival_waits():
    world = just_woken()
    assert world.wait(3600) + world.ask("b1") + world.wait(3.9) == []
    assert world.wait(0.2) == ["closegate a"]


def test_a_model_that_falls_idle_in_its_turn_gives_way_at_once():
    world = just_woken(a=policy(priority=9))
    world.ask("b1")
    assert world.load("a", 0) == ["sleep a"]


def test_a_higher_priority_ends_the_turn_at_once():
    assert just_woken(b=policy(priority=1)).ask("b1") == ["closegate a"]


def test_a_model_that_wakes_serves_its_whole_queue_though_a_rival_is_overdue():
    world = World("Cab")
    for waiter in ("a1", "b1", "a2"):
        world.ask(waiter)
    world.slept("c")
    world.wait(60)
    world.ask("a3")
    assert world.awoke("a") == [*(f"grant a{n} a hot" for n in "123"), "closegate a"]


QUEUES = {
    "oldest first": ({}, 0, "b"),
    "priority before age": ({"c": policy(priority=1)}, 0, "c"),
    "overdue before priority": ({"c": policy(priority=1)}, 29.5, "b"),
    "the first to be overdue": ({"c": policy(max_wait_s=5)}, 29.5, "c"),
}


@pytest.mark.parametrize("rule", QUEUES)
def test_the_next_model_is(rule):
    policies, waited_s, expected = QUEUES[rule]
    world = World("Abc", **policies)
    world.ask("b1")
    world.wait(1)
    world.ask("c1")
    world.wait(waited_s)
    assert world.slept("a") == [f"wake {expected}"]


def test_a_model_behind_another_is_told_so():
    world = World("Abc")
    world.ask("b1")
    world.ask("c1")
    assert world.why_waiting("b") == "a is going to sleep"
    assert world.why_waiting("c") == "b is ahead of it in the queue"


def test_a_runaway_request_has_drain_timeout_from_when_the_gate_closed():
    world = just_woken(a=policy(drain_timeout_s=50), b=policy(max_wait_s=0))
    assert world.ask("b1") + world.wait(49.9) == ["closegate a"]
    assert world.wait(0.1) == ["sleep a"]
    assert [action.drain for action in world.raw if hasattr(action, "drain")] == [Drain()]


def test_a_waiter_that_cancels_within_the_turn_causes_nothing():
    world = just_woken()
    assert (
        world.ask("b1") + world(RequestCancelled("b1")) + world.wait(60) + world.load("a", 0) == []
    )


def test_a_waiter_that_cancels_during_the_drain_has_the_gate_opened_again():
    world = just_woken()
    assert world.ask("b1") + world.wait(5) + world.ask("a1") == ["closegate a"]
    assert world(RequestCancelled("b1")) == ["reopengate a"]
    assert world.awoke("a", "awake") == ["grant a1 a awake"]


def test_a_waiter_that_cancels_during_the_sleep_wakes_nothing():
    world = World("Ab")
    assert world.ask("b1") + world(RequestCancelled("b1")) + world.slept("a") == ["sleep a"]


def test_max_wait_counts_from_the_oldest_waiter_that_is_still_there():
    world = just_woken(a=policy(priority=1))
    world.ask("b1")
    world.wait(20)
    assert world.ask("b2") + world(RequestCancelled("b1")) + world.wait(29.9) == []
    assert world.wait(0.2) == ["closegate a"]


def test_a_full_queue_says_when_to_come_back_and_holds_up_no_other():
    world = World("Abc", b=policy(max_queue=2))
    world.ask("b1")
    world.ask("b2")
    assert world.ask("b3") == ["refuse b3: 2 requests already wait for b (max_queue)."]
    assert (world.raw[0].error.code, world.raw[0].error.retry_after_s) == ("queue_full", 2)
    assert world.ask("c1") + world(RequestCancelled("b1")) + world.ask("b4") == []
