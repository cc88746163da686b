"""Each test states a promise. No mocks, clock or cluster."""

from fma_ray.errors import FmaError
from fma_ray.scheduling.actions import (
    Abandon,
    Confirm,
    Fetch,
    Grant,
    Publish,
    Refuse,
    Sleep,
    Start,
    Stop,
    Wake,
)
from fma_ray.scheduling.events import (
    Awoke,
    Cancelled,
    Ended,
    Fetched,
    Found,
    Hold,
    HostJoined,
    HostLost,
    Ordered,
    Requested,
    Slept,
)
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.scheduler import TICKET_GRACE_S, Scheduler

BROKEN = FmaError("engine_start_failed", "broken")


class World:
    """One host, `h`, with one device. Engines that it starts with are named for their models."""

    def __init__(self, awake="", asleep="", limit=8, reserve=0, residue=0):
        self.core, self.now_s = Scheduler(limit), 100.0
        found = [Found(m, m, "d", m == awake, residue) for m in asleep + awake]
        self(HostJoined("h", "n", (Hold("d", 1, reserve),), tuple(found)))

    def __call__(self, event):
        return [a for a in self.core.handle(event, self.now_s) if not isinstance(a, Publish)]

    def fetched(self, waiter, model, host="h"):
        assert self(Requested(waiter, model)) == [Fetch(host, model)]
        return self(Fetched(host, model))


def test_an_awake_model_is_granted_at_once():
    assert World(awake="a")(Requested("w", "a")) == [Grant("w", "a", "awake")]


def test_what_is_in_the_way_sleeps_and_only_then_does_the_sleeper_wake():
    world = World(awake="a", asleep="b")
    assert world(Requested("w", "b")) == [Sleep("h", "a")]
    assert world(Slept("a")) == [Wake("h", "b")]
    assert world(Awoke("b", "hot")) == [Grant("w", "b", "hot")]


def test_a_route_is_withdrawn_before_its_drain_and_published_before_its_grants():
    core = World(awake="a", asleep="b").core
    assert core.handle(Requested("w", "b"), 100) == [Publish("a", None), Sleep("h", "a")]
    core.handle(Slept("a"), 100)
    assert core.handle(Awoke("b", "hot"), 100) == [Publish("b", "b"), Grant("w", "b", "hot")]


def test_nothing_is_drained_until_the_weights_are_downloaded():
    assert World(awake="a").fetched("w", "b") == [Sleep("h", "a")]


def test_a_download_holds_up_no_other_model():
    world = World(asleep="a")
    world(Requested("w1", "b"))
    assert world(Requested("w2", "a")) == [Wake("h", "a")]


def test_waiters_share_one_start():
    world = World()
    assert world.fetched("w1", "a") == [Start("h", "e1", "a", "d")]
    assert world(Requested("w2", "a")) == []
    assert world(Awoke("e1", "warm")) == [Grant("w1", "e1", "warm"), Grant("w2", "e1", "warm")]


def test_a_drain_waits_for_the_requests_that_were_just_let_through():
    world = World(asleep="ab")
    for waiter, model in [("w1", "a"), ("w2", "b"), ("w3", "a")]:
        world(Requested(waiter, model))
    assert world(Awoke("a", "hot"))[-1] == Sleep("h", "a", tickets=2, grace_s=TICKET_GRACE_S)


def test_models_are_served_in_the_order_of_their_oldest_waiter():
    world = World(awake="a", asleep="bc")
    for waiter, model in [("w1", "c"), ("w2", "a"), ("w3", "b")]:
        world(Requested(waiter, model))
    assert world(Slept("a")) == [Wake("h", "c")]
    world(Awoke("c", "hot"))
    assert world(Slept("c")) == [Wake("h", "a")]


def test_a_cancelled_waiter_wakes_nothing():
    world = World(awake="a", asleep="b")
    world(Requested("w", "b"))
    world(Cancelled("w"))
    assert world(Slept("a")) == []


def test_a_start_outlives_its_callers():
    world = World()
    world.fetched("w1", "a")
    assert world(Cancelled("w1")) == []
    assert world(Awoke("e1", "warm")) == []
    assert world(Requested("w2", "a")) == [Grant("w2", "e1", "awake")]


def test_the_sleeper_limit_evicts_the_least_recently_used():
    world = World(asleep="ab", limit=1)
    world.now_s += 1
    world(Requested("w", "a", by_hand=True))
    world(Awoke("a", "hot"))
    world(Ordered("o", "a", Phase.ASLEEP))
    world(Slept("a"))
    assert world.fetched("w", "c") == [Stop("h", "b")]
    assert world(Ended("b")) == [Start("h", "e1", "c", "d")]


