"""Models of one group share an engine: when they swap, what is kept, and when they part."""

import pytest

from fma_ray.protocol.engine import (
    DiscoveredEngine,
    DrainIncomplete,
    EngineState,
    WakeDeferred,
)
from fma_ray.protocol.launcher import SwapRefused
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.protocol.swap import EngineGroup, KeptImage
from fma_ray.scheduling import TrialOf, events
from fma_ray.scheduling.actions import DropImage
from tests.scheduling.world import BROKEN, World, auto, policy

GROUP = EngineGroup("llama")
IMAGE_BYTES = 100


def member(gpu=1, **fields):
    return policy(gpu, **{"shares_engine": True} | fields)


def memory(model, tier=Tier.HOST):
    return SleeperMemory(image=WeightImage(size_bytes=IMAGE_BYTES, tier=tier, id=model))


class Group(World):
    """The models a to e are of one group, and a has started as e1, which took a minute."""

    def __init__(self, *devices, gpu=1, **keywords):
        super().__init__(*devices, **dict.fromkeys("abcde", member(gpu)) | keywords)
        self.request("a1")
        self.fetched("a")
        self.started("e1")
        self.set_load("e1", 0)

    def fetched(self, model, launcher="main", group=GROUP):
        return super().fetched(model, launcher, group=group, weight_bytes=IMAGE_BYTES)

    def started(self, engine, group=GROUP):
        self.now_s += 60
        return self.ready(engine, "warm", memory("", Tier.DEVICE), group)

    def visit(self, model):
        """Have e1 serve one request of the model, and return every action on the way."""
        lines = self.request(f"{model}9")
        while not lines[-1].startswith("admit"):
            engine = self.queries.engine("e1")
            tier = Tier.HOST if engine.image.tier is Tier.DEVICE else engine.image.tier
            match lines[-1].split()[0]:
                case "fetch":
                    lines += self.fetched(model)
                case "sleep" | "empty":
                    lines += self.slept("e1", memory(engine.model, tier))
                case _:
                    self.now_s += 1
                    lines += self.ready("e1", memory=memory(engine.model, tier))
        return lines + self.set_load("e1", 0)

    def kept(self, engine="e1"):
        return "".join(sorted(self.queries.engine(engine).kept))

    @property
    def host_bytes(self):
        return self.queries.node("n").host_bytes


def found(engine, model, device, state=EngineState.AWAKE, kept=""):
    return DiscoveredEngine(
        engine=engine,
        model=model,
        devices=(device,),
        state=state,
        memory=memory(model),
        has_slept=True,
        group=GROUP,
        kept=tuple(KeptImage((other, ""), memory(other).image) for other in kept),
    )


def adopted(*engines, **policies):
    """Return a world whose only launcher, x, has these engines already."""
    world = World(**dict.fromkeys("abc", member()) | policies)
    world.send(events.LauncherLost("main"))
    capacities = {engine.devices[0]: DeviceCapacity() for engine in engines}
    world.send(events.LauncherJoined("x", "m", capacities, engines))
    return world


@pytest.fixture
def world():
    """e1 is awake and idle for b, and keeps the image of a."""
    world = Group()
    world.visit("b")
    return world


def test_a_further_model_is_swapped_in_and_only_the_first_sleep_frees_the_device():
    world = Group()
    first = ["fetch b on main", "sleep e1", "swap e1 to b", "admit b9 to e1 (hot)"]
    assert world.visit("b") == first
    assert world.visit("a") == ["empty e1", "swap e1 to a", "admit a9 to e1 (hot)"]
    assert world.routes == {"a": ("e1",), "b": ()}
    assert (world.kept(), world.host_bytes) == ("b", 2 * IMAGE_BYTES)
    assert world.queries.model("b").kept_in == ("e1",)


def test_a_load_that_was_slower_than_a_start_does_not_end_the_sharing():
    world = Group()
    world.request_and_fetch("b1")
    world.slept("e1", memory("a"))
    world.now_s += 300
    world.ready("e1", memory=memory("b"))
    world.set_load("e1", 0)
    world.request("c1")
    world.fetched("c")
    assert world.slept("e1", memory("b")) == ["swap e1 to c"]


