"""Automatic shares: how engines get them, where they start, and what waits for the plan."""

from dataclasses import replace
from fractions import Fraction
from itertools import permutations

import pytest

from fma_ray.protocol.profile import ShareTooSmall
from fma_ray.protocol.shares import DeviceCapacity, PlannedShare, Share
from fma_ray.protocol.swap import EngineGroup
from fma_ray.scheduling import ModelPolicy, actions
from fma_ray.scheduling.state.model_record_table import SIZING_S
from tests.scheduling.world import BROKEN, GIB, World, auto

L4 = DeviceCapacity(24 * GIB, reserve=0.1, name="L4")
A100 = DeviceCapacity(80 * GIB, reserve=0.1, name="A100")
UNSIZED = ModelPolicy(has_auto_share=True, is_sized=False)


def started_share(world):
    [start] = [action for action in world.last_actions if isinstance(action, actions.Start)]
    return start.share


def test_an_engine_gets_the_share_that_is_planned_for_its_kind_of_device():
    planned = {L4: PlannedShare(Share(2)), A100: PlannedShare(Share(size_bytes=40 * GIB))}
    chat = ModelPolicy(has_auto_share=True, planned=planned)

    small = World("", "", capacity=L4, a=chat)
    assert small.request_and_fetch("a1") == ["start a as e1 on d0,d1"]

    large = World("", "", capacity=A100, a=chat)
    assert large.request_and_fetch("a1") == ["start a as e1 on d0"]
    assert started_share(large) == Share(size_bytes=40 * GIB)


def test_a_model_that_can_never_fit_is_described_by_its_planned_share():
    world = World("", "", capacity=L4, a=auto(2, capacity=L4))
    world.request("a1")
    [rejection] = world.fetched("a", weight_bytes=60 * GIB)
    assert "it needs 30.0 GiB of weights and 2.5 GiB for CUDA on each" in rejection


# The number of devices, and a plan that fills them.
PLANS = {
    "pairs": (2, {"a": auto(0.7, 0), "b": auto(0.3, 0), "c": auto(0.6, 1), "d": auto(0.4, 1)}),
    "beside a whole model": (2, {"a": auto(1), "b": auto(0.9, 0), "c": auto(0.1, 0)}),
    "beside two GPUs": (3, {"a": auto(2), "b": auto(0.9, 0), "c": auto(0.1, 0)}),
    "with a pin": (
        2,
        {
            "a": auto(0.2, 0, min_replicas=1),
            "b": auto(0.8, 0),
            "c": auto(0.5, 1),
            "d": auto(0.5, 1),
        },
    ),
    "with pinned replicas": (
        3,
        {"a": auto(0.8, min_replicas=2, max_replicas=2), "b": auto(0.2, 0), "c": auto(1, 2)},
    ),
}


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("name", PLANS)
def test_models_that_are_planned_together_are_awake_together_in_any_order(name, at_once):
    devices, policies = PLANS[name]
    for order in permutations(policies):
        world = World(*[""] * devices, **policies)
        lines = world.at_boot + world.finish_all()
        for model in order:
            lines += world.request(f"{model}1") + ([] if at_once else world.finish_all())
        lines += world.finish_all()
        assert {line.split()[0] for line in lines} == {"fetch", "start", "admit"}, order
        assert all(world.routes[model] for model in policies)


def test_preloads_go_to_their_planned_devices_too():
    _, policies = PLANS["pairs"]
    world = World("", "", **{name: replace(each, preload=True) for name, each in policies.items()})
    world.finish_all()
    assert [world.serve(model)[0].split()[0] for model in policies] == ["wake"] * 4
    assert all(world.routes[model] for model in policies)


def test_a_model_joins_its_busy_planned_neighbour_though_another_device_is_empty():
    world = World("", "A", a=auto(0.9, 0), b=auto(0.1, 0), c=auto(1, 1))
    world.set_load("a", 4, arrivals=1000)
    assert world.request_and_fetch("b1") == ["start b as e1 on d1"]


def test_models_that_have_to_take_turns_may_also_use_a_planned_device():
    world = World("A", "B", a=auto(1, 0), b=auto(1), c=auto(1))
    world.set_load("b", 1)
    assert world.request_and_fetch("c1") == ["sleep a"]


