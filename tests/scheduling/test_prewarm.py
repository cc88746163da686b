"""Engines that are started only to sleep: preloads and standby replicas."""

import pytest

from fma_ray.protocol.engine import EngineState
from fma_ray.scheduling import SleeperLimits
from fma_ray.scheduling.events import FetchFinished, LauncherLost, ModelsConfigured, Tick
from fma_ray.scheduling.state.history import DEFAULT_COSTS_S
from tests.scheduling.world import BROKEN, World, policy


def test_preloads_go_one_to_a_device_at_a_time_and_then_sleep():
    world = World("", "", **dict.fromkeys("abc", policy(preload=True)))
    assert world.at_boot == ["fetch a on main", "fetch b on main"]
    assert world.fetched("a") == ["start a as e1 on d0"]
    assert world.ready("e1", "warm") == ["sleep e1"]
    assert world.queries.is_preloading(world.now_s)
    assert world.slept("e1") == ["fetch c on main"]


def test_a_preload_evicts_nobody_and_displaces_no_busy_model():
    full = World("a", limits=SleeperLimits(sleepers_per_device=0), b=policy(preload=True))
    assert (full.at_boot + full.advance(60), full.queries.is_preloading(full.now_s)) == ([], False)
    world = World("A")
    world.set_load("a", 1)
    assert world.configure(b=policy(preload=True)) + world.advance(60) == []
    assert world.set_load("a", 0) + world.advance(10) == ["fetch b on main"]


def test_a_request_shares_a_preloads_start_and_keeps_it_awake():
    world = World(a=policy(preload=True))
    world.fetched("a")
    assert world.request("a1") + world.ready("e1", "warm") == ["admit a1 to e1 (warm)"]


def test_a_preload_that_fails_is_tried_again_after_longer_and_longer_pauses():
    world = World(a=policy(preload=True))
    for number, pause_s in enumerate([4, 16, 64], 1):
        assert world.fetched("a") == [f"start a as e{number} on d0"]
        assert world.exited(f"e{number}", BROKEN) + world.advance(pause_s - 0.1) == []
        assert world.advance(0.2) == ["fetch a on main"]
    world.fetched("a")
    assert world.ready("e4", "warm") + world.slept("e4") + world.advance(1000) == ["sleep e4"]


def test_a_preloaded_model_is_loaded_again_when_its_launcher_is_lost():
    world = World("a", a=policy(preload=True))
    assert world.at_boot + world.join("x", "n2", "") == []
    assert world.send(LauncherLost("main")) == ["fetch a on x"]


def contended(other_device, others_requests=0, policies=None, **limits):
    """Have model a wait for b, and stay busy. Return the world, and the actions that follow."""
    world = World("aB", other_device, limits=SleeperLimits(**limits), **policies or {})
    for model in other_device.lower():
        world.private_state.models[model].history.record_requests(others_requests, world.now_s)
    world.set_load("b", 1)
    for number in range(40):
        world.request(f"a{number}")
    world.advance(9)
    world.set_load("b", 0)
    world.slept("b")
    world.ready("a")
    world.set_load("a", 40)
    return world, world.advance(5)


def test_a_model_that_has_waited_for_another_gets_a_standby_on_a_quiet_device():
    world, actions = contended("c")
    assert actions + world.fetched("a") == ["fetch a on main", "start a as e1 on d1"]
    assert world.ready("e1", "warm") == ["sleep e1"]
    assert world.routes["a"] == ("a",)


@pytest.mark.parametrize("limits", [{"sleepers_per_device": 1}, {"standby_replicas": False}])
def test_a_standby_replaces_no_sleeper_that_is_worth_as_much_and_can_be_turned_off(limits):
    assert contended("cd", others_requests=40, **limits)[1] == []


def test_a_much_used_models_standby_replaces_a_sleeper_that_nobody_uses():
    world, actions = contended("cd", sleepers_per_device=1)
    assert actions + world.fetched("a") == ["fetch a on main", "stop c"]


@pytest.mark.parametrize("model", "ac")
def test_a_model_that_cannot_sleep_gets_no_standby_and_is_not_stopped_for_one(model):
    assert contended("C")[1] == ["fetch a on main"]
    assert contended("C", policies={model: policy(can_sleep=False)})[1] == []


def test_a_switch_between_idle_models_earns_no_standby():
    world = World("aB", "", limits=SleeperLimits())
    world.request("a1")
    world.slept("b")
    assert world.ready("a") == ["admit a1 to a (hot)"]
    assert world.set_load("a", 0, 100) == []
    assert world.advance(60) == []


# The second start seems nearly done, and is stopped when it turns out not to be.
@pytest.mark.parametrize(
    ("fraction_done", "at_once", "later"), [(0.5, ["stop e1"], []), (0.9, [], ["stop e1"])]
)
def test_a_standbys_start_is_stopped_for_a_request_unless_it_is_nearly_done(
    fraction_done, at_once, later
):
    world, _ = contended("c")
    world.fetched("a")
    world.advance(fraction_done * DEFAULT_COSTS_S[EngineState.STARTING])
    assert world.request("c1") == at_once
    assert world.advance(10) == later
    assert world.exited("e1") == ["wake c"]


def test_a_preload_beside_its_models_draining_engine_does_not_keep_the_timer_due():
    world = World("AB", a=policy(0.3), b=policy(0.5))
    world.set_load("a", 1, pausable=1)
    world.advance(10)
    world.policies |= {"a": policy(0.3, revision="2", preload=True), "c": policy(preload=True)}
    scheduler = world.scheduler
    for event in [ModelsConfigured(world.policies), FetchFinished("main", "a")]:
        for each in [event, *[Tick()] * 50]:
            scheduler.handle(each, world.now_s)
    assert scheduler.next_tick_s > world.now_s