@pytest.mark.parametrize("group", [None, EngineGroup("qwen"), EngineGroup("llama", lora_rank=16)])
def test_a_model_that_the_engine_cannot_serve_gets_its_own(group):
    world = Group()
    world.request("b1")
    assert world.fetched("b", group=group) == ["sleep e1"]
    assert world.slept("e1", memory("a")) == ["start b as e2 on d0"]


@pytest.mark.parametrize("private", "ab")
def test_either_side_can_opt_out(private):
    world = Group(**{private: member(shares_engine=False)})
    world.request_and_fetch("b1")
    assert world.slept("e1", memory("a")) == ["start b as e2 on d0"]


def test_models_that_are_first_asked_for_together_wait_for_one_start():
    world = World(**dict.fromkeys("abc", member(0.3)))
    for model in "abc":
        world.request(f"{model}1")
    lines = [line for model in "cab" for line in world.fetched(model, group=GROUP)]
    assert lines == ["start c as e1 on d0"]
    assert world.set_load("e1", 0, profiled=True) + world.advance(20) == []
    assert world.ready("e1", "warm", memory("", Tier.DEVICE), GROUP) == ["admit c1 to e1 (warm)"]
    assert world.set_load("e1", 0) == ["sleep e1"]
    assert world.slept("e1", memory("c")) == ["swap e1 to a"]
    assert world.why_waiting("b") == "a is waking on its device"


def test_they_start_after_all_if_that_engine_cannot_swap():
    world = World(a=member(0.5), b=member(0.5))
    for model in "ab":
        world.request(f"{model}1")
        world.fetched(model, group=GROUP)
    assert world.ready("e1", "warm") == ["admit a1 to e1 (warm)", "start b as e2 on d0"]


def test_preloads_load_each_model_into_one_engine():
    world = World(**dict.fromkeys("abc", member(preload=True)))
    assert world.fetched("a", group=GROUP) == ["start a as e1 on d0"]
    assert world.ready("e1", "warm", memory("", Tier.DEVICE), GROUP) == ["sleep e1"]
    for previous, model in ("ab", "bc"):
        assert world.slept("e1", memory(previous)) == [f"fetch {model} on main"]
        assert world.fetched(model, group=GROUP) == [f"swap e1 to {model}"]
        assert world.ready("e1", memory=memory(model)) == ["sleep e1"]
    assert world.slept("e1", memory("c")) + world.advance(60) == []


# Requests that are in the way


def test_a_swap_waits_for_requests_and_never_pauses_them(world):
    world.set_load("e1", 1, arrivals=1, pausable=1)
    assert world.request("a1") + world.advance(14) == ["drain e1"]
    assert world.why_waiting("a") == "b is finishing 1 request on the engine that they share"
    assert world.set_load("e1", 0) == ["empty e1"]


def test_a_request_that_has_just_arrived_holds_the_swap_up(world):
    assert world.request("a1") == ["empty e1"]
    assert world.send(DrainIncomplete("e1", world.stats("e1", 1))) == []
    assert world.queries.model_of("e1") == "b"


def test_at_max_wait_a_long_request_is_paused_and_the_model_gets_its_own_engine(world):
    world.set_load("e1", 1, arrivals=1, pausable=1)
    assert world.request("a1") + world.advance(29) == ["drain e1"]
    assert world.advance(3) == ["pause e1"]
    assert world.slept("e1", memory("b"), paused=1) == ["start a as e2 on d0"]


def test_a_request_does_not_go_back_and_forth_between_two_busy_engines():
    world = adopted(found("eb", "b", "x0", kept="a"), found("ec", "c", "x1", kept="a"))
    lines = [line for engine in ("eb", "ec") for line in world.set_load(engine, 1, pausable=1)]
    lines += world.request("a1")
    for _ in range(35):
        for engine in ("eb", "ec"):
            lines += world.set_load(engine, 1, arrivals=bool(world.routes[engine[1]]), pausable=1)
        lines += world.advance(1)
    assert [line.split()[0] for line in lines if not line.startswith("reopen")] == [
        "drain",
        "fetch",
    ]