def test_a_start_that_has_failed_on_its_planned_device_tries_another():
    world = World("A", "", a=auto(0.9, 0), b=auto(0.1, 0))
    world.request_and_fetch("b1")
    world.exited("e1", BROKEN)
    world.advance(10)
    assert world.request_and_fetch("b2") == ["start b as e2 on d1"]


@pytest.mark.parametrize(("place", "expected"), [(0, "start b as e2 on d0"), (None, "sleep e1")])
def test_models_of_a_group_share_an_engine_only_if_they_are_planned_to_take_turns(place, expected):
    group, tuned = EngineGroup("g"), auto(0.5, place, shares_engine=True)
    world = World(a=tuned, b=tuned)
    world.request("a1")
    world.fetched("a", group=group)
    world.advance(30)
    world.ready("e1", group=group)
    world.set_load("e1", 0)
    world.request("b1")
    assert world.fetched("b", group=group) == [expected]


def test_a_pending_start_gets_its_new_share_and_keeps_its_download():
    world = World("", a=auto(0.5))
    world.join("x", "n2", "")
    assert world.request("a1") == ["fetch a on main"]
    assert world.configure(a=auto(0.25)) == []
    assert world.fetched("a") == ["start a as e1 on d0"]
    assert started_share(world).fraction == Fraction(1, 4)


def test_a_pending_start_that_turns_out_to_need_two_gpus_moves_to_them():
    world = World("", "", a=auto(1))
    world.request("a1")
    assert world.configure(a=auto(2)) + world.fetched("a") == ["start a as e1 on d0,d1"]


def test_a_request_waits_for_its_models_size_and_displaces_nothing_meanwhile():
    world = World("B", a=UNSIZED, b=auto(0.5, 0, min_replicas=1))
    assert world.request("a1") + world.advance(5) == []
    assert world.why_waiting("a") == "its share is being worked out"
    assert world.configure(a=auto(0.5, 0)) == ["fetch a on main"]


def test_a_model_that_is_never_sized_starts_on_a_whole_device_in_the_end():
    world = World(a=UNSIZED)
    assert world.request("a1") + world.advance(SIZING_S - 0.1) == []
    assert world.advance(0.1) + world.fetched("a") == ["fetch a on main", "start a as e1 on d0"]
    assert started_share(world) == Share()


@pytest.mark.parametrize("fields", [{"min_replicas": 1}, {"preload": True}])
def test_a_pin_or_a_preload_waits_for_its_size_and_asks_for_no_gpu(fields):
    world = World(a=replace(UNSIZED, **fields))
    assert world.at_boot + world.advance(5) == []
    assert world.queries.is_preloading(world.now_s)
    assert (world.queries.unmet_demand(world.now_s), world.queries.placement_notes()) == ({}, [])
    assert world.configure(a=auto(0.5, **fields)) == ["fetch a on main"]


def test_a_model_that_waits_for_its_size_on_a_new_kind_of_device_still_uses_the_others():
    world = World("B", a=auto(1, is_sized=False))
    world.join("x", "n2", "", capacity=A100)
    assert world.request("a1") == ["fetch a on main"]


def test_a_start_whose_share_was_too_small_is_repeated_while_its_requests_wait():
    world = World(a=auto(0.25))
    world.request_and_fetch("a1")
    assert world.configure(a=auto(0.5)) == []
    assert world.send(ShareTooSmall(engine="e1", error=BROKEN)) == ["start a as e2 on d0"]
    assert started_share(world).fraction == Fraction(1, 2)
    assert world.logged["e1"] == (
        "stop: 0.25 of a slot is too little, so it starts again in 0.5 of a slot"
    )
    assert world.queries.model("a").failure is None
    assert world.ready("e2", "warm") == ["admit a1 to e2 (warm)"]


@pytest.mark.parametrize("fields", [{"min_replicas": 1}, {"preload": True}])
def test_a_pin_or_a_preload_whose_share_was_too_small_is_repeated_too(fields):
    world = World("", "", a=auto(1, **fields))
    world.fetched("a")
    world.configure(a=auto(2, **fields))
    assert world.send(ShareTooSmall(engine="e1", error=BROKEN)) == ["start a as e2 on d0,d1"]


def test_a_share_that_cannot_grow_makes_it_a_failed_start():
    world = World(a=auto(1))
    world.request_and_fetch("a1")
    assert world.send(ShareTooSmall(engine="e1", error=BROKEN)) == ["reject a1: broken"]
