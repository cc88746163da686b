"""What a model's requests wait for, as the controller's clocks measure it."""

from fma_ray.controller.gateways.wait_clocks import WaitClocks
from fma_ray.protocol.waits import Wait, WaitCause
from tests.scheduling.world import World


def test_a_first_request_waits_for_the_download_then_for_room_and_then_for_the_start():
    world = World("A")
    world.request("b1")
    assert world.queries.wait_of("b") == Wait(WaitCause.DOWNLOAD)
    world.fetched("b")
    assert world.queries.wait_of("b") == Wait(WaitCause.ROOM, "a")
    world.slept("a")
    assert world.queries.wait_of("b") == Wait(WaitCause.START)
    assert world.queries.needs_new_engine("b")


def test_a_request_further_back_in_the_queue_names_the_model_that_holds_the_device():
    world = World("Abc")
    world.request("b1")
    world.request("c1")
    assert world.queries.wait_of("c") == Wait(WaitCause.ROOM, "a")
    assert not world.queries.needs_new_engine("c")
    world.slept("a")
    assert world.queries.wait_of("b") == Wait(WaitCause.WAKE)
    assert world.queries.wait_of("c") == Wait(WaitCause.ROOM, "b")
    world.ready("b")
    assert world.queries.wait_of("b") is None


def test_requests_that_wait_for_another_models_start_all_name_that_model():
    world = World("")
    for waiter in ("a1", "b1", "c1"):
        world.request_and_fetch(waiter)
    assert {world.queries.wait_of(model) for model in "bc"} == {Wait(WaitCause.ROOM, "a")}


def test_a_request_is_charged_only_for_the_time_since_it_came():
    room, wake = Wait(WaitCause.ROOM, "a"), Wait(WaitCause.WAKE)
    waits, times_s = {"b": room}, [0]
    clocks = WaitClocks(waits.get, lambda: times_s[-1])
    with clocks.measure("b") as first:
        times_s.append(3)
        with clocks.measure("b") as second:
            times_s.append(5)
            waits["b"] = wake
            clocks.update(["a", "b"])
            times_s.append(6)
    assert (first, second) == ({room: 5, wake: 1}, {room: 2, wake: 1})
    assert clocks.current("b") is None
