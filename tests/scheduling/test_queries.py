"""What the scheduler's read-only queries show."""

from dataclasses import FrozenInstanceError
from fractions import Fraction

import pytest

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import FailedEngine
from fma_ray.scheduling.actions import Budget
from tests.scheduling.world import BROKEN, GIB, World, policy


def test_a_view_is_frozen_and_does_not_follow_later_events():
    world = World("Ab")
    view = world.queries.model("a")
    world.request("b1")
    assert [engine.state for engine in view.engines] == [EngineState.AWAKE]
    assert world.queries.engine("a").state is EngineState.SLEEPING
    with pytest.raises(FrozenInstanceError):
        view.removed = True


def test_an_unknown_engine_model_or_node_has_no_view():
    queries = World().queries
    assert [queries.engine("x"), queries.model_of("x"), queries.model("x")] == [None] * 3
    assert (queries.has_engine("x"), queries.node("x")) == (False, None)


def test_a_model_shows_its_queue_and_where_it_waits():
    world = World("A")
    world.request("b1")
    world.advance(1)
    world.request("b2")
    b = world.queries.model("b")
    assert (b.waiting, b.waiting_since_s) == (2, world.now_s - 1)
    assert (b.queued, b.downloading, b.launcher) == (True, True, "main")


def test_a_model_shows_the_engine_that_failed():
    world = World()
    world.request_and_fetch("a1")
    world.exited("e1", BROKEN)
    failure = world.queries.model("a").failure
    assert failure.error.message == "broken"
    assert failure.engine == FailedEngine(id="e1", launcher="main", devices=("d0",))


def test_a_size_is_shown_as_a_fraction_of_the_whole_device():
    half_of_a_gpu = DeviceCapacity(40 * GIB, portion=0.5)
    world = World("A", capacity=half_of_a_gpu, a=policy("10GiB"))
    assert world.queries.engine("a").fraction == Fraction(1, 4)


def test_each_budget_shows_its_use_and_its_limit():
    world = World(
        "Ab",
        capacity=DeviceCapacity(40 * GIB, reserve=0.1),
        memory={"b": SleeperMemory(residue_bytes=GIB, host_bytes=3 * GIB)},
        host_budget=10 * GIB,
        a=policy(0.5),
    )
    assert {v.budget: (v.device, v.used, v.limit) for v in world.queries.budgets()} == {
        Budget.SLEEPERS_PER_GPU: ("d0", 1, 8),
        Budget.SHARES: ("d0", 0.5, 1),
        Budget.SLEEPER_GPU_MEMORY: ("d0", GIB, 4 * GIB),
        Budget.HOST_MEMORY: (None, 3 * GIB, 10 * GIB),
        Budget.DISK: (None, 0, 0),
    }


def test_a_node_with_only_sleepers_is_not_in_use():
    world = World("A")
    world.join("x", "n2", "b")
    assert world.queries.nodes_in_use() == {"n"}


def test_the_notes_name_the_models_that_lack_room():
    world = World("A", a=policy(min_replicas=2, max_replicas=2), b=policy(2))
    short_of_replicas, too_large = world.queries.placement_notes()
    assert short_of_replicas == "a: replicas.min is 2, and there is room for 1."
    assert too_large.startswith("b can never fit: it needs 2 GPUs")
