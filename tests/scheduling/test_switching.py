"""One switch of models, from the request to its admission, and what can go wrong in it."""

from fma_ray.protocol.engine import AfterDrain, DiscoveredEngine, Drain, EngineState
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import UnusedDevice
from fma_ray.scheduling.actions import CloseGate
from fma_ray.scheduling.events import (
    LauncherJoined,
    LauncherLost,
    RequestCancelled,
)
from fma_ray.scheduling.state import TICKET_GRACE_S
from tests.scheduling.world import BROKEN, World, policy


def test_a_request_for_an_awake_model_is_admitted_at_once():
    assert World("A").request("a1") == ["admit a1 to a (awake)"]


def test_the_victim_sleeps_and_only_then_does_the_sleeper_wake():
    world = World("Ab")
    assert (world.request("b1"), world.routes) == (["sleep a"], {"a": ()})
    assert world.slept("a") == ["wake b"]
    assert (world.ready("b"), world.routes) == (["admit b1 to b (hot)"], {"a": (), "b": ("b",)})
    assert world.logged == {
        "a": "sleep: it is idle, and b needs its device",
        "b": "wake: 1 request waits",
    }


def test_nothing_is_drained_until_the_weights_are_downloaded():
    assert World("A").request_and_fetch("b1") == ["sleep a"]


def test_a_download_holds_up_no_other_model():
    world = World("a")
    world.request("b1")
    assert world.request("a1") == ["wake a"]
    assert world.why_waiting("b") == "its weights are being downloaded"


def test_waiters_share_one_start_which_outlives_its_callers():
    world = World()
    assert world.request_and_fetch("a1") == ["start a as e1 on d0"]
    assert world.send(RequestCancelled("a1")) + world.request("a2") + world.request("a3") == []
    assert world.ready("e1", "warm") == ["admit a2 to e1 (warm)", "admit a3 to e1 (warm)"]


def test_a_drain_admits_the_requests_that_hold_a_ticket_but_not_for_ever():
    world = World("ab", b=policy(max_wait_s=0))
    for waiter in ("a1", "b1", "a2"):
        world.request(waiter)
    world.ready("a")
    assert CloseGate("main", "a", tickets=2) in world.last_actions
    assert world.advance(TICKET_GRACE_S - 0.1) == []
    assert world.advance(0.1) == ["sleep a"]
    drains = [action.drain for action in world.last_actions if hasattr(action, "drain")]
    assert drains == [Drain(tickets=2, grace_s=0, then=AfterDrain.GIVE_UP)]


def test_a_failed_start_fails_its_waiters_and_the_others_go_on():
    world = World("b")
    world.request_and_fetch("a1")
    world.request("b1")
    assert world.exited("e1", BROKEN) == ["reject a1: broken", "wake b"]


def test_a_broken_model_backs_off_except_for_a_manual_wake():
    world = World()
    for pause_s in (2, 4, 8):
        assert world.request("a1") == ["fetch a on main"]
        assert world.fetched("a", error=BROKEN) == ["reject a1: broken"]
        world.advance(pause_s - 0.5)
        assert world.request("a1") == ["reject a1: broken"]
        world.advance(0.5)
    world.now_s -= 1
    assert world.request("a1", manual=True) == ["fetch a on main"]


def test_after_a_failed_wake_the_waiters_get_a_new_engine():
    world = World("a")
    world.request("a1")
    assert world.exited("a", BROKEN) == ["fetch a on main"]
    assert world.fetched("a") == ["start a as e1 on d0"]


def test_a_model_that_failed_in_one_place_tries_the_others_in_turn():
    world = World()
    world.join("x", "n2", "")
    for number, launcher in enumerate(["main", "x", "main", "x"], 1):
        world.request_and_fetch("a1", launcher)
        world.exited(f"e{number}", BROKEN)
        world.advance(100)


def test_a_start_that_the_last_controller_ordered_is_stopped():
    found = DiscoveredEngine(engine="a", model="a", devices=("g",), state=EngineState.STARTING)
    assert World().send(LauncherJoined("x", "n2", {"g": DeviceCapacity()}, (found,))) == ["stop a"]


def test_a_stop_command_ends_a_start():
    world = World()
    world.request_and_fetch("a1")
    assert world.command("a", EngineState.STOPPING) == [
        "reject a1: a was stopped.",
        "stop e1",
    ]
    assert world.ready("e1", "warm") == []
    assert world.exited("e1") == ["confirm command"]


def test_a_stop_command_ends_a_download_and_is_no_failure():
    world = World()
    world.request("a1")
    assert "cancel fetch of a on main" in world.command("a", EngineState.STOPPING)
    assert world.request("a2") == []
    assert world.fetched("a", error=BROKEN) == ["fetch a on main"]


def test_a_command_is_confirmed_once_every_replica_has_obeyed():
    world = World("A", "a")
    assert world.command("a", EngineState.STOPPING) == ["stop a", "stop a@d1"]
    assert (world.exited("a"), world.exited("a@d1")) == ([], ["confirm command"])


def test_a_sleep_command_that_fails_says_so():
    world = World("A")
    world.command("a", EngineState.ASLEEP)
    assert world.exited("a", BROKEN) == ["reject command: broken"]


def test_a_stuck_node_delays_no_other():
    world = World("Ab")
    world.join("x", "n2", "c")
    world.request("b1")
    assert world.request("c1") == ["wake c"]


def test_a_lost_launchers_waiters_move_or_are_rejected():
    world = World("a")
    world.join("x", "n2", "")
    world.request("a1")
    assert world.send(LauncherLost("main")) == ["fetch a on x"]
    assert world.send(LauncherLost("x")) == ["reject a1: There is no device for a to run on."]


def test_two_halves_of_a_device_never_change_its_memory_at_once():
    world = World()
    for launcher, model in [("left", "a"), ("right", "b")]:
        found = DiscoveredEngine(
            engine=model, model=model, devices=("g",), state=EngineState.ASLEEP
        )
        world.send(LauncherJoined(launcher, "n", {"g": DeviceCapacity(portion=0.5)}, (found,)))
    assert (world.request("a1"), world.request("b1")) == (["wake a"], [])
    assert world.ready("a") == ["admit a1 to a (hot)", "wake b"]


def test_a_device_that_is_offered_twice_is_used_once():
    world = World()
    world.send(LauncherJoined("x", "n2", {"d0": DeviceCapacity()}))
    assert [portion.launcher for portion in world.private_state.topology.portions] == ["main"]
    unused = UnusedDevice(launcher="x", device="d0", held_by="main")
    assert world.queries.unused_devices() == [unused]


def test_a_gate_that_the_last_controller_closed_is_opened_again():
    found = DiscoveredEngine(engine="a", model="a", devices=("g",), state=EngineState.DRAINING)
    joined = LauncherJoined("x", "n2", {"g": DeviceCapacity()}, engines=(found,))
    assert World().send(joined) == ["reopen a"]