def test_a_request_that_has_outlasted_a_start_is_not_waited_for(world):
    world.set_load("e1", 1, arrivals=1, pausable=1)
    world.advance(300)
    assert world.request("a1") == ["pause e1"]


def test_paused_requests_resume_on_their_own_weights_before_a_swap(world):
    world.set_load("e1", 1, arrivals=1, pausable=1)
    world.request("f1")
    world.fetched("f", group=None)
    assert world.advance(20) == ["pause e1"]
    world.slept("e1", memory("b"), paused=1)
    world.ready("e2", "warm")
    assert world.request("a1") == []
    assert world.set_load("e2", 0) == ["sleep e2"]
    assert world.slept("e2") == ["wake e1"]


def test_a_swap_that_nobody_waits_for_any_more_is_called_off(world):
    world.request("a1")
    world.send(events.RequestCancelled("a1"))
    assert world.slept("e1", memory("b")) == ["reopen e1"]


def test_a_pinned_engine_is_left_alone():
    world = Group("", "")
    world.configure(a=member(min_replicas=1))
    assert world.request_and_fetch("b1") == ["start b as e2 on d1"]


# Engines of their own


def take_turns(world, turns):
    return [line for model in turns for line in world.visit(model) if line.startswith("start")]


def test_models_that_keep_taking_turns_get_an_engine_each_where_there_is_room():
    world = Group(gpu=0.5)
    assert take_turns(world, "baba") == []
    world.request("b1")
    world.slept("e1", memory("a"))
    assert world.ready("e1", memory=memory("b")) == ["admit b1 to e1 (hot)", "start b as e2 on d0"]
    world.set_load("e1", 0)
    assert world.started("e2") == ["sleep e2"]
    world.slept("e2", memory("b"))
    world.visit("a")
    assert world.request("b2") == ["wake e2"]
    assert world.host_bytes == 2 * IMAGE_BYTES  # Both engines have the one image of b.


def test_a_model_that_had_to_wait_gets_its_engine_at_once_even_while_the_other_waits():
    world = Group(gpu=0.5)
    world.visit("b")
    world.set_load("e1", 1, arrivals=1)
    assert world.request("a1") + world.advance(5) == ["drain e1"]
    world.request("b1")
    assert world.set_load("e1", 0) + world.slept("e1", memory("b")) == ["empty e1", "swap e1 to a"]
    assert world.ready("e1", memory=memory("a"))[-1] == "start a as e2 on d0"


def test_without_room_or_without_hurry_they_stay_in_one():
    assert take_turns(Group(gpu=0.6), "ba" * 10) == []
    world = Group(gpu=0.5)
    for model in "ba" * 10:
        world.advance(11)
        assert take_turns(world, model) == []


# Budgets


def test_the_least_used_image_is_dropped_for_a_new_one():
    world = Group(host_budget=3 * IMAGE_BYTES)
    take_turns(world, "bcac")
    assert world.visit("d")[1:4] == ["empty e1", "drop b from e1", "swap e1 to d"]
    assert (world.kept(), world.host_bytes) == ("ac", 3 * IMAGE_BYTES)


def test_with_room_for_one_image_each_swap_loads_its_checkpoint():
    world = Group(host_budget=IMAGE_BYTES)
    assert "swap e1 to b, dropping its image" in world.visit("b")
    assert "swap e1 to a, dropping its image" in world.visit("a")
    assert (world.kept(), world.host_bytes) == ("", IMAGE_BYTES)


def test_an_image_goes_to_the_disk_if_host_memory_is_full_and_comes_back_once_it_is_used_much():
    world = Group(host_budget=2.5 * IMAGE_BYTES, disk_budget=10 * IMAGE_BYTES)
    world.visit("b")
    assert "swap e1 to c on disk" in world.visit("c")
    assert world.advance(10) == []
    assert world.set_load("e1", 0, arrivals=10) + world.advance(2) == ["sleep e1 to disk"]
    assert world.slept("e1", memory("c", Tier.DISK)) == ["drop a from e1", "move e1 to host"]


