"""The sleepers' budgets, and which sleeper is evicted when one would be broken."""

import pytest

from fma_ray.protocol.engine import EngineState, EngineStats, WakeDeferred
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import SleeperLimits
from tests.scheduling.world import GIB, World, policy

GPU = DeviceCapacity(40 * GIB, reserve=0.1)


def sleepers(count):
    return SleeperLimits(sleepers_per_device=count, standby_replicas=False)


def use(world, model, requests=1, start_s=None):
    """Have the model serve some requests, and go back to sleep."""
    if start_s is not None:
        world.private_state.models[model].history.cost_s[EngineState.STARTING] = start_s
    world.request(f"{model}0")
    world.ready(model)
    world.set_load(model, 0, requests - 1)
    world.command(model, EngineState.ASLEEP)
    world.slept(model, world.memory[model])
    world.advance(1)


# How a is used, the pause after that, how b is used, the policy of both, and who is evicted.
CHOICES = {
    "the less used, though it was used last": ({"requests": 9}, 0, {}, {}, "b"),
    "the one whose use is long past": ({"requests": 9}, 86400, {}, {}, "a"),
    "the less used, though the other has had a quiet night": (
        {"requests": 900},
        43200,
        {},
        {},
        "b",
    ),
    "the one that starts sooner": ({"start_s": 300}, 0, {"requests": 3, "start_s": 5}, {}, "b"),
    "by LRU, the one used first": ({"requests": 9}, 0, {}, {"strict_lru": True}, "a"),
}


@pytest.mark.parametrize("rule", CHOICES)
def test_the_sleeper_limit_evicts(rule):
    use_of_a, pause_s, use_of_b, fields, expected = CHOICES[rule]
    world = World("ab", limits=sleepers(1), a=policy(**fields), b=policy(**fields))
    use(world, "a", **use_of_a)
    world.advance(pause_s)
    use(world, "b", **use_of_b)
    assert world.request_and_fetch("c1") == [f"stop {expected}"]
    reason = "its device would have 2 sleepers, and sleepers_per_gpu is 1"
    assert world.logged[expected] == f"evict: {reason}"
    assert world.exited(expected) == ["start c as e1 on d0"]


def test_models_under_strict_lru_keep_that_order_among_others_that_are_scored():
    lru = policy(strict_lru=True)
    world = World("cab", limits=sleepers(2), a=lru, b=lru)
    for model, requests in [("c", 5), ("a", 9), ("b", 1)]:
        use(world, model, requests)
    assert world.request_and_fetch("d1") == ["stop a"]


def test_a_standby_replica_goes_before_any_models_only_engine():
    world = World("ab", "A", limits=sleepers(1), c=policy(2))
    world.set_load("a@d1", 0, 1000)
    assert world.request_and_fetch("c1") + world.slept("a@d1") == ["sleep a@d1", "stop a"]


def test_a_sleeper_that_somebody_waits_for_is_evicted_last():
    world = World("Cab", limits=sleepers(2))
    world.set_load("c", 1, 5)
    world.request_and_fetch("d1")
    assert world.request("a1") + world.advance(30) == ["drain c"]
    assert world.set_load("c", 0) == ["stop b"]


def test_when_all_sleep_there_may_be_one_more_but_not_beside_an_awake_engine():
    assert World("Ab", limits=sleepers(1)).request("b1") == ["sleep a"]
    halves = dict.fromkeys("abc", policy(0.5))
    assert World("ABc", limits=sleepers(1), **halves).request("c1") == ["stop a"]


def test_with_no_sleepers_allowed_an_engine_stops_without_sleeping():
    assert World("A", limits=sleepers(0)).request_and_fetch("b1") == ["stop a"]


def test_residue_beyond_the_reserve_evicts_the_larger_of_two_that_are_used_alike():
    world = World(
        "abc", capacity=GPU, memory={"a": SleeperMemory(GIB), "b": SleeperMemory(2 * GIB)}
    )
    use(world, "a")
    use(world, "b")
    world.request("c1")
    world.ready("c")
    world.set_load("c", 0, 50)
    world.command("c", EngineState.ASLEEP)
    assert world.slept("c", SleeperMemory(2 * GIB)) == ["confirm command", "stop b"]
    assert world.logged["b"] == "evict: the sleepers would hold 5.0 GiB of a 4.0 GiB reserve"


def test_a_sleep_that_frees_too_little_costs_that_engine_and_no_other():
    world = World("Abc", capacity=GPU, memory=dict.fromkeys("bc", SleeperMemory(GIB)))
    world.set_load("a", 0, 1000)
    assert world.request("b1") + world.slept("a", SleeperMemory(20 * GIB)) == ["sleep a", "stop a"]
    assert world.exited("a") == ["wake b"]


def test_a_sleeper_found_to_have_grown_is_evicted_before_the_wake():
    world = World("abc", capacity=GPU, memory=dict.fromkeys("abc", SleeperMemory(GIB)))
    use(world, "a", 100)
    world.request("c1")
    leaking = SleeperMemory(3 * GIB + 1, leaking=True)
    assert world.send(WakeDeferred("c", {"a": leaking})) == ["stop a"]
    assert world.logged["a"].startswith("evict: its residue has grown to 3.0 GiB")
    assert world.exited("a") == ["wake c"]


def test_growth_that_still_fits_only_repeats_the_wake():
    world = World("ab", capacity=GPU)
    assert world.request("b1") == ["wake b"]
    assert world.send(WakeDeferred("b", {"a": SleeperMemory(GIB)})) == ["wake b"]


def test_growth_is_acted_on_even_if_nothing_wakes():
    world = World("aB", capacity=GPU)
    assert world.send(EngineStats("a", memory=SleeperMemory(5 * GIB))) == ["stop a"]


def first_sleep(world, host_gib):
    """Start c as e1, and return what follows the command to put it to sleep."""
    world.request_and_fetch("c1")
    world.advance(10)
    world.ready("e1", "warm", SleeperMemory(host_bytes=host_gib * GIB))
    world.set_load("e1", 0, 10)
    return world.command("c", EngineState.ASLEEP)


def test_host_memory_is_made_free_before_a_first_sleep_even_on_another_gpu():
    world = World("", "aB", host_budget=30 * GIB, memory={"a": SleeperMemory(host_bytes=20 * GIB)})
    world.set_load("b", 1)
    assert first_sleep(world, 15) == ["stop a", "drain e1"]
    assert "the node's sleepers would take 35.0 GiB" in world.logged["a"]
    assert world.exited("a") == ["sleep e1"]


def test_an_engine_that_has_slept_is_still_charged_while_awake():
    world = World("", "a", host_budget=30 * GIB, memory={"a": SleeperMemory(host_bytes=20 * GIB)})
    world.request("a1")
    world.ready("a")
    assert first_sleep(world, 15) == ["stop e1"]


def test_an_engine_too_large_for_host_memory_stops_and_names_the_remedy():
    world = World("a", host_budget=30 * GIB, memory={"a": SleeperMemory(host_bytes=GIB)})
    assert first_sleep(world, 31) == ["stop e1"]
    assert world.logged["e1"].endswith("host_memory allows 30.0 GiB; try sleep_level: 2")
