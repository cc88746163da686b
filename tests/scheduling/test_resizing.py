"""A new plan of automatic shares replaces the engines that are in its way, and no others."""

import random
from dataclasses import replace

import pytest

from fma_ray.capacity import auto_shares, pools, together
from fma_ray.capacity.auto_shares import Demand
from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.profile import ModelKind, ModelProfile
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import ModelPolicy
from fma_ray.scheduling.events import ModelsConfigured
from tests.scheduling.world import GIB, World, auto, policy

A100 = DeviceCapacity(80 * GIB, reserve=0.1)
RAG = {"a": auto(0.9, 0), "b": auto(0.1, 0)}


def world_with_a_new_neighbour(*devices, **fields):
    """Return a world in which a has started on a whole device, and is now to leave room for b."""
    world = World(*devices or ["A"], a=auto(1, 0, **fields))
    assert world.configure(a=auto(0.9, 0, **fields), b=RAG["b"]) == []
    return world


@pytest.mark.parametrize("fields", [{}, {"min_replicas": 1}])
def test_an_engine_whose_old_share_is_in_the_way_is_replaced_and_starts_again_by_itself(fields):
    world = world_with_a_new_neighbour(**fields)
    lines = world.serve("b")
    assert [line for line in lines if line.startswith(("st", "sleep"))] in (
        ["stop a", "start b as e1 on d0", "start a as e2 on d0"],
        ["stop a", "start a as e1 on d0", "start b as e2 on d0"],
    )
    assert world.logged["a"] == (
        "stop: its share has changed from a whole slot to 0.9 of a slot, and b needs the room"
    )
    assert [len(world.serve(model)) for model in "abab"] == [1] * 4  # Each is admitted at once.


def test_its_requests_finish_first_and_it_has_its_time_slice():
    world = world_with_a_new_neighbour()
    world.set_load("a", 2)
    assert world.request_and_fetch("b1") == []
    assert world.advance(30) == ["drain a"]
    assert world.set_load("a", 0) == ["stop a"]


def test_its_long_requests_are_paused_so_that_the_wait_stays_bounded():
    world = world_with_a_new_neighbour()
    world.set_load("a", 1, pausable=1)
    assert world.request_and_fetch("b1") == ["drain a", "pause a"]
    assert world.slept("a", paused=1) == ["start b as e1 on d0"]
    world.ready("e1")
    assert world.set_load("e1", 0) + world.slept("e1") == ["sleep e1", "wake a"]
    assert world.ready("a") + world.set_load("a", 0) == ["drain a", "stop a"]


def test_an_engine_that_is_in_nobodys_way_keeps_its_old_share():
    world = World("Ab", **RAG)
    assert world.configure(a=auto(0.85, 0), b=auto(0.15, 0)) + world.advance(600) == []
    assert world.request("b1") == ["wake b"]


def test_an_engine_keeps_a_share_that_is_now_smaller_than_planned():
    world = World("Ab", **RAG)
    assert world.configure(a=auto(1, 0), b=None) + world.advance(600) == ["stop b"]


def test_an_engine_that_would_have_to_leave_with_its_new_share_too_only_sleeps():
    world = World("Ac", a=auto(1), c=auto(1))
    world.configure(a=auto(0.9), b=auto(0.1), c=auto(0.9))
    assert world.request("c1") == ["sleep a"]


def test_no_more_engines_are_replaced_than_the_newcomer_needs():
    world = World("AB", a=auto(0.5, 0), b=auto(0.5, 0))
    world.configure(a=auto(0.45, 0), b=auto(0.35, 0), c=auto(0.1, 0), d=auto(0.1, 0))
    assert world.request_and_fetch("c1") == ["stop b"]


def test_a_sleeper_whose_old_share_would_displace_a_neighbour_in_use_is_replaced():
    world = world_with_a_new_neighbour("a")
    world.serve("b")
    assert world.serve("a") == [
        "fetch a on main",
        "stop a",
        "start a as e2 on d0",
        "admit a to e2 (hot)",
    ]
    assert world.logged["a"].endswith("and b needs the room")


def test_a_small_model_comes_to_stay_awake_beside_chat_models_that_take_turns():
    world = World("abC", a=auto(1), b=auto(1), c=auto(1))
    world.configure(a=auto(0.9), b=auto(0.9), c=auto(0.1))
    for model in "bac":
        world.serve(model)
    assert [len(world.serve(model)) for model in "bacbac"] == [3, 3, 1] * 2


def test_a_sleeper_with_an_old_share_wakes_if_its_neighbour_is_idle_and_is_replaced_afterwards():
    world = world_with_a_new_neighbour("a")
    world.serve("b")
    world.advance(600)
    assert world.serve("a") == ["sleep e1", "wake a", "admit a to a (hot)"]
    assert world.serve("b")[0] == "stop a"
    assert [len(world.serve(model)) for model in "abab"] == [1] * 4


