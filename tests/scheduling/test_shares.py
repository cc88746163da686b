"""Several engines that share one device, and engines that span several devices."""

import pytest

from fma_ray.config.shares import parse_share
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import SleeperLimits
from tests.scheduling.world import GIB, TIME_SLICE_S, World, policy

L4 = DeviceCapacity(24 * GIB, reserve=0.1, name="L4")
A100 = DeviceCapacity(80 * GIB, reserve=0.1, name="A100")
ODD = DeviceCapacity(85_520_809_984, reserve=0.1)


@pytest.mark.parametrize(
    ("capacity", "shares", "all_fit"),
    [
        (ODD, ["0.1"] * 10, True),
        (DeviceCapacity(), ["0.1"] * 10, True),
        (ODD, ["0.1"] * 11, False),
        (ODD, ["1/3"] * 3, True),
        (ODD, ["0.7", "0.2", "0.1"], True),
        (ODD, ["0.5", "0.500001"], False),
        (A100, ["36GiB", "0.5"], True),
        (A100, ["36.1GiB", "0.5"], False),
        (DeviceCapacity(85_520_809_984, 0.3, 0.1), ["0.1"] * 3, True),
        (DeviceCapacity(85_520_809_984, 0.3, 0.1), ["0.1"] * 4, False),
        (DeviceCapacity(), ["1GiB", "1GiB"], False),
    ],
)
def test_engines_are_awake_together_when_their_shares_fit(capacity, shares, all_fit):
    *others, last = models = "abcdefghijk"[: len(shares)]
    policies = dict(zip(models, map(policy, shares), strict=True))
    world = World(
        "".join(others).upper() + last, capacity=capacity, limits=SleeperLimits(), **policies
    )
    assert (world.request(f"{last}1") == [f"wake {last}"]) == all_fit


# The shares of a, b and c, the engines that are busy, and the actions for a request for c.
VICTIMS = {
    "the idle one, not the busy one": ("0.5", "0.5", "0.5", "a", ["sleep b"]),
    "no more than are needed": ("0.2", "0.8", "0.7", "", ["sleep b"]),
    "both, one operation at a time": ("0.5", "0.5", "0.6", "", ["sleep a", "drain b"]),
}


@pytest.mark.parametrize("rule", VICTIMS)
def test_room_is_made_by(rule):
    a, b, c, busy, expected = VICTIMS[rule]
    world = World("ABc", a=policy(a), b=policy(b), c=policy(c))
    for engine in busy:
        world.set_load(engine, 1)
    assert world.request("c1") == expected


def test_a_drain_does_not_hold_the_device_from_a_neighbour_that_fits():
    world = World("Abc", a=policy(0.5), b=policy(0.7), c=policy(0.3))
    world.set_load("a", 1)
    assert world.request("b1") + world.advance(TIME_SLICE_S) == ["drain a"]
    assert world.request("c1") == ["wake c"]


def test_small_models_do_not_take_the_room_that_a_large_one_waits_for():
    world = World("Abc", a=policy(0.5), b=policy(1), c=policy(0.5))
    world.set_load("a", 1)
    assert world.request("b1") + world.request("c1") + world.advance(TIME_SLICE_S) == ["drain a"]
    assert world.set_load("a", 0) + world.slept("a") == ["sleep a", "wake b"]


def test_a_wake_goes_before_a_start_unless_that_is_overdue():
    for waited_s, expected in [(0, "wake c"), (30, "start b as e1 on d0")]:
        world = World("ac", **dict.fromkeys("abc", policy(0.3)))
        world.request("a1")
        world.request_and_fetch("b1")
        world.advance(waited_s)
        world.request("c1")
        assert world.ready("a") == ["admit a1 to a (hot)", expected]


def test_a_tensor_parallel_engine_gets_all_its_devices_at_once():
    world = World("Ac", "Bc", c=policy(2))
    world.set_load("b", 1)
    assert world.request("c1") == []  # Until both can be preempted, the idle one may as well serve.
    assert world.advance(TIME_SLICE_S) == ["sleep a", "drain b"]
    assert world.slept("a") + world.request("a1") + world.set_load("b", 0) == ["sleep b"]
    assert world.slept("b") == ["wake c"]


def test_two_tensor_parallel_engines_that_overlap_do_not_deadlock():
    world = World("Ac", "Bcd", "Ed", c=policy(2), d=policy(2))
    world.request("c1")
    world.request("d1")
    assert world.slept("b") + world.slept("a") == ["wake c"]
    world.advance(1)
    assert world.ready("c") == ["admit c1 to c (hot)"]
    assert world.set_load("c", 0) == ["sleep c", "sleep e"]
    assert world.slept("c") + world.slept("e") == ["wake d"]


def test_a_tensor_parallel_engine_stays_in_one_launcher():
    world = World("", a=policy(2))
    world.join("x", "n2", "")
    assert world.request("a1") == [
        "reject a1: a can never fit: it needs 2 GPUs of one kind in one launcher, "
        "and the most that one has is 1."
    ]
    world.join("y", "n3", "B", "", "")
    assert world.request_and_fetch("a1", "y") == ["start a as e1 on y1,y2"]


def test_a_size_goes_to_a_gpu_that_has_it():
    world = World("", capacity=L4, a=policy("30GiB"))
    [rejection] = world.request("a1")
    assert "it needs 30.0 GiB, and the most that a launcher has is 21.6 GiB" in rejection
    world.join("x", "n2", "B", capacity=A100)
    assert world.request_and_fetch("a1", "x") == ["sleep b"]


def test_weights_that_turn_out_too_large_move_on_or_are_rejected_before_any_drain():
    world = World("B", capacity=L4)
    world.request("a1")
    [rejection] = world.fetched("a", weight_bytes=30 * GIB)
    assert "share is at most 21.6 GiB a GPU, and it needs 30.0 GiB of weights" in rejection
    world.join("x", "n2", "", capacity=A100)
    assert world.request_and_fetch("a2", "x") == ["start a as e1 on x0"]


def test_an_engine_that_fails_frees_all_of_its_devices():
    world = World("Ca", "Cb", c=policy(2))
    assert world.request("a1") + world.request("b1") == ["sleep c"]
    assert world.exited("c") == ["wake a", "wake b"]


@pytest.mark.parametrize("text", ["20GiB", "20Gi", "20GB", "20 gb", "20G", "20480MiB", "20.0GiB"])
def test_every_spelling_of_a_size_is_the_same_share(text):
    assert parse_share(text).size_bytes == 20 * GIB
