"""Engines that cannot sleep are stopped and started, and the scheduler knows what that costs."""

import pytest

from fma_ray.protocol.engine import DrainIncomplete, EngineState
from fma_ray.scheduling import SleeperLimits
from tests.scheduling.world import World, policy


def server(gpu=1, **fields):
    return policy(gpu, can_sleep=False, **fields)


def start(world, model, seconds):
    """Have the model started for one request, in this time. Return its engine."""
    engine = world.request_and_fetch(model)[-1].split()[3]
    world.advance(seconds)
    world.ready(engine, "warm")
    world.set_load(engine, 0)
    return engine


def test_it_is_stopped_to_make_room_and_started_again_without_another_download():
    world = World("b", a=server())
    start(world, "a", 1)
    assert world.serve("b") == ["stop e1", "wake b", "admit b to b (hot)"]
    assert world.logged["e1"] == "stop: it is idle, and b needs its device; it cannot sleep"
    assert world.serve("a")[:2] == ["sleep b", "start a as e2 on d0"]


def test_its_requests_are_drained_and_never_paused():
    world = World("Ab", a=server())
    world.set_load("a", 2, pausable=2)
    assert world.request("b1") + world.advance(600) == ["drain a"]
    assert world.why_waiting("b") == "a is finishing 2 requests, which its engine cannot pause"
    assert world.set_load("a", 0) + world.exited("a") == ["stop a", "wake b"]


def test_a_request_that_arrives_during_its_stop_is_served_first():
    world = World("Ab", a=server())
    world.set_load("a", 0)
    world.request("b1")
    assert world.send(DrainIncomplete("a", world.stats("a", 1))) == []
    assert world.set_load("a", 0) == ["stop a"]


def test_an_engine_that_is_retired_during_such_a_stop_gets_no_new_requests():
    world = World("A", a=server(idle_sleep_s=5))
    world.advance(5)
    world.configure(a=server(revision="2"))
    world.send(DrainIncomplete("a", world.stats("a", 1)))
    assert world.request("a1") == ["fetch a on main"]


def test_idle_sleep_and_the_sleep_command_stop_it():
    assert World("A", a=server(idle_sleep_s=5)).advance(5) == ["stop a"]

    world = World("A", a=server())
    assert world.command("a", EngineState.ASLEEP) + world.exited("a") == [
        "stop a",
        "confirm command",
    ]


def test_its_stop_evicts_no_sleeper():
    world = World("Ab", a=server(), limits=SleeperLimits(sleepers_per_device=1))
    assert world.serve("b")[:2] == ["stop a", "wake b"]


def test_preloads_stay_awake_and_do_not_count_as_sleepers():
    small = dict.fromkeys("abc", server(0.3, preload=True))
    world = World(limits=SleeperLimits(sleepers_per_device=0), **small)
    assert not [line for line in world.finish_all() if line.startswith("stop")]
    assert all(world.routes[model] for model in small)


def test_preloads_that_do_not_fit_together_each_start_once():
    world = World(**dict.fromkeys("ab", server(preload=True)))
    lines = world.finish_all() + world.advance(3600)
    assert lines == ["start a as e1 on d0", "fetch b on main", "stop e1", "start b as e2 on d0"]


@pytest.mark.parametrize(("start_s", "slice_s"), [(0.5, 4), (10, 22)])
def test_its_time_slice_makes_up_for_its_next_start(start_s, slice_s):
    world = World("b", a=server())
    engine = start(world, "a", start_s)
    world.set_load(engine, 1)
    assert world.request("b1") + world.advance(slice_s - 0.1) == []
    assert world.advance(0.1) == [f"drain {engine}"]


def test_a_busy_neighbour_is_paused_less_often_for_a_model_that_needs_a_start_each_time():
    def paused_after_s(waiting):
        world = World("b", a=waiting)
        world.request("b1")
        world.advance(1)
        world.ready("b")
        world.private_state.models["a"].history.cost_s[EngineState.STARTING] = 4
        world.set_load("b", 1, pausable=1)
        world.request_and_fetch("a1")
        return next(seconds for seconds in range(1, 31) if "pause b" in world.advance(1))

    # A slice is five switches. Each is a sleep of 1 s, and a wake of 1 s or the start.
    assert (paused_after_s(policy()), paused_after_s(server())) == (10, 25)


@pytest.mark.parametrize(("idle_s", "expected"), [(5, "sleep b"), (600, "stop e1")])
def test_a_sleep_is_preferred_to_a_stop_unless_the_engine_has_long_been_unused(idle_s, expected):
    world = World("Bc", a=server(0.5), b=policy(0.5), c=policy(0.5))
    start(world, "a", 20)
    world.advance(idle_s)
    world.set_load("b", 0, arrivals=1)
    assert world.request("c1") == [expected]


def test_a_start_goes_where_it_stops_no_such_engine():
    world = World("A", "B", a=server())
    world.set_load("b", 0, arrivals=1)
    world.set_load("a", 0, arrivals=1)
    assert world.request_and_fetch("c1") == ["sleep b"]


def test_its_start_says_nothing_about_the_starts_of_other_models():
    world = World(a=server())
    start(world, "a", 0.5)
    costs_s = [world.private_state.models[m].history.cost_s[EngineState.STARTING] for m in "ab"]
    assert costs_s == [0.5, 30]