def test_a_sleeper_that_no_longer_fits_beside_a_pin_is_replaced():
    world = World("a", a=auto(1, 0))
    world.configure(a=RAG["a"], b=auto(0.1, 0, min_replicas=1))
    world.finish_all()
    assert world.serve("a")[-2:] == ["start a as e2 on d0", "admit a to e2 (hot)"]
    assert "it does not fit beside the pinned engines" in world.logged["a"]


def test_an_engine_that_is_starting_serves_its_requests_before_it_is_replaced():
    world = World(a=auto(1, 0))
    world.request_and_fetch("a1")
    assert world.configure(**RAG) + world.request_and_fetch("b1") == []
    assert world.ready("e1", "warm") == ["admit a1 to e1 (warm)"]
    assert world.set_load("e1", 0) == ["stop e1"]


def test_a_new_gpu_takes_over_a_model_that_had_to_take_turns():
    world = World("Ab", a=auto(1), b=auto(1))
    world.join("x", "n2", "")
    assert world.configure(a=auto(1, 0), b=auto(1, 1)) == []
    for model in "bab":
        world.serve(model)
    assert "it is now planned for another device" in world.logged["b"]
    assert [len(world.serve(model)) for model in "abab"] == [1] * 4


def test_a_newcomer_takes_an_empty_gpu_rather_than_have_its_planned_neighbour_replaced():
    world = World("AB", "", a=auto(0.5, 0), b=auto(0.5, 0))
    world.configure(a=auto(1, 0), b=auto(0.9, 1), c=auto(0.1, 1))
    assert world.request_and_fetch("c1") == ["start c as e1 on d1"]


def test_an_engine_that_a_restarted_controller_finds_is_compared_with_the_plan():
    world = World(a=auto(1, 0))
    world.send(
        ModelsConfigured(world.policies | RAG)
    )  # The engine that is found has the old share.
    world.join("x", "n2", "A")
    assert world.request_and_fetch("b1", "x") == ["stop a"]


def test_a_model_that_is_stopped_meanwhile_does_not_start_again():
    world = world_with_a_new_neighbour()
    world.request_and_fetch("b1")
    world.command("a", EngineState.STOPPING)
    assert not [line for line in world.finish_all() if line.startswith("start a")]


def test_an_engine_that_may_have_the_only_copy_of_old_weights_is_not_replaced():
    assert world_with_a_new_neighbour(evict_last=True).request_and_fetch("b1") == ["sleep a"]


def test_a_new_plan_does_not_preload_a_model_again():
    world = World("a", a=auto(1, preload=True))
    world.command("a", EngineState.STOPPING)
    world.exited("a")
    assert world.configure(a=auto(0.9, preload=True)) + world.advance(600) == []


def test_an_explicit_share_replaces_only_the_engines_that_have_another():
    world = World("A", "B", a=auto(0.5), b=auto(1))
    assert world.configure(a=policy(1), b=policy(1)) == ["stop a"]


def random_demand(choose):
    kind = choose([ModelKind.GENERATE, ModelKind.EMBED])
    weight_bytes = choose([0, 1, 1, 4, 4, 10, 15, 30, 50]) * GIB
    profile = ModelProfile(kind=kind, weight_bytes=weight_bytes)
    return Demand(profile=profile, min_replicas=choose([0, 0, 0, 1]))


@pytest.mark.parametrize("seed", range(40))
def test_after_any_changes_the_models_that_all_fit_end_up_awake_together(seed):
    chance = random.Random(seed)
    world = World(capacity=A100)
    gpus, demands, settings = 1, {}, {}
    for step in range(12):
        model = chance.choice("abcdef")
        if chance.random() < 0.2:
            world.join(f"x{step}-", f"n{step}", "", capacity=A100)
            gpus += 1
        elif not demands.pop(model, None) or chance.random() < 0.5:
            demands[model] = random_demand(chance.choice)
            settings[model] = ModelPolicy(
                revision=str(step),
                has_auto_share=True,
                can_sleep=chance.random() < 0.7,
                preload=chance.random() < 0.3,
                min_replicas=demands[model].min_replicas,
            )
        [pool] = pools.pools_of([pools.LauncherDevices(capacities=[A100])] * gpus)
        plan = auto_shares.plan(demands, pool)
        policies = {name: replace(settings[name], planned={A100: plan[name]}) for name in demands}
        world.send(ModelsConfigured(policies))
        world.finish_all()

        def serve_each(models=tuple(demands)):
            lines = []
            for name in chance.sample(models, len(models)):
                lines += world.serve(name) + world.advance(3) + world.finish_all()
            return {line.split()[0] for line in lines}

        for _ in range(5):  # A sleeper may wake with its old share before it is replaced.
            serve_each()
        if together.all_fit(plan, dict.fromkeys(plan, 1), pool):
            assert serve_each() <= {"admit"}, f"a switch after step {step}"
