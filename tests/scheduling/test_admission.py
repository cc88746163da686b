"""Requests that have no place, and wait for Ray's autoscaler to bring a GPU."""

from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.events import LauncherLost, RequestCancelled
from tests.scheduling.world import GIB, World, policy


def full_world(**policies):
    return World("A", a=policy(min_replicas=1), **policies)


def test_a_request_waits_until_a_launcher_joins():
    world = full_world()
    assert world.request("b1", device_wait_s=600) + world.advance(100) == []
    b = world.queries.model("b")
    assert (b.waiting, b.why_waiting) == (1, "Ray's autoscaler is to bring it a GPU")
    assert list(world.queries.unmet_demand(world.now_s)) == ["b"]
    assert world.join("x", "n2", "") == ["fetch b on x"]
    assert world.fetched("b", "x") == ["start b as e1 on x0"]
    assert world.ready("e1", "warm") == ["admit b1 to e1 (warm)"]


def test_a_request_takes_room_that_is_freed():
    world = full_world()
    world.request("b1", device_wait_s=600)
    assert world.configure(a=policy()) + world.advance(2) == ["fetch b on main"]


def test_a_request_is_rejected_at_its_deadline():
    world = full_world()
    assert world.request("b1", device_wait_s=9) + world.advance(8.9) == []
    assert world.advance(0.2)[0].startswith("reject b1: b needs a whole GPU")


def test_max_queue_bounds_these_requests_and_a_cancellation_frees_a_place():
    world = full_world(b=policy(max_queue=1))
    world.request("b1", device_wait_s=9)
    assert world.request("b2", device_wait_s=9)[0].startswith("reject b2: b needs")
    assert world.send(RequestCancelled("b1")) + world.request("b3", device_wait_s=9) == []
    assert world.queries.model("b").waiting == 1


def test_a_request_is_rejected_when_its_model_is_removed():
    world = full_world()
    world.request("b1", device_wait_s=9)
    assert world.configure(b=None) == ["reject b1: The model b has been removed."]


def test_a_request_whose_launcher_is_lost_waits_for_another():
    world = World("a")
    assert world.request("a1", device_wait_s=600) == ["wake a"]
    assert world.send(LauncherLost("main")) == []
    assert world.join("x", "n2", "A") == ["admit a1 to a (awake)"]


def test_a_request_does_not_wait_if_no_such_gpu_could_hold_its_model():
    world = World("", capacity=DeviceCapacity(24 * GIB), a=policy("30GiB"))
    assert world.request("a1", device_wait_s=9)[0].startswith("reject a1: a can never fit")