def test_no_image_is_dropped_for_a_preload_or_if_it_is_the_last_of_old_weights():
    world = Group(host_budget=IMAGE_BYTES)
    world.advance(10)
    world.configure(b=member(preload=True))
    assert world.fetched("b") == ["sleep e1"]
    assert world.slept("e1", memory("a")) + world.advance(60) == []
    world.configure(a=member(evict_last=True))
    assert world.request("b1") == ["start b as e2 on d0"]


def test_a_model_that_sleeps_on_the_disk_has_its_image_there():
    world = Group(b=member(sleeps_on_disk=True), disk_budget=IMAGE_BYTES)
    assert "swap e1 to b on disk" in world.visit("b")


def test_another_engine_s_first_sleep_drops_images_before_it_evicts_an_engine():
    world = Group(host_budget=3 * IMAGE_BYTES)
    take_turns(world, "bcb")
    world.request("f1")
    world.fetched("f", group=None)
    world.slept("e1", memory("b"))
    world.started("e2", group=None)
    world.set_load("e2", 0)
    assert world.command("f", EngineState.ASLEEP) == ["drain e2", "drop a from e1", "sleep e2"]


def test_models_with_equal_weights_follow_a_move_of_their_image():
    world = Group(disk_budget=IMAGE_BYTES)
    world.request_and_fetch("b1")
    world.slept("e1", memory("a"))
    world.ready("e1", memory=memory("a"))
    assert world.host_bytes == IMAGE_BYTES
    world.send(events.ImageMoved("e1", memory("moved", Tier.DISK)))
    assert (world.host_bytes, world.queries.node("n").disk_bytes) == (0, IMAGE_BYTES)


# Models that leave


@pytest.mark.parametrize("change", [None, member(revision="new")])
def test_an_engine_outlives_its_model_if_it_keeps_another_s_image(world, change):
    assert world.configure(b=change) == ["sleep e1"]
    assert world.slept("e1", memory("b")) == ["hand e1 to a"]
    assert world.host_bytes == IMAGE_BYTES
    assert world.request("a1") == ["wake e1"]


def test_a_changed_model_loses_its_kept_image(world):
    assert world.configure(a=member(revision="new")) == ["drop a from e1"]
    assert world.visit("a")[0] == "fetch a on main"


def test_stop_frees_one_model_at_a_time_and_the_last_ends_the_engine(world):
    world.visit("c")
    assert world.command("a", EngineState.STOPPING) == ["drop a from e1", "confirm command"]
    assert world.command("c", EngineState.STOPPING) == ["sleep e1"]
    assert world.slept("e1", memory("c")) == ["confirm command", "hand e1 to b"]
    assert world.command("b", EngineState.STOPPING) == ["stop e1"]


# Faults


def test_bad_files_fail_their_own_model_and_leave_the_engine_unharmed(world):
    world.request_and_fetch("c1")
    assert world.slept("e1", memory("b")) == ["swap e1 to c"]
    assert world.send(SwapRefused("e1", BROKEN)) == ["reject c1: broken", "sleep e1"]
    assert (world.queries.model_of("e1"), world.kept()) == ("b", "a")
    assert world.host_bytes == 2 * IMAGE_BYTES
    assert world.request("c2") == ["reject c2: broken"]


def test_a_refused_swap_does_not_bring_back_a_model_that_was_stopped_meanwhile(world):
    world.request_and_fetch("c1")
    world.slept("e1", memory("b"))
    assert world.command("b", EngineState.STOPPING) == ["drop b from e1", "confirm command"]
    assert world.send(SwapRefused("e1", BROKEN)) == ["reject c1: broken", "sleep e1"]
    assert world.slept("e1", memory("b")) == ["hand e1 to a"]