def test_a_sleeper_that_somebody_waits_for_is_evicted_last():
    world = World(awake="c", asleep="ab", limit=2)
    world.now_s += 1
    world.fetched("w1", "d")
    world(Requested("w2", "a"))
    assert world(Slept("c")) == [Stop("h", "b")]


def test_residue_beyond_the_reserve_evicts():
    assert World(asleep="ab", reserve=10, residue=6).fetched("w", "c") == [Stop("h", "a")]


def test_with_no_sleepers_allowed_an_engine_stops_without_sleeping():
    assert World(awake="a", limit=0).fetched("w", "b") == [Stop("h", "a")]


def test_a_failed_start_fails_its_waiters_and_the_others_go_on():
    world = World(asleep="b")
    world.fetched("w1", "a")
    world(Requested("w2", "b"))
    assert world(Ended("e1", BROKEN)) == [Refuse("w1", BROKEN), Wake("h", "b")]


def test_a_broken_model_backs_off_except_by_hand():
    world = World()
    for pause_s in (2, 4, 8):
        assert world(Requested("w", "a")) == [Fetch("h", "a")]
        assert world(Fetched("h", "a", BROKEN)) == [Refuse("w", BROKEN)]
        world.now_s += pause_s - 0.5
        assert world(Requested("w", "a")) == [Refuse("w", BROKEN)]
        world.now_s += 0.5
    world.now_s -= 1
    assert world(Requested("w", "a", by_hand=True)) == [Fetch("h", "a")]


def test_after_a_failed_wake_the_waiters_get_a_new_engine():
    world = World(asleep="a")
    world(Requested("w", "a"))
    assert world(Ended("a", BROKEN)) == [Fetch("h", "a")]
    assert world(Fetched("h", "a")) == [Start("h", "e1", "a", "d")]


def test_stop_by_hand_ends_a_start():
    world = World()
    world.fetched("w", "a")
    refusal, stop = world(Ordered("o", "a", Phase.STOPPING))
    assert (refusal.waiter, stop) == ("w", Stop("h", "e1"))
    assert world(Awoke("e1", "warm")) == []
    assert world(Ended("e1")) == [Confirm("o")]


def test_stop_by_hand_ends_a_download_and_is_no_failure():
    world = World()
    world(Requested("w1", "a"))
    assert world(Ordered("o", "a", Phase.STOPPING))[1:] == [Abandon("h", "a"), Confirm("o")]
    assert world(Requested("w2", "a")) == []
    assert world(Fetched("h", "a", BROKEN)) == [Fetch("h", "a")]


def test_a_sleep_by_hand_that_fails_says_so():
    world = World(awake="a")
    world(Ordered("o", "a", Phase.ASLEEP))
    assert world(Ended("a", BROKEN)) == [Refuse("o", BROKEN)]


def test_a_model_that_failed_in_one_place_tries_the_others_in_turn():
    world = World()
    world(HostJoined("h2", "n2", (Hold("d2"),)))
    for host in ("h", "h2", "h", "h2"):
        [start] = world.fetched("w", "a", host)
        world(Ended(start.engine, BROKEN))
        world.now_s += 100


def test_a_free_device_is_used_before_an_awake_model_is_displaced():
    world = World(awake="a")
    world(HostJoined("h2", "n2", (Hold("d2"),)))
    assert world.fetched("w", "b", "h2") == [Start("h2", "e1", "b", "d2")]


def test_a_stuck_node_delays_no_other():
    world = World(awake="a", asleep="b")
    world(HostJoined("h2", "n2", (Hold("d2"),), (Found("c", "c", "d2", awake=False),)))
    world(Requested("w1", "b"))
    assert world(Requested("w2", "c")) == [Wake("h2", "c")]


def test_a_lost_hosts_waiters_move_or_are_told():
    world = World(asleep="a")
    world(HostJoined("h2", "n2", (Hold("d2"),)))
    world(Requested("w", "a"))
    assert world(HostLost("h")) == [Fetch("h2", "a")]
    [refusal] = world(HostLost("h2"))
    assert (refusal.waiter, refusal.error.code) == ("w", "no_device")


def test_two_halves_of_a_device_never_change_its_memory_at_once():
    world = World()
    world(HostLost("h"))
    for host, model in [("left", "a"), ("right", "b")]:
        world(HostJoined(host, "n", (Hold("d", 0.5),), (Found(model, model, "d", awake=False),)))
    assert world(Requested("w1", "a")) == [Wake("left", "a")]
    assert world(Requested("w2", "b")) == []
    assert world(Awoke("a", "hot")) == [Grant("w1", "a", "hot"), Wake("right", "b")]


def test_a_device_that_is_claimed_twice_is_used_once():
    world = World()
    world(HostJoined("h2", "n2", (Hold("d"),)))
    assert [slot.host for slot in world.core.slots()] == ["h"]
    assert world.core.refused_devices == {("h2", "d"): "h"}
