"""Draining nodes: their requests finish, and their pinned models are started elsewhere first."""

from dataclasses import replace

import pytest

from fma_ray.protocol.bridge import ReservationRequested
from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import NodeWork, Scheduler, SleeperLimits, events
from fma_ray.scheduling.settings import LINGER_S
from tests.scheduling.world import BROKEN, World, auto, policy

PINNED = policy(min_replicas=1)
REPLACE_S = 300


def two_nodes(main, other="", **policies):
    """Return an idle world with these devices on the node n, and one more on the node m."""
    world = World(*main.split(), **policies)
    world.join("x", "m", other)
    world.advance(LINGER_S)
    return world


def drain(world, *nodes, closing=False):
    return world.send(events.NodesDraining(dict.fromkeys(nodes, world.now_s + REPLACE_S), closing))


def work(world, node="n"):
    return world.queries.node_work(node, world.now_s)


def test_idle_engines_and_sleepers_stop_and_the_next_request_goes_elsewhere():
    world = two_nodes("A b")
    assert drain(world, "n") == ["stop a", "stop b"]
    assert world.logged["a"] == "stop: its node is draining"
    assert world.request_and_fetch("b1", "x") == ["start b as e1 on x0"]
    world.exited("a"), world.exited("b")
    assert work(world) == NodeWork()


def test_a_busy_engine_takes_no_new_request_and_stops_a_while_after_its_last():
    world = two_nodes("A")
    world.set_load("a", 2)
    assert (drain(world, "n"), world.routes["a"]) == (["drain a"], ())
    assert (world.advance(3600), work(world)) == ([], NodeWork(engines=("a",), requests=2))
    assert world.set_load("a", 0) == []
    assert world.advance(LINGER_S) == ["stop a"]


def test_paused_requests_are_resumed_on_the_draining_node():
    world = two_nodes("Ab", b=policy(priority=1))
    world.send(events.LauncherLost("x"))
    world.set_load("a", 1, pausable=1)
    assert "pause a" in world.request("b1") + world.advance(10)
    assert world.slept("a", paused=1) == ["wake b"]
    world.ready("b"), world.set_load("b", 1)
    assert (drain(world, "n"), work(world).requests) == (["drain b"], 2)
    assert world.set_load("b", 0) + world.advance(LINGER_S) == ["stop b"]
    assert world.exited("b") == ["wake a"]
    assert (world.ready("a"), world.routes["a"]) == (["drain a"], ())
    assert world.set_load("a", 0) + world.advance(LINGER_S) == ["stop a"]


def test_requests_that_wait_for_a_start_there_move_to_another_node():
    world = World("")
    assert world.request_and_fetch("a1") == ["start a as e1 on d0"]
    world.join("x", "m", "")
    assert drain(world, "n") == ["stop e1", "fetch a on x"]
    assert world.fetched("a", "x") + world.ready("e2") == [
        "start a as e2 on x0",
        "admit a1 to e2 (hot)",
    ]


def test_requests_for_the_only_node_wait_for_the_next_and_are_demand_for_the_autoscaler():
    world = World("a")
    drain(world, "n")
    refusal = "reject a1: No device has room for a, except on a node that is draining."
    assert world.request("a1") == [refusal]
    assert world.request("a2", device_wait_s=60) == []
    assert list(world.queries.unmet_demand(world.now_s)) == ["a"]
    assert world.join("x", "m", "") == ["fetch a on x"]


@pytest.mark.parametrize("pinned", [PINNED, auto("0.5", place=0, min_replicas=1)])
def test_a_pinned_model_serves_until_its_replacement_does(pinned):
    world = two_nodes("A", a=pinned)
    assert drain(world, "n") == ["fetch a on x"]
    assert world.fetched("a", "x") == ["start a as e1 on x0"]
    assert world.advance(100) + world.request("a1") == ["admit a1 to a (awake)"]
    assert (world.routes["a"], work(world).pinned_models) == (("a",), ("a",))
    assert (world.ready("e1"), world.routes["a"]) == (["drain a"], ("e1",))


def test_a_pinned_model_without_room_elsewhere_stops_at_once():
    world = two_nodes("A", "B", a=PINNED, b=PINNED)
    assert drain(world, "n") == ["stop a"]
    assert world.queries.placement_notes() == ["a: replicas.min is 1, and there is room for 0."]
    assert world.queries.unmet_demand(world.now_s)["a"].engines == 1


