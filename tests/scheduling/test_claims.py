"""Claims from outside: reserved, then bound, then released."""

from dataclasses import replace

import pytest

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.events import (
    AdminCommand,
    EngineExited,
    FetchFinished,
    LauncherJoined,
    LauncherLost,
    ReservationsListed,
)
from tests.scheduling.world import BROKEN, World, policy

ON_G0 = ReservationRequested("r", "a", ("g0",))
NONE = ReservationsListed(frozenset())


def lent(listed=True, **engines):
    """Only borrowed GPUs, g0 and g1, with these engines on g0."""
    world = World()
    world(LauncherLost("h"))
    found = tuple(
        DiscoveredEngine(engine=model, model=model, devices=("g0",), state=state)
        for model, state in engines.items()
    )
    world(
        LauncherJoined(
            "x", "n", {"g0": DeviceCapacity(), "g1": DeviceCapacity()}, found, borrowed=True
        )
    )
    if listed:
        world(NONE)
    return world


@pytest.mark.parametrize(
    ("engines", "step"), [({}, "fetch a on x"), ({"a": EngineState.ASLEEP}, "wake a")]
)
def test_a_saved_claim_takes_no_gpu_until_it_is_confirmed(engines, step):
    released, confirmed = (lent(listed=False, **engines) for _ in range(2))
    assert released(replace(ON_G0, engine="a")) + released(NONE) + released.wait(60) == []
    assert confirmed(replace(ON_G0, engine="a")) == []
    assert confirmed(ReservationsListed(frozenset("r"))) == [step]


def test_a_sleeper_is_reserved_and_wakes_only_once_the_binding_is_recorded():
    world = lent(a=EngineState.ASLEEP)
    assert (world(ON_G0), world.core.books.reservations["r"].engine_id) == ([], "a")
    assert world(replace(ON_G0, engine="a")) + world.ask("a1") == ["wake a"]
    assert world.awoke("a") + world.load("a", 0) + world(NONE) == ["grant a1 a hot", "sleep a"]
    assert "r" in world.core.books.reservations
    assert (world.slept("a"), world.core.books.reservations) == ([], {})


def test_nothing_else_wakes_or_stays_awake_on_a_borrowed_gpu():
    assert "no requester Pod holds one for a" in lent(a=EngineState.ASLEEP).ask("a1")[0]
    assert lent(listed=False, a=EngineState.AWAKE)(NONE) == ["sleep a"]


def test_claims_for_one_model_do_not_wait_for_each_other():
    world = lent()
    assert world(ReservationRequested("r", "a", ("g0",), "one")) == ["fetch a on x"]
    assert world(ReservationRequested("s", "a", ("g1",), "two")) == []
    assert world(FetchFinished("x", "a")) == ["start a as one on g0", "start a as two on g1"]
    assert world.awoke("one", "warm") + world(EngineExited("two", BROKEN)) == []
    assert world.wait(2) == ["fetch a on x"]


def test_a_gpus_next_requester_waits_for_the_last_and_gets_its_engine():
    world = lent(listed=False, a=EngineState.AWAKE)
    assert world(replace(ON_G0, engine="a")) + world(ReservationRequested("s", "a", ("g0",))) == []
    assert world(ReservationsListed(frozenset("rs"))) == []
    assert world.core.books.reservations["s"].why_unplaced.startswith("it does not fit on g0")
    assert world(ReservationsListed(frozenset("s"))) + world.slept("a") == ["sleep a"]
    assert world.core.books.reservations["s"].engine_id == "a"


def test_a_start_is_stopped_when_its_gpu_is_given_back():
    world = lent()
    world(replace(ON_G0, engine="one"))
    assert world(FetchFinished("x", "a")) + world(NONE) == ["start a as one on g0", "stop one"]


def test_a_claim_waits_while_its_config_needs_other_gpus_than_it_was_given():
    world = lent()
    assert world(replace(ON_G0, engine="one")) == ["fetch a on x"]
    assert world.configure(a=policy(2, revision="wider")) == ["cancelfetch a on x"]
    assert world(FetchFinished("x", "a")) + world.wait(60) == []
    assert (
        world.core.books.reservations["r"].why_unplaced == "a now needs 2 GPUs, and it was given 1"
    )
    assert world.configure(a=policy()) == ["fetch a on x"]
    assert world(FetchFinished("x", "a")) == ["start a as one on g0"]


def test_an_engine_that_has_served_and_dies_is_not_replaced():
    world = lent(listed=False, a=EngineState.AWAKE)
    world(replace(ON_G0, engine="a"))
    assert world(EngineExited("a", BROKEN)) + world.wait(60) == []
    assert world.core.books.reservations["r"].exit_reason == "broken"


def test_a_guest_waits_for_a_launchers_engine_to_leave_its_gpu():
    world = lent(listed=False, a=EngineState.AWAKE)
    assert world(ReservationRequested("s", "b", ("g0",), "own", external=True)) == []
    assert world(ReservationsListed(frozenset("s"))) + world.slept("a") == [
        "sleep a",
        "start b as own on g0",
    ]


def test_on_owned_gpus_a_claim_takes_an_engine_that_is_awake_and_then_never_gives_way():
    world = World("a", "Ab")
    world(NONE)
    assert (
        world(ReservationRequested("r", "a")),
        world.core.books.reservations["r"].engine_id,
    ) == ([], "a@d1")
    world(ReservationRequested("r", "a", engine="a@d1"))
    assert world.fetched("b1") == ["start b as e1 on d0"]


def test_a_reserved_engine_that_is_stopped_by_hand_is_no_longer_reserved():
    world = World("A", "")
    world(NONE)
    assert world(ReservationRequested("r", "a")) == []
    assert "stop a" in world(AdminCommand("o", "a", EngineState.STOPPING))
    assert world.core.books.engines["a"].reservation is None
    assert world(NONE) + world(EngineExited("a")) == ["confirm o"]


def test_a_removed_model_that_a_claim_keeps_awake_gets_no_further_replica():
    world = World("A", "", a=policy(max_replicas=2, requests_per_replica=1))
    world(ReservationRequested("r", "a", engine="a"))
    assert world.configure(a=None) + world.load("a", 5, arrivals=5) + world.wait(10) == []
