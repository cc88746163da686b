"""The tier of each sleeper's weight image, and wakes that find too little GPU memory free."""

from dataclasses import replace

from fma_ray.protocol.engine import EngineState, EngineStats, WakeDeferred
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import events
from tests.scheduling.world import GIB, World, policy

HOST, DISK = Tier.HOST, Tier.DISK


def held(tier, name="", gib=10, process_gib=1):
    """Return the memory of a sleeper whose image is in `tier`. Images of one name are equal."""
    image = WeightImage(size_bytes=gib * GIB, tier=tier, id=name and f"{name}'s image")
    return SleeperMemory(host_bytes=process_gib * GIB, image=image)


def node(*devices, host_gib=25, disk_gib=100, **memory_and_policies):
    """Return a world of one node. A keyword gives a model's `held(...)` memory, or its policy."""
    memory = {k: v for k, v in memory_and_policies.items() if isinstance(v, SleeperMemory)}
    policies = {k: v for k, v in memory_and_policies.items() if k not in memory}
    budgets = {"host_budget": host_gib * GIB, "disk_budget": disk_gib * GIB}
    return World(*devices, memory=memory, **budgets, **policies)


def used_gib(world):
    """Return what the node's sleepers hold of host memory, and of the disk."""
    view = world.queries.node("n")
    return view.host_bytes / GIB, view.disk_bytes / GIB


def first_sleep(world, **sizes):
    """Start c as e1, and return what follows the command to put it to sleep."""
    world.request_and_fetch("c1")
    world.ready("e1", "warm", held(Tier.DEVICE, **sizes))
    world.set_load("e1", 0, 10)
    return world.command("c", EngineState.ASLEEP)


def use(world, model, requests, memory=None):
    """Have the model serve some requests, and return what follows its sleep."""
    world.request(f"{model}0")
    world.ready(model)
    world.set_load(model, 0, requests)
    world.command(model, EngineState.ASLEEP)
    return world.slept(model, memory or world.memory[model])


def test_a_first_sleep_takes_host_memory_where_there_is_room():
    world = node("a", a=held(HOST, "a"))
    assert (first_sleep(world), used_gib(world)) == (["sleep e1"], (22, 0))


def test_without_room_it_goes_to_the_disk_and_nobody_is_stopped():
    world = node("ab", a=held(HOST, "a"), b=held(HOST, "b"))
    assert (first_sleep(world), used_gib(world)) == (["sleep e1 to disk"], (23, 10))


def test_level_2_goes_to_the_disk_though_there_is_room_and_stays_there():
    world = node("", c=policy(sleeps_on_disk=True))
    assert first_sleep(world) == ["sleep e1 to disk"]
    assert world.slept("e1", held(DISK, "c")) == ["confirm command"]


def test_with_the_disks_budget_spent_a_sleeper_is_stopped():
    world = node("ab", disk_gib=5, a=held(HOST, "a"), b=held(HOST, "b"))
    assert first_sleep(world)[0] in ("stop a", "stop b")


def test_another_image_moves_to_make_room_for_the_processes_of_a_first_sleep():
    world = node("a", host_gib=12, a=held(HOST, "a"))
    assert first_sleep(world, process_gib=2) == ["drain e1", "move a to disk"]
    assert used_gib(world) == (11, 10)
    assert world.send(events.ImageMoved("a", held(DISK, "a"))) == ["sleep e1 to disk"]


def test_growth_moves_the_least_used_image_and_its_device_goes_on_switching():
    world = node("abc", a=held(HOST, "a"), b=held(HOST, "b"))
    use(world, "a", 5)
    assert world.send(EngineStats("a", memory=held(HOST, "a", process_gib=5))) == ["move b to disk"]
    assert "the node's sleepers would take 26.0 GiB" in world.logged["b"]
    assert world.request("a1") == ["wake a"]


def test_a_request_for_an_engine_whose_image_moves_waits_for_that():
    world = node("a", a=held(HOST, "a"))
    grown = held(HOST, "a", process_gib=20)
    assert world.send(EngineStats("a", memory=grown)) == ["move a to disk"]
    assert world.request("a1") == []
    assert "being moved" in world.why_waiting("a")
    assert world.send(events.ImageMoved("a", held(DISK, "a", process_gib=20))) == ["wake a"]


def test_other_models_keep_the_device_while_a_request_waits_for_a_move():
    world = node("abc", a=held(HOST, "a"))
    world.request("b0")
    world.ready("b")
    world.set_load("b", 0)
    world.send(EngineStats("a", memory=held(HOST, "a", process_gib=20)))
    assert world.request("a1") == []
    assert world.request("c1") + world.slept("b") == ["sleep b", "wake c"]


def test_a_launcher_that_finds_less_free_does_not_shrink_the_nodes_budget():
    world = node("a", host_gib=5, a=held(DISK, "a"))
    assert world.join("later", "n", "", disk_budget=GIB) == []


