"""Where sleepers' images go when host memory is short, and wakes that find their GPU short."""

from dataclasses import replace

from fma_ray.protocol.engine import EngineState, EngineStats, WakeDeferred
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling import events
from fma_ray.scheduling.events import AdminCommand, EngineExited, EngineReady
from tests.scheduling.world import GIB, World, policy

HOST, DISK = Tier.HOST, Tier.DISK


def held(tier, name="", gib=10, process_gib=1):
    image = WeightImage(size_bytes=gib * GIB, tier=tier, id=name and f"{name}'s image")
    return SleeperMemory(host_bytes=process_gib * GIB, image=image)


def node(*devices, launcher=25, disk=100, **memory_and_policies):
    """Keywords give a model's memory, as `a=held(...)`, or its policy."""
    memory = {k: v for k, v in memory_and_policies.items() if isinstance(v, SleeperMemory)}
    policies = {k: v for k, v in memory_and_policies.items() if k not in memory}
    budgets = {"host_budget": launcher * GIB, "disk_budget": disk * GIB}
    return World(*devices, memory=memory, **budgets, **policies)


def used_gib(world):
    found = world.core.launchers.nodes["n"]
    return found.host_bytes / GIB, found.disk_bytes / GIB


def first_sleep(world, **sizes):
    world.fetched("c1")
    world(EngineReady("e1", "warm", held(Tier.DEVICE, **sizes)))
    world.load("e1", 0, 10)
    return world(AdminCommand("o", "c", EngineState.ASLEEP))


def use(world, model, requests):
    world.ask(f"{model}0")
    world.awoke(model)
    world.load(model, 0, requests)
    world(AdminCommand("o", model, EngineState.ASLEEP))
    return world(events.EngineSlept(model, world.core.books.engines[model].memory))


def test_a_first_sleep_takes_host_memory_where_there_is_room():
    world = node("a", a=held(HOST, "a"))
    assert (first_sleep(world), used_gib(world)) == (["sleep e1"], (22, 0))


def test_without_room_it_goes_to_the_disk_and_nobody_is_stopped():
    world = node("ab", a=held(HOST, "a"), b=held(HOST, "b"))
    assert (first_sleep(world), used_gib(world)) == (["sleep e1 to disk"], (23, 10))


def test_level_2_goes_to_the_disk_though_there_is_room_and_stays_there():
    world = node("", c=policy(sleeps_on_disk=True))
    assert first_sleep(world) == ["sleep e1 to disk"]
    assert world(events.EngineSlept("e1", held(DISK, "c"))) == ["confirm o"]


def test_with_the_disks_budget_spent_a_sleeper_is_stopped():
    world = node("ab", disk=5, a=held(HOST, "a"), b=held(HOST, "b"))
    assert first_sleep(world)[0] in ("stop a", "stop b")


def test_another_image_moves_to_make_room_for_the_processes_of_a_first_sleep():
    world = node("a", launcher=12, a=held(HOST, "a"))
    assert first_sleep(world, process_gib=2) == ["closegate e1", "moveimage a to disk"]
    assert used_gib(world) == (11, 10)
    assert world(events.ImageMoved("a", held(DISK, "a"))) == ["sleep e1 to disk"]


def test_growth_moves_the_least_used_image_and_its_device_goes_on_switching():
    world = node("abc", a=held(HOST, "a"), b=held(HOST, "b"))
    use(world, "a", 5)
    assert world(EngineStats("a", memory=held(HOST, "a", process_gib=5))) == ["moveimage b to disk"]
    assert "the node's sleepers would take 26.0 GiB" in world.notes["b"]
    assert world.ask("a1") == ["wake a"]


def test_a_request_for_an_engine_whose_image_moves_waits_for_that():
    world = node("a", a=held(HOST, "a"))
    assert world(EngineStats("a", memory=held(HOST, "a", process_gib=20))) == [
        "moveimage a to disk"
    ]
    assert world.ask("a1") == []
    assert "being moved" in world.why_waiting("a")
    assert world(events.ImageMoved("a", held(DISK, "a", process_gib=20))) == ["wake a"]


def test_other_models_keep_the_device_while_a_request_waits_for_a_move():
    world = node("abc", a=held(HOST, "a"))
    world.ask("b0")
    world.awoke("b")
    world.load("b", 0)
    world(EngineStats("a", memory=held(HOST, "a", process_gib=20)))
    assert world.ask("a1") == []
    assert world.ask("c1") + world.slept("b") == ["sleep b", "wake c"]


def test_a_launcher_that_finds_less_free_does_not_shrink_the_nodes_budget():
    world = node("a", launcher=5, a=held(DISK, "a"))
    assert world.join("later", "n", "", disk_budget=GIB) == []


