"""Requester Pods' reservations, which are placed, then bound, and then released."""

from dataclasses import replace

import pytest

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.events import LauncherJoined, LauncherLost, ReservationsListed
from tests.scheduling.world import BROKEN, World, policy

ON_G0 = ReservationRequested("r", "a", ("g0",))
NONE_LEFT = ReservationsListed(frozenset())


def borrowed(listed=True, **engines):
    """Return a world that has only the borrowed GPUs g0 and g1, with these engines on g0."""
    world = World()
    world.send(LauncherLost("main"))
    found = tuple(
        DiscoveredEngine(engine=model, model=model, devices=("g0",), state=state)
        for model, state in engines.items()
    )
    capacities = dict.fromkeys(["g0", "g1"], DeviceCapacity())
    world.send(LauncherJoined("x", "n", capacities, engines=found, borrowed=True))
    if listed:
        world.send(NONE_LEFT)
    return world


@pytest.mark.parametrize(
    ("engines", "step"), [({}, "fetch a on x"), ({"a": EngineState.ASLEEP}, "wake a")]
)
def test_a_saved_reservation_takes_no_gpu_until_it_is_confirmed(engines, step):
    released, confirmed = (borrowed(listed=False, **engines) for _ in range(2))
    assert released.send(replace(ON_G0, engine="a")) == []
    assert released.send(NONE_LEFT) == []
    assert released.advance(60) == []
    assert confirmed.send(replace(ON_G0, engine="a")) == []
    assert confirmed.send(ReservationsListed(frozenset("r"))) == [step]


def test_a_sleeper_is_reserved_and_wakes_only_once_the_binding_is_recorded():
    world = borrowed(a=EngineState.ASLEEP)
    assert (world.send(ON_G0), world.reservation("r").engine) == ([], "a")
    assert world.send(replace(ON_G0, engine="a")) + world.request("a1") == ["wake a"]
    assert world.ready("a") == ["admit a1 to a (hot)"]
    assert world.set_load("a", 0) == []
    assert world.send(NONE_LEFT) == ["sleep a"]
    assert world.reservation("r") is not None
    assert (world.slept("a"), world.queries.reservations()) == ([], [])


def test_nothing_else_wakes_or_stays_awake_on_a_borrowed_gpu():
    assert "no requester Pod holds one for a" in borrowed(a=EngineState.ASLEEP).request("a1")[0]
    assert borrowed(listed=False, a=EngineState.AWAKE).send(NONE_LEFT) == ["sleep a"]


def test_reservations_for_one_model_do_not_wait_for_each_other():
    world = borrowed()
    assert world.send(ReservationRequested("r", "a", ("g0",), "one")) == ["fetch a on x"]
    assert world.send(ReservationRequested("s", "a", ("g1",), "two")) == []
    assert world.fetched("a", "x") == ["start a as one on g0", "start a as two on g1"]
    assert world.ready("one", "warm") + world.exited("two", BROKEN) == []
    assert world.advance(2) == ["fetch a on x"]


def test_a_gpus_next_requester_waits_for_the_last_and_gets_its_engine():
    world = borrowed(listed=False, a=EngineState.AWAKE)
    assert world.send(replace(ON_G0, engine="a")) == []
    assert world.send(ReservationRequested("s", "a", ("g0",))) == []
    assert world.send(ReservationsListed(frozenset("rs"))) == []
    assert world.reservation("s").problem.startswith("it does not fit on g0")
    assert world.send(ReservationsListed(frozenset("s"))) + world.slept("a") == ["sleep a"]
    assert world.reservation("s").engine == "a"


def test_a_start_is_stopped_when_its_gpu_is_given_back():
    world = borrowed()
    world.send(replace(ON_G0, engine="one"))
    assert world.fetched("a", "x") + world.send(NONE_LEFT) == ["start a as one on g0", "stop one"]


def test_a_reservation_waits_while_its_config_needs_other_gpus_than_it_was_given():
    world = borrowed()
    assert world.send(replace(ON_G0, engine="one")) == ["fetch a on x"]
    assert world.configure(a=policy(2, revision="wider")) == ["cancel fetch of a on x"]
    assert world.fetched("a", "x") + world.advance(60) == []
    assert world.reservation("r").problem == "a now needs 2 GPUs, and it was given 1"
    assert world.configure(a=policy()) == ["fetch a on x"]
    assert world.fetched("a", "x") == ["start a as one on g0"]


def test_an_engine_that_has_served_and_dies_is_not_replaced():
    world = borrowed(listed=False, a=EngineState.AWAKE)
    world.send(replace(ON_G0, engine="a"))
    assert world.exited("a", BROKEN) + world.advance(60) == []
    assert world.reservation("r").exit_reason == "broken"


def test_an_external_engine_waits_for_a_launchers_engine_to_leave_its_gpu():
    world = borrowed(listed=False, a=EngineState.AWAKE)
    assert world.send(ReservationRequested("s", "b", ("g0",), "own", external=True)) == []
    assert world.send(ReservationsListed(frozenset("s"))) == ["sleep a"]
    assert world.slept("a") == ["start b as own on g0"]


def test_on_owned_gpus_a_reservation_takes_an_engine_that_is_awake_and_pins_it():
    world = World("a", "Ab")
    world.send(NONE_LEFT)
    assert world.send(ReservationRequested("r", "a")) == []
    assert world.reservation("r").engine == "a@d1"
    world.send(ReservationRequested("r", "a", engine="a@d1"))
    assert world.request_and_fetch("b1") == ["start b as e1 on d0"]


def test_a_reserved_engine_that_is_stopped_manually_is_no_longer_reserved():
    world = World("A", "")
    world.send(NONE_LEFT)
    assert world.send(ReservationRequested("r", "a")) == []
    assert "stop a" in world.command("a", EngineState.STOPPING)
    assert world.queries.engine("a").reservation is None
    assert world.send(NONE_LEFT) + world.exited("a") == ["confirm command"]


def test_a_removed_model_that_a_reservation_keeps_awake_gets_no_further_replica():
    world = World("A", "", a=policy(max_replicas=2, requests_per_replica=1))
    world.send(ReservationRequested("r", "a", engine="a"))
    assert world.configure(a=None) + world.set_load("a", 5, arrivals=5) + world.advance(10) == []