def test_replicas_whose_weights_differ_do_not_change_places_for_ever():
    world = node("a", host_gib=15, a=held(HOST, "a"))
    joined = world.join("twin", "n", "a", memory={"a": held(DISK, "twin")})
    assert joined == ["move a@twin0 to host"]
    [move] = world.send(events.ImageMoved("a@twin0", held(HOST, "twin")))
    moved = move.split()[1]
    assert world.send(events.ImageMoved(moved, held(DISK, moved))) + world.advance(100) == []
    assert world.send(EngineStats(moved)) == []


def test_late_stats_do_not_put_an_image_back():
    world = node("a", host_gib=5, a=held(DISK, "a"))
    world.send(EngineStats("a", memory=held(HOST, "a")))
    assert used_gib(world) == (1, 10)


def test_replicas_are_charged_one_image_until_the_last_has_gone():
    world = node("a", "a", a=held(HOST, "a"))
    assert used_gib(world) == (12, 0)
    world.exited("a")
    assert used_gib(world) == (11, 0)
    world.exited("a@d1")
    assert used_gib(world) == (0, 0)


def test_a_replicas_first_sleep_needs_no_room_for_the_image_that_is_there():
    world = node("a", "A", host_gib=12, a=held(HOST, "a"))
    state = world.private_state
    state.memory.record(state.engines["a@d1"], held(Tier.DEVICE))
    assert world.command("a", EngineState.ASLEEP) == ["sleep a@d1"]
    assert used_gib(world) == (12, 0)


def test_a_full_disk_sends_a_first_sleep_to_host_memory():
    world = node("", c=policy(sleeps_on_disk=True))
    first_sleep(world)
    assert world.send(events.ImageStoreFailed("e1", "No space left on device")) == ["sleep e1"]
    assert used_gib(world) == (11, 0)


def test_a_move_that_fails_is_not_tried_again_and_again():
    world = node("ab", a=held(HOST, "a"), b=held(HOST, "b"))
    use(world, "a", 5)
    world.send(EngineStats("a", memory=held(HOST, "a", process_gib=5)))
    assert world.send(events.ImageStoreFailed("b", "No space left on device")) == ["stop b"]
    assert used_gib(world) == (26, 0)


def test_an_image_comes_back_to_host_memory_when_there_is_room_again():
    world = node("ab", host_gib=15, a=held(HOST, "a"), b=held(DISK, "b"))
    assert world.exited("a") == ["move b to host"]


def test_a_much_used_image_changes_places_with_a_little_used_one_once():
    world = node("ab", host_gib=15, a=held(HOST, "a"), b=held(DISK, "b"))
    assert use(world, "b", 0) == ["confirm command"]
    assert world.request("b1") == ["wake b"]
    assert world.ready("b") == ["admit b1 to b (hot)"]
    assert world.set_load("b", 0, 9) == []
    world.command("b", EngineState.ASLEEP)
    assert world.slept("b", held(DISK, "b")) == ["confirm command", "move a to disk"]
    assert world.send(events.ImageMoved("a", held(DISK, "a"))) == ["move b to host"]
    assert world.send(events.ImageMoved("b", held(HOST, "b"))) + world.advance(600) == []
    assert use(world, "a", 9, held(DISK, "a")) == ["confirm command"]


def test_disk_images_beyond_their_budget_cost_a_sleeper():
    world = node("ab", host_gib=5, disk_gib=25, a=held(DISK, "a"), b=held(DISK, "b"))
    world.request("a1")
    world.ready("a")
    world.set_load("a", 0, 9)
    world.command("a", EngineState.ASLEEP)
    assert world.slept("a", held(DISK, "a", gib=20)) == ["confirm command", "stop b"]
    assert world.logged["b"].endswith("budgets.disk allows 25.0 GiB")


def short_of(gib):
    """Return a world in which a is waking, and the report that its GPU lacks this much."""
    world = World(
        "ab", capacity=DeviceCapacity(40 * GIB, reserve=0.1), memory={"b": SleeperMemory(2 * GIB)}
    )
    assert world.request("a1") == ["wake a"]
    return world, WakeDeferred("a", {}, gib * GIB)


def test_a_wake_waits_for_a_neighbours_peak_to_pass():
    world, deferred = short_of(5)
    assert world.send(deferred) == []
    assert world.why_waiting("a") == "its GPU lacks 5.0 GiB of free memory"
    assert world.advance(1) + world.ready("a") == ["wake a", "admit a1 to a (hot)"]


def outlast(world, deferred):
    """Defer the wake until the scheduler gives up on it, and return what follows."""
    for _ in range(10):
        assert world.send(deferred) + world.advance(1) == ["wake a"]
    return world.send(deferred)


def test_a_lasting_shortage_evicts_another_sleeper_if_that_is_enough():
    world, deferred = short_of(1)
    assert outlast(world, deferred) + world.exited("b") == ["stop b", "wake a"]


def test_a_lasting_shortage_that_no_eviction_would_end_replaces_the_engine():
    world, deferred = short_of(1)
    assert outlast(world, replace(deferred, lacking_bytes=5 * GIB))[0] == "stop a"