def test_after_a_load_to_the_disk_has_failed_the_next_goes_elsewhere():
    world = Group(b=member(sleeps_on_disk=True), c=member(sleeps_on_disk=True), disk_budget=999)
    world.request_and_fetch("b1")
    assert world.slept("e1", memory("a")) == ["swap e1 to b on disk"]
    world.exited("e1", BROKEN)
    world.ready("e2", "warm", memory("", Tier.DEVICE), GROUP)
    world.set_load("e2", 0)
    world.request_and_fetch("c1")
    assert world.slept("e2", memory("b")) == ["swap e2 to c"]


def test_a_load_that_a_full_disk_refuses_goes_to_host_memory_in_the_same_engine():
    world = Group(b=member(sleeps_on_disk=True), disk_budget=999)
    world.request_and_fetch("b1")
    assert world.slept("e1", memory("a")) == ["swap e1 to b on disk"]
    assert world.send(SwapRefused("e1", BROKEN, is_disk_full=True)) == ["swap e1 to b"]


def test_a_swap_that_finds_the_gpu_full_is_tried_again(world):
    world.command("b", EngineState.ASLEEP)
    world.slept("e1", memory("b"))
    assert world.request("a1") == ["swap e1 to a"]
    assert world.send(WakeDeferred("e1", {}, lacking_bytes=1)) == []
    assert (world.queries.model_of("e1"), world.kept()) == ("b", "a")
    assert world.advance(1) == ["swap e1 to a"]


def test_a_model_whose_load_has_ended_an_engine_must_start_by_itself(world):
    world.request_and_fetch("c1")
    world.slept("e1", memory("b"))
    assert world.exited("e1", BROKEN) == ["start c as e2 on d0"]
    assert world.host_bytes == 0
    assert world.exited("e2", BROKEN) == ["reject c1: broken"]
    world.request("a1")
    world.started("e3")
    world.set_load("e3", 0)
    world.request_and_fetch("c2")
    assert world.slept("e3", memory("a")) == ["start c as e4 on d0"]


def test_a_restarted_controller_adopts_the_images_that_are_still_of_use():
    world = adopted(found("old", "a", "x0", EngineState.ASLEEP, "bcz"), c=member(revision="new"))
    dropped = [action.revision for action in world.last_actions if isinstance(action, DropImage)]
    assert dropped == [("c", ""), ("z", "")]
    assert world.request("b1") == ["swap old to b"]


# Trials


def trial(model, *, replaces_files=False):
    return member(revision="new", trial_of=TrialOf(model=model, replaces_files=replaces_files))


def test_trials_are_swapped_in_and_their_models_take_over_their_images(world):
    world.configure(d=trial("a"), e=trial("b"))
    assert "swap e1 to d" in world.visit("d")
    assert "swap e1 to e" in world.visit("e")
    policies = dict.fromkeys("ab", member(revision="new"))
    lines = world.send(events.ModelsConfigured(policies, promoted={"d": "a", "e": "b"}))
    assert lines == ["drop a from e1", "drop b from e1"]
    assert (world.routes["b"], world.kept(), world.host_bytes) == (("e1",), "a", 2 * IMAGE_BYTES)
    world.command("a", EngineState.STOPPING)
    assert DropImage("main", "e1", ("a", "new")) in world.last_actions


def test_a_trial_stays_out_of_an_engine_that_has_the_only_copy_of_the_old_weights(world):
    world.configure(a=member(evict_last=True), d=trial("a", replaces_files=True))
    world.request_and_fetch("d1")
    assert world.slept("e1", memory("b")) == ["start d as e2 on d0"]


def test_an_engine_that_is_replaced_for_its_share_is_not_handed_to_another_model():
    world = Group(**dict.fromkeys("ab", auto(1, shares_engine=True)))
    world.visit("b")
    world.configure(**dict.fromkeys("ab", auto(0.9, shares_engine=True)), f=auto(0.1))
    world.request("f1")
    assert world.fetched("f", group=None) == ["stop e1"]


def test_a_model_with_an_explicit_share_takes_no_engine_that_has_another():
    world = Group(**dict.fromkeys("ab", auto(0.5, shares_engine=True)))
    world.visit("b")
    world.configure(a=member(1))
    assert world.request("a2") + world.slept("e1", memory("b")) == [
        "sleep e1",
        "start a as e2 on d0",
    ]
