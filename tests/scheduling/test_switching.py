"""One switch, from the request to the grant, and what can go wrong in it."""

from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.actions import CloseGate, Drain
from fma_ray.scheduling.events import (
    AdminCommand,
    EngineExited,
    FetchFinished,
    LauncherJoined,
    LauncherLost,
    RequestCancelled,
)
from fma_ray.scheduling.state import TICKET_GRACE_S
from tests.scheduling.world import BROKEN, World, policy


def test_an_awake_model_is_granted_at_once():
    assert World("A").ask("a1") == ["grant a1 a awake"]


def test_what_is_in_the_way_sleeps_and_only_then_does_the_sleeper_wake():
    world = World("Ab")
    assert (world.ask("b1"), world.routes) == (["sleep a"], {"a": ()})
    assert world.slept("a") == ["wake b"]
    assert (world.awoke("b"), world.routes) == (["grant b1 b hot"], {"a": (), "b": ("b",)})
    assert world.notes == {
        "a": "sleep: it is idle, and b needs its device",
        "b": "wake: 1 request waits",
    }


def test_nothing_is_drained_until_the_weights_are_downloaded():
    assert World("A").fetched("b1") == ["sleep a"]


def test_a_download_holds_up_no_other_model():
    world = World("a")
    world.ask("b1")
    assert world.ask("a1") == ["wake a"]
    assert world.why_waiting("b") == "its weights are being downloaded"


def test_waiters_share_one_start_which_outlives_its_callers():
    world = World()
    assert world.fetched("a1") == ["start a as e1 on d0"]
    assert world(RequestCancelled("a1")) + world.ask("a2") + world.ask("a3") == []
    assert world.awoke("e1", "warm") == ["grant a2 e1 warm", "grant a3 e1 warm"]


def test_a_drain_admits_the_requests_that_were_let_through_but_not_for_ever():
    world = World("ab", b=policy(max_wait_s=0))
    for waiter in ("a1", "b1", "a2"):
        world.ask(waiter)
    world.awoke("a")
    assert CloseGate("h", "a", tickets=2) in world.raw
    assert world.wait(TICKET_GRACE_S - 0.1) == []
    assert world.wait(0.1) == ["sleep a"]
    assert [action.drain for action in world.raw if hasattr(action, "drain")] == [Drain(2, 0, 118)]


def test_a_failed_start_fails_its_waiters_and_the_others_go_on():
    world = World("b")
    world.fetched("a1")
    world.ask("b1")
    assert world(EngineExited("e1", BROKEN)) == ["refuse a1: broken", "wake b"]


def test_a_broken_model_backs_off_except_by_hand():
    world = World()
    for pause_s in (2, 4, 8):
        assert world.ask("a1") == ["fetch a on h"]
        assert world(FetchFinished("h", "a", BROKEN)) == ["refuse a1: broken"]
        world.wait(pause_s - 0.5)
        assert world.ask("a1") == ["refuse a1: broken"]
        world.wait(0.5)
    world.now_s -= 1
    assert world.ask("a1", manual=True) == ["fetch a on h"]


def test_after_a_failed_wake_the_waiters_get_a_new_engine():
    world = World("a")
    world.ask("a1")
    assert world(EngineExited("a", BROKEN)) == ["fetch a on h"]
    assert world(FetchFinished("h", "a")) == ["start a as e1 on d0"]


def test_a_model_that_failed_in_one_place_tries_the_others_in_turn():
    world = World()
    world.join("x", "n2", "")
    for number, launcher in enumerate("hxhx", 1):
        world.fetched("a1", launcher)
        world(EngineExited(f"e{number}", BROKEN))
        world.wait(100)


def test_a_start_that_the_last_controller_ordered_is_stopped():
    found = DiscoveredEngine(engine="a", model="a", devices=("g",), state=EngineState.STARTING)
    assert World()(LauncherJoined("x", "n2", {"g": DeviceCapacity()}, (found,))) == ["stop a"]


def test_stop_by_hand_ends_a_start():
    world = World()
    world.fetched("a1")
    assert world(AdminCommand("o", "a", EngineState.STOPPING)) == [
        "refuse a1: a was stopped.",
        "stop e1",
    ]
    assert world.awoke("e1", "warm") == []
    assert world(EngineExited("e1")) == ["confirm o"]


def test_stop_by_hand_ends_a_download_and_is_no_failure():
    world = World()
    world.ask("a1")
    assert "cancelfetch a on h" in world(AdminCommand("o", "a", EngineState.STOPPING))
    assert world.ask("a2") == []
    assert world(FetchFinished("h", "a", BROKEN)) == ["fetch a on h"]


def test_an_order_is_confirmed_once_every_copy_has_obeyed():
    world = World("A", "a")
    assert world(AdminCommand("o", "a", EngineState.STOPPING)) == ["stop a", "stop a@d1"]
    assert (world(EngineExited("a")), world(EngineExited("a@d1"))) == ([], ["confirm o"])


def test_a_sleep_by_hand_that_fails_says_so():
    world = World("A")
    world(AdminCommand("o", "a", EngineState.ASLEEP))
    assert world(EngineExited("a", BROKEN)) == ["refuse o: broken"]


def test_a_stuck_node_delays_no_other():
    world = World("Ab")
    world.join("x", "n2", "c")
    world.ask("b1")
    assert world.ask("c1") == ["wake c"]


def test_a_lost_hosts_waiters_move_or_are_told():
    world = World("a")
    world.join("x", "n2", "")
    world.ask("a1")
    assert world(LauncherLost("h")) == ["fetch a on x"]
    assert world(LauncherLost("x")) == ["refuse a1: There is no device for a to run on."]


def test_two_halves_of_a_device_never_change_its_memory_at_once():
    world = World()
    for launcher, model in [("left", "a"), ("right", "b")]:
        found = DiscoveredEngine(
            engine=model, model=model, devices=("g",), state=EngineState.ASLEEP
        )
        world(LauncherJoined(launcher, "n", {"g": DeviceCapacity(portion=0.5)}, (found,)))
    assert (world.ask("a1"), world.ask("b1")) == (["wake a"], [])
    assert world.awoke("a") == ["grant a1 a hot", "wake b"]


def test_a_device_that_is_claimed_twice_is_used_once():
    world = World()
    world(LauncherJoined("x", "n2", {"d0": DeviceCapacity()}))
    assert [slot.launcher for slot in world.core.slots()] == ["h"]
    assert world.core.launchers.refused == {("x", "d0"): "h"}


def test_a_gate_that_the_last_controller_closed_is_opened_again():
    found = DiscoveredEngine(engine="a", model="a", devices=("g",), state=EngineState.DRAINING)
    assert World()(LauncherJoined("x", "n2", {"g": DeviceCapacity()}, (found,))) == ["reopengate a"]
