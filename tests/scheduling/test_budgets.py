"""What sleepers may hold, and who is evicted."""

import pytest

from fma_ray.protocol.engine import EngineState, EngineStats, WakeDeferred
from fma_ray.protocol.memory import SleeperMemory
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import SleeperLimits
from fma_ray.scheduling.events import AdminCommand, EngineExited, EngineReady
from tests.scheduling.world import GIB, World, policy

CARD = DeviceCapacity(40 * GIB, reserve=0.1)


def sleepers(count):
    return SleeperLimits(sleepers_per_device=count, spare_copies=False)


def use(world, model, requests=1, start_s=None):
    """Serve some requests, and go back to sleep."""
    if start_s is not None:
        world.core.books.models[model].history.cost_s[EngineState.STARTING] = start_s
    world.ask(f"{model}0")
    world.awoke(model)
    world.load(model, 0, requests - 1)
    world(AdminCommand("o", model, EngineState.ASLEEP))
    world.slept(model, *vars(world.core.books.engines[model].memory).values())
    world.wait(1)


CHOICES = {
    "the less used, though it was used last": ({"requests": 9}, 0, {}, {}, "b"),
    "the one whose use is long past": ({"requests": 9}, 7200, {}, {}, "a"),
    "the one that starts sooner": ({"start_s": 300}, 0, {"requests": 3, "start_s": 5}, {}, "b"),
    "by LRU, the one used first": ({"requests": 9}, 0, {}, {"strict_lru": True}, "a"),
}


@pytest.mark.parametrize("rule", CHOICES)
def test_the_sleeper_limit_evicts(rule):
    first, pause_s, second, fields, expected = CHOICES[rule]
    world = World("ab", limits=sleepers(1), a=policy(**fields), b=policy(**fields))
    use(world, "a", **first)
    world.wait(pause_s)
    use(world, "b", **second)
    assert world.fetched("c1") == [f"stop {expected}"]
    assert (
        world.notes[expected]
        == "evict: its device would have 2 sleepers, and sleepers_per_gpu is 1"
    )
    assert world(EngineExited(expected)) == ["start c as e1 on d0"]


def test_models_under_strict_lru_keep_that_order_among_others_that_are_weighed():
    lru = policy(strict_lru=True)
    world = World("cab", limits=sleepers(2), a=lru, b=lru)
    for model, requests in [("c", 5), ("a", 9), ("b", 1)]:
        use(world, model, requests)
    assert world.fetched("d1") == ["stop a"]


def test_a_copy_goes_before_any_models_only_engine():
    world = World("ab", "A", limits=sleepers(1), c=policy(2))
    world.load("a@d1", 0, 1000)
    assert world.fetched("c1") + world.slept("a@d1") == ["sleep a@d1", "stop a"]


def test_a_sleeper_that_somebody_waits_for_is_evicted_last():
    world = World("Cab", limits=sleepers(2))
    world.load("c", 1, 5)
    world.fetched("d1")
    assert world.ask("a1") + world.wait(30) == ["closegate c"]
    assert world.load("c", 0) == ["stop b"]


def test_when_all_sleep_there_may_be_one_more_but_not_beside_an_awake_engine():
    assert World("Ab", limits=sleepers(1)).ask("b1") == ["sleep a"]
    halves = dict.fromkeys("abc", policy(0.5))
    assert World("ABc", limits=sleepers(1), **halves).ask("c1") == ["stop a"]


def test_with_no_sleepers_allowed_an_engine_stops_without_sleeping():
    assert World("A", limits=sleepers(0)).fetched("b1") == ["stop a"]


def test_residue_beyond_the_reserve_evicts_the_larger_of_two_that_are_used_alike():
    world = World(
        "abc", capacity=CARD, memory={"a": SleeperMemory(GIB), "b": SleeperMemory(2 * GIB)}
    )
    use(world, "a")
    use(world, "b")
    world.ask("c1")
    world.awoke("c")
    world.load("c", 0, 50)
    world(AdminCommand("o", "c", EngineState.ASLEEP))
    assert world.slept("c", 2 * GIB) == ["confirm o", "stop b"]
    assert world.notes["b"] == "evict: the sleepers would hold 5.0 GiB of a 4.0 GiB reserve"


def test_a_sleep_that_frees_too_little_costs_that_engine_and_no_other():
    world = World("Abc", capacity=CARD, memory=dict.fromkeys("bc", SleeperMemory(GIB)))
    world.load("a", 0, 1000)
    assert world.ask("b1") + world.slept("a", 20 * GIB) == ["sleep a", "stop a"]
    assert world(EngineExited("a")) == ["wake b"]


def test_a_sleeper_found_to_have_grown_is_recycled_before_the_wake():
    world = World("abc", capacity=CARD, memory=dict.fromkeys("abc", SleeperMemory(GIB)))
    use(world, "a", 100)
    world.ask("c1")
    assert world(WakeDeferred("c", {"a": SleeperMemory(3 * GIB + 1, leaking=True)})) == ["stop a"]
    assert world.notes["a"].startswith("evict: its residue has grown to 3.0 GiB")
    assert world(EngineExited("a")) == ["wake c"]


def test_growth_that_still_fits_only_repeats_the_wake():
    world = World("ab", capacity=CARD)
    assert world.ask("b1") + world(WakeDeferred("b", {"a": SleeperMemory(GIB)})) == [
        "wake b",
        "wake b",
    ]


def test_growth_is_acted_on_even_if_nothing_wakes():
    assert World("aB", capacity=CARD)(EngineStats("a", memory=SleeperMemory(5 * GIB))) == ["stop a"]


def first_sleep(world, host_gib):
    world.fetched("c1")
    world.wait(10)
    world(EngineReady("e1", "warm", SleeperMemory(host_bytes=host_gib * GIB)))
    world.load("e1", 0, 10)
    return world(AdminCommand("o", "c", EngineState.ASLEEP))


def test_host_memory_is_made_free_before_a_first_sleep_even_on_another_gpu():
    world = World("", "aB", host_budget=30 * GIB, memory={"a": SleeperMemory(host_bytes=20 * GIB)})
    world.load("b", 1)
    assert first_sleep(world, 15) == ["stop a", "closegate e1"]
    assert "the node's sleepers would take 35.0 GiB" in world.notes["a"]
    assert world(EngineExited("a")) == ["sleep e1"]


def test_an_engine_that_has_slept_is_still_charged_while_awake():
    world = World("", "a", host_budget=30 * GIB, memory={"a": SleeperMemory(host_bytes=20 * GIB)})
    world.ask("a1")
    world.awoke("a")
    assert first_sleep(world, 15) == ["stop e1"]


def test_an_engine_too_large_for_host_memory_stops_and_names_the_remedy():
    world = World("a", host_budget=30 * GIB, memory={"a": SleeperMemory(host_bytes=GIB)})
    assert first_sleep(world, 31) == ["stop e1"]
    assert world.notes["e1"].endswith("host_memory allows 30.0 GiB; try sleep_level: 2")