def test_replicas_whose_weights_differ_do_not_change_places_for_ever():
    world = node("a", launcher=15, a=held(HOST, "a"))
    joined = world.join("twin", "n", "a", memory={"a": held(DISK, "twin")})
    assert joined == ["moveimage a@twin0 to host"]
    [move] = world(events.ImageMoved("a@twin0", held(HOST, "twin")))
    moved = move.split()[1]
    assert world(events.ImageMoved(moved, held(DISK, moved))) + world.wait(100) == []
    assert world(EngineStats(moved)) == []


def test_a_late_reading_does_not_put_an_image_back():
    world = node("a", launcher=5, a=held(DISK, "a"))
    world(EngineStats("a", memory=held(HOST, "a")))
    assert used_gib(world) == (1, 10)


def test_replicas_are_charged_one_image_until_the_last_has_gone():
    world = node("a", "a", a=held(HOST, "a"))
    assert used_gib(world) == (12, 0)
    world(EngineExited("a"))
    assert used_gib(world) == (11, 0)
    world(EngineExited("a@d1"))
    assert used_gib(world) == (0, 0)


def test_a_replicas_first_sleep_needs_no_room_for_the_image_that_is_there():
    world = node("a", "A", launcher=12, a=held(HOST, "a"))
    world.core.books.weigh(world.core.books.engines["a@d1"], held(Tier.DEVICE))
    assert world(AdminCommand("o", "a", EngineState.ASLEEP)) == ["sleep a@d1"]
    assert used_gib(world) == (12, 0)


def test_a_full_disk_sends_a_first_sleep_to_host_memory():
    world = node("", c=policy(sleeps_on_disk=True))
    first_sleep(world)
    assert world(events.ImageStoreFailed("e1", "No space left on device")) == ["sleep e1"]
    assert used_gib(world) == (11, 0)


def test_a_move_that_fails_is_not_tried_again_and_again():
    world = node("ab", a=held(HOST, "a"), b=held(HOST, "b"))
    use(world, "a", 5)
    world(EngineStats("a", memory=held(HOST, "a", process_gib=5)))
    assert world(events.ImageStoreFailed("b", "No space left on device")) == ["stop b"]
    assert used_gib(world) == (26, 0)


def test_an_image_comes_back_to_host_memory_when_there_is_room_again():
    world = node("ab", launcher=15, a=held(HOST, "a"), b=held(DISK, "b"))
    assert world(EngineExited("a")) == ["moveimage b to host"]


def test_a_much_used_image_changes_places_with_a_little_used_one_once():
    world = node("ab", launcher=15, a=held(HOST, "a"), b=held(DISK, "b"))
    assert use(world, "b", 0) == ["confirm o"]
    assert world.ask("b1") + world.awoke("b") + world.load("b", 0, 9) == [
        "wake b",
        "grant b1 b hot",
    ]
    world(AdminCommand("o", "b", EngineState.ASLEEP))
    assert world(events.EngineSlept("b", held(DISK, "b"))) == ["confirm o", "moveimage a to disk"]
    assert world(events.ImageMoved("a", held(DISK, "a"))) == ["moveimage b to host"]
    assert world(events.ImageMoved("b", held(HOST, "b"))) + world.wait(600) == []
    assert use(world, "a", 9) == ["confirm o"]


def test_disk_images_beyond_their_budget_cost_a_sleeper():
    world = node("ab", launcher=5, disk=25, a=held(DISK, "a"), b=held(DISK, "b"))
    world.ask("a1")
    world.awoke("a")
    world.load("a", 0, 9)
    world(AdminCommand("o", "a", EngineState.ASLEEP))
    assert world(events.EngineSlept("a", held(DISK, "a", gib=20))) == ["confirm o", "stop b"]
    assert world.notes["b"].endswith("budgets.disk allows 25.0 GiB")


def short_of(gib):
    world = World(
        "ab", capacity=DeviceCapacity(40 * GIB, reserve=0.1), memory={"b": SleeperMemory(2 * GIB)}
    )
    assert world.ask("a1") == ["wake a"]
    return world, WakeDeferred("a", {}, gib * GIB)


def test_a_wake_waits_for_a_neighbours_peak_to_pass():
    world, deferred = short_of(5)
    assert world(deferred) == []
    assert world.why_waiting("a") == "its GPU lacks 5.0 GiB of free memory"
    assert world.wait(1) + world.awoke("a") == ["wake a", "grant a1 a hot"]


def outlast(world, deferred):
    for _ in range(10):
        assert world(deferred) + world.wait(1) == ["wake a"]
    return world(deferred)


def test_a_lasting_shortage_evicts_another_sleeper_if_that_is_enough():
    world, deferred = short_of(1)
    assert outlast(world, deferred) + world(EngineExited("b")) == ["stop b", "wake a"]


def test_otherwise_the_engine_is_replaced():
    world, deferred = short_of(1)
    assert outlast(world, replace(deferred, lacking_bytes=5 * GIB))[0] == "stop a"