def test_only_as_many_replicas_serve_on_as_there_is_room_for():
    world = two_nodes("A A", a=policy(min_replicas=2, max_replicas=2))
    assert drain(world, "n") == ["fetch a on x"]
    assert sorted(world.fetched("a", "x")) == ["start a as e1 on x0", "stop a@d1"]
    assert world.ready("e1") == ["stop a"]


def test_a_replacement_that_fails_or_takes_too_long_does_not_hold_up_the_drain():
    failing, slow = (two_nodes("A", a=PINNED) for _ in range(2))
    drain(failing, "n"), drain(slow, "n")
    failing.fetched("a", "x")
    assert failing.exited("e1", BROKEN) == ["stop a"]
    assert slow.advance(REPLACE_S - 1) == []
    assert slow.advance(1) == ["stop a"]


def test_a_replacement_moves_again_if_its_own_node_drains():
    world = two_nodes("A", a=PINNED)
    drain(world, "n"), world.fetched("a", "x")
    world.join("y", "o", "")
    assert sorted(drain(world, "n", "m")) == ["fetch a on y", "stop e1"]
    assert world.routes["a"] == ("a",)


def test_a_restarted_controller_keeps_the_pinned_model_serving_while_it_is_replaced():
    world = World(a=PINNED)
    world.scheduler = Scheduler(SleeperLimits(standby_replicas=False))
    world.queries = world.scheduler.queries
    world.configure()
    drain(world, "n")
    assert world.join("main", "n", "A", "b") == ["stop b"]
    assert world.join("x", "m", "") + world.send(events.InitialSyncDone()) == ["fetch a on x"]
    assert (world.advance(100), world.routes["a"]) == ([], ("a",))


def test_a_preloaded_model_is_preloaded_again_elsewhere():
    world = two_nodes("a", a=policy(preload=True))
    assert drain(world, "n") == ["stop a"]
    assert world.exited("a") + world.advance(5) == ["fetch a on x"]


def test_a_node_that_is_put_back_takes_its_waiting_requests():
    world = World("")
    drain(world, "n")
    assert world.request("a1", device_wait_s=60) == []
    assert drain(world) == ["fetch a on main"]


def test_a_closing_cluster_serves_its_queue_and_starts_nothing_else():
    world = two_nodes("A", "b", a=PINNED, c=policy(preload=True))
    assert drain(world, "n", closing=True)[-1] == "stop a"
    assert world.exited("a") + world.advance(60) == []
    assert (world.request("b1"), work(world, "m").waiting) == (["wake b"], 1)
    assert world.ready("b") == ["admit b1 to b (hot)"]
    drain(world, "n", "m", closing=True)
    world.send(events.WorkersMissing(any_missing=True))
    assert world.request("a1", device_wait_s=60)[0].startswith("reject a1")


def test_a_requesters_engine_finishes_and_ends_and_no_other_takes_its_gpu():
    world = World()
    found = DiscoveredEngine(engine="a", model="a", devices=("g0",), state=EngineState.AWAKE)
    capacities = {"g0": DeviceCapacity(), "g1": DeviceCapacity()}
    world.send(events.LauncherJoined("x", "m", capacities, engines=(found,), borrowed=True))
    world.send(ReservationRequested("r", "a", ("g0",), engine="a"))
    world.set_load("a", 1)
    assert drain(world, "m") == ["drain a"]
    assert world.set_load("a", 0) + world.advance(LINGER_S) == ["stop a"]
    world.exited("a")
    assert world.reservation("r").exit_reason == "its engine has ended"
    world.send(ReservationRequested("s", "b", ("g1",)))
    world.send(events.ReservationsListed(frozenset("s")))
    assert world.reservation("s").problem == "its node is draining"


def test_an_unbound_reservation_keeps_off_a_cordoned_node_and_a_bound_one_stays():
    world = two_nodes("a")
    wanted = ReservationRequested("r", "a", ())
    world.send(wanted), world.send(events.ReservationsListed(frozenset("r")))
    assert world.reservation("r").engine == "a"
    world.send(events.LaunchersCordoned(frozenset({"main"})))
    assert world.reservation("r").launcher == "x"
    world.send(events.LaunchersCordoned(frozenset({"main", "x"})))
    assert world.reservation("r").problem == "no GPU has room for it, except on a cordoned node"
    world.send(events.LaunchersCordoned(frozenset()))
    assert world.send(replace(wanted, engine="a")) == ["wake a"]
    assert world.send(events.LaunchersCordoned(frozenset({"main"}))) == []
    assert world.reservation("r").launcher == "main"
