"""Time slices, the order of a device's queue, and the drains that preemption begins."""

import pytest

from fma_ray.protocol.engine import Drain
from fma_ray.scheduling.events import RequestCancelled
from tests.scheduling.world import World, policy


def just_woken(switch_s=2, **policies):
    """Return a world in which a has just woken and is busy, and switches take `switch_s`."""
    world = World("Cab", **policies)
    for model, victim in [("b", "c"), ("a", "b")]:  # These switches are measured.
        world.request(f"{model}0", manual=True)
        world.advance(switch_s / 2)
        world.slept(victim)
        world.advance(switch_s / 2)
        world.ready(model)
    world.set_load("a", 3)
    return world


# The time of a switch, the policies, the length of the slice, and the reason for its end.
TIME_SLICES = {
    "twice the cost of a switch": (2, {}, 4, "its time slice is over, and b waits"),
    "longer where switches are dearer": (10, {}, 20, "its time slice is over, and b waits"),
    "never past the preemptor's max_wait": (10, {"b": policy(max_wait_s=7)}, 7, "b has waited its"),
    "a higher priority holds on until then": (2, {"a": policy(priority=1)}, 30, "b has waited its"),
}


@pytest.mark.parametrize("rule", TIME_SLICES)
def test_a_busy_model_keeps_admitting_for(rule):
    switch_s, policies, slice_s, reason = TIME_SLICES[rule]
    world = just_woken(switch_s, **policies)
    assert world.request("b1") + world.advance(slice_s - 0.01) == []
    assert world.why_waiting("b") == "a is busy, and its time slice is not over"
    assert world.advance(0.02) == ["drain a"]
    assert world.logged["a"].startswith(f"drain: {reason}")
    assert world.why_waiting("b") == "a is finishing 3 requests, which its engine cannot pause"
    assert world.set_load("a", 0) == ["sleep a"]


def test_a_time_slice_runs_only_while_another_model_waits():
    world = just_woken()
    assert world.advance(3600) + world.request("b1") + world.advance(3.9) == []
    assert world.advance(0.2) == ["drain a"]


def test_a_model_that_falls_idle_in_its_time_slice_is_preempted_at_once():
    world = just_woken(a=policy(priority=9))
    world.request("b1")
    assert world.set_load("a", 0) == ["sleep a"]


def test_a_higher_priority_ends_the_time_slice_at_once():
    assert just_woken(b=policy(priority=1)).request("b1") == ["drain a"]


def test_a_model_that_wakes_serves_its_whole_queue_though_another_is_overdue():
    world = World("Cab")
    for waiter in ("a1", "b1", "a2"):
        world.request(waiter)
    world.slept("c")
    world.advance(60)
    world.request("a3")
    assert world.ready("a") == [*(f"admit a{n} to a (hot)" for n in "123"), "drain a"]


# The policies, how long c has waited (b a second more), and the model that wakes.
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
    world.request("b1")
    world.advance(1)
    world.request("c1")
    world.advance(waited_s)
    assert world.slept("a") == [f"wake {expected}"]


def test_a_model_behind_another_is_told_so():
    world = World("Abc")
    world.request("b1")
    world.request("c1")
    assert world.why_waiting("b") == "a is going to sleep"
    assert world.why_waiting("c") == "b is ahead of it in the queue"


def test_a_runaway_request_has_drain_timeout_from_when_the_gate_closed():
    world = just_woken(a=policy(drain_timeout_s=50), b=policy(max_wait_s=0))
    assert world.request("b1") + world.advance(49.9) == ["drain a"]
    assert world.advance(0.1) == ["sleep a"]
    assert [action.drain for action in world.last_actions if hasattr(action, "drain")] == [Drain()]


def test_a_waiter_that_cancels_within_the_time_slice_causes_nothing():
    world = just_woken()
    assert world.request("b1") == []
    assert world.send(RequestCancelled("b1")) == []
    assert world.advance(60) == []
    assert world.set_load("a", 0) == []


def test_a_waiter_that_cancels_during_the_drain_has_the_gate_opened_again():
    world = just_woken()
    assert world.request("b1") + world.advance(5) + world.request("a1") == ["drain a"]
    assert world.send(RequestCancelled("b1")) == ["reopen a"]
    assert world.ready("a", "awake") == ["admit a1 to a (awake)"]


def test_a_waiter_that_cancels_during_the_sleep_wakes_nothing():
    world = World("Ab")
    assert world.request("b1") == ["sleep a"]
    assert world.send(RequestCancelled("b1")) == []
    assert world.slept("a") == []


def test_max_wait_counts_from_the_oldest_waiter_that_is_still_there():
    world = just_woken(a=policy(priority=1))
    world.request("b1")
    world.advance(20)
    assert world.request("b2") + world.send(RequestCancelled("b1")) + world.advance(29.9) == []
    assert world.advance(0.2) == ["drain a"]


def test_a_full_queue_says_when_to_come_back_and_holds_up_no_other():
    world = World("Abc", b=policy(max_queue=2))
    world.request("b1")
    world.request("b2")
    assert world.request("b3") == ["reject b3: 2 requests already wait for b (max_queue)."]
    error = world.last_actions[0].error
    assert (error.code, error.retry_after_s) == ("queue_full", 2)
    assert world.request("c1") + world.send(RequestCancelled("b1")) + world.request("b4") == []
