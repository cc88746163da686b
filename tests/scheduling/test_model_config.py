"""Models that are changed, removed or promoted while they serve."""

from fma_ray.scheduling.events import ModelsConfigured
from tests.scheduling.world import TIME_SLICE_S, World, policy


def test_a_change_of_policy_alone_leaves_engines_as_they_are():
    assert World("Ab").configure(a=policy(priority=3), b=policy(max_wait_s=1)) == []


def test_a_changed_model_finishes_its_requests_and_new_ones_get_a_new_engine():
    world = World("A", "a")
    world.set_load("a", 2)
    assert sorted(world.configure(a=policy(revision="2"))) == ["drain a", "stop a@d1"]
    world.exited("a@d1")
    assert world.request_and_fetch("a1") == ["start a as e1 on d1"]
    assert world.set_load("a", 0) == ["stop a"]


def test_a_start_of_the_old_revision_is_stopped_and_its_waiters_get_the_new():
    world = World()
    world.request_and_fetch("a1")
    assert world.configure(a=policy(revision="2")) == ["stop e1", "fetch a on main"]
    assert world.fetched("a") + world.exited("e1") == ["start a as e2 on d0"]
    assert world.ready("e2", "warm") == ["admit a1 to e2 (warm)"]


def test_a_removed_model_rejects_its_waiters_and_is_then_forgotten():
    world = World("Ab")
    world.set_load("a", 1)
    world.request("b1")
    world.advance(TIME_SLICE_S)
    gone = "reject b1: The model b has been removed."
    assert world.configure(b=None) == [gone, "stop b", "reopen a"]
    world.exited("b")
    assert world.queries.model("b") is None
    assert world.request("b1") == [gone]


def test_a_promoted_trials_engine_serves_the_model_that_takes_over_its_revision():
    world = World("A", "")
    new = policy(revision="2")
    world.configure(l=new)
    world.request_and_fetch("l1")
    world.ready("e1", "warm")
    policies = {name: old for name, old in world.policies.items() if name != "l"} | {"a": new}
    assert world.send(ModelsConfigured(policies, promoted={"l": "a"})) == ["stop a"]
    assert (world.routes["a"], world.queries.model("l")) == (("e1",), None)
    assert world.request("a1") == ["admit a1 to e1 (awake)"]
