"""Requests that wait for Ray's autoscaler to bring a GPU."""

from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.events import FetchFinished, RequestCancelled
from tests.scheduling.world import GIB, World, policy


def full_world(**policies):
    return World("A", a=policy(min_replicas=1), **policies)


def test_a_request_waits_until_a_launcher_joins():
    world = full_world()
    assert world.ask("b1", device_wait_s=600) + world.wait(100) == []
    b = world.core.queries.model("b")
    assert (b.waiting, b.why_waiting) == (1, "Ray's autoscaler is to bring it a GPU")
    assert list(world.core.queries.unmet_demand(world.now_s)) == ["b"]
    assert world.join("x", "n2", "") == ["fetch b on x"]
    assert world(FetchFinished("x", "b")) == ["start b as e1 on x0"]
    assert world.awoke("e1", "warm") == ["grant b1 e1 warm"]


def test_it_takes_room_that_is_freed():
    world = full_world()
    world.ask("b1", device_wait_s=600)
    assert world.configure(a=policy()) + world.wait(2) == ["fetch b on h"]


def test_it_is_refused_at_its_deadline():
    world = full_world()
    assert world.ask("b1", device_wait_s=9) + world.wait(8.9) == []
    assert world.wait(0.2)[0].startswith("refuse b1: b needs a whole GPU")


def test_max_queue_cancellation_and_removal():
    world = full_world(b=policy(max_queue=1))
    world.ask("b1", device_wait_s=9)
    assert world.ask("b2", device_wait_s=9)[0].startswith("refuse b2: b needs")
    assert world(RequestCancelled("b1")) + world.ask("b3", device_wait_s=9) == []
    assert world.configure(b=None) == ["refuse b3: The model b has been removed."]


def test_it_does_not_wait_if_no_such_gpu_could_hold_its_model():
    world = World("", capacity=DeviceCapacity(24 * GIB), a=policy("30GiB"))
    assert world.ask("a1", device_wait_s=9)[0].startswith("refuse a1: a can never fit")
