"""What `gpu: auto` gives each model, for models of real sizes on real cards."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.capacity import feasibility, needs, pools
from fma_ray.capacity.auto_shares import Demand, plan
from fma_ray.capacity.pools import LauncherDevices, pools_of
from fma_ray.config.schema import Budgets, Config
from fma_ray.protocol.profile import CacheShape, ModelKind, ModelProfile
from fma_ray.protocol.shares import DeviceCapacity, Share

KIB, MIB, GIB = 2**10, 2**20, 2**30


def chat(weights_gib, kib_per_token, context, **fields):
    return ModelProfile(
        kind=ModelKind.GENERATE,
        max_model_len=context,
        weight_bytes=int(weights_gib * GIB),
        overhead_bytes=GIB,
        cache=CacheShape(bytes_per_token=kib_per_token * KIB, max_split=8),
        device_counts=(1, 2, 4, 8),
        **fields,
    )


def pooling(kind, weights_mib):
    return ModelProfile(
        kind=kind, max_model_len=512, weight_bytes=weights_mib * MIB, overhead_bytes=300 * MIB
    )


SMALL, MEDIUM, LARGE = chat(1.2, 112, 40_960), chat(15, 128, 131_072), chat(131, 320, 131_072)
EMBED, RERANK = pooling(ModelKind.EMBED, 44), pooling(ModelKind.RERANK, 1100)


def gpus(gib, count=1, launchers=1):
    capacity = DeviceCapacity(gib * GIB, reserve=Budgets().reserve(gib * GIB))
    [pool] = pools_of([LauncherDevices(capacities=[capacity] * count)] * launchers)
    return pool


def cpu_slots(host_gib, count=1):
    slots = [DeviceCapacity(reserve=0.1)] * count
    [pool] = pools_of([LauncherDevices(capacities=slots, host_memory_bytes=host_gib * GIB)])
    return pool


def pinned(profile, replicas=1):
    return Demand(profile=profile, min_replicas=replicas)


def planned(pool, **models):
    demands = {
        name: model if isinstance(model, Demand) else Demand(profile=model)
        for name, model in models.items()
    }
    return plan(demands, pool)


def shares(pool, **models):
    return {name: each.share for name, each in planned(pool, **models).items()}


def fit_together(pool, given_shares):
    return sum(map(pool.capacity.share_bytes, given_shares)) <= pool.capacity.usable_bytes


def context(pool, profile, share):
    return needs.context_of(profile, pool.memory, pool.bytes_of(share), share.devices)


@pytest.mark.parametrize("profile", [SMALL, MEDIUM, EMBED])
@pytest.mark.parametrize("pool", [gpus(80), cpu_slots(64)])
def test_a_model_that_is_alone_gets_the_whole_device(pool, profile):
    assert shares(pool, a=profile) == {"a": Share()}


def test_each_model_gets_a_whole_gpu_where_there_are_enough():
    assert set(shares(gpus(80, 3), a=SMALL, b=MEDIUM, c=EMBED).values()) == {Share()}


def test_small_models_take_what_they_need_and_a_chat_model_takes_the_rest():
    pool = gpus(80)
    found = shares(pool, chat=MEDIUM, embed=EMBED, rerank=RERANK)
    assert found["embed"] == Share(size_bytes=GIB + 344 * MIB)
    assert found["rerank"] == Share(size_bytes=GIB + 1400 * MIB)
    assert sum(share.size_bytes for share in found.values()) == 72 * GIB


def test_chat_models_stay_awake_together_if_each_keeps_its_context():
    pool = gpus(80)
    found = shares(pool, a=MEDIUM, b=MEDIUM)
    assert found["a"] == found["b"] == Share(size_bytes=36 * GIB)
    assert context(pool, MEDIUM, found["a"]) == 131_072


def test_chat_models_take_turns_rather_than_lose_context():
    assert set(shares(gpus(80), a=MEDIUM, b=MEDIUM, c=MEDIUM).values()) == {Share()}


def test_small_models_stay_awake_while_chat_models_take_turns():
    pool = gpus(48)
    found = shares(pool, a=MEDIUM, b=MEDIUM, embed=EMBED, rerank=RERANK)
    assert fit_together(pool, [found["a"], found["embed"], found["rerank"]])
    assert not fit_together(pool, [found["a"], found["b"]])


def test_a_chat_model_gives_up_context_for_small_models_but_only_down_to_a_workable_one():
    pool = gpus(24)
    found = shares(pool, chat=MEDIUM, embed=EMBED, rerank=RERANK)
    assert fit_together(pool, [found["chat"], found["embed"]])
    assert not fit_together(pool, found.values())
    assert context(pool, MEDIUM, found["chat"]) == 13_632
    assert context(pool, MEDIUM, Share()) == 24_576


def test_a_context_that_the_flags_set_is_never_given_up():
    fixed = replace(MEDIUM, max_model_len=24_000, is_length_fixed=True)
    assert shares(gpus(24), chat=fixed, embed=EMBED)["chat"] == Share()


def test_many_small_models_leave_a_chat_model_half_of_its_gpu():
    embedders = {f"e{index}": EMBED for index in range(100)}
    big_cache = chat(2, 400, 131_072)
    assert 36 * GIB <= shares(gpus(80), chat=big_cache, **embedders)["chat"].size_bytes < 38 * GIB


@pytest.mark.parametrize(
    ("pool", "devices"),
    [(gpus(80, 8), 2), (gpus(48, 8), 4), (gpus(24, 8), 8), (gpus(80, 1, launchers=8), 1)],
)
def test_a_model_that_is_too_large_gets_as_many_gpus_of_one_launcher_as_it_needs(pool, devices):
    assert shares(pool, a=LARGE) == {"a": Share(devices)}


def test_it_gets_only_a_number_of_gpus_that_it_can_be_split_over():
    assert shares(gpus(80, 8), a=replace(LARGE, device_counts=(1, 7))) == {"a": Share(7)}


def test_a_context_too_short_to_work_with_is_worth_a_second_gpu_if_there_is_one():
    tight = chat(17.5, 128, 131_072)
    assert shares(gpus(24, 2), a=tight) == {"a": Share(2)}
    assert shares(gpus(24), a=tight) == {"a": Share()}
    assert context(gpus(24), tight, Share()) == 4096


def test_a_model_of_unknown_size_takes_a_whole_device_in_turn_with_all_the_others():
    pool = gpus(80)
    found = shares(pool, a=SMALL, b=SMALL, other=ModelProfile())
    assert found["other"] == Share()
    assert fit_together(pool, [found["a"], found["b"]])


def test_an_explicit_share_stays_and_the_others_fit_around_it():
    half = Share(fraction=Fraction(1, 2))
    found = shares(gpus(80), a=Demand(profile=SMALL, share=half), b=SMALL)
    assert found == {"a": half, "b": Share(size_bytes=36 * GIB)}


def test_models_are_spread_so_that_a_large_one_has_its_gpu_to_itself():
    found = planned(gpus(48, 2), b=SMALL, large=MEDIUM, c=SMALL)
    assert found["large"].share == Share()
    assert found["b"].place == found["c"].place != found["large"].place


def test_a_pinned_chat_model_leaves_room_for_the_others_to_take_turns_in():
    pool = gpus(80)
    found = shares(pool, pinned=pinned(SMALL), a=MEDIUM, b=MEDIUM, c=MEDIUM)
    assert fit_together(pool, [found["pinned"], found["a"]])
    assert context(pool, SMALL, found["pinned"]) == 40_960


def test_pinned_chat_models_lower_their_contexts_in_order_to_fit_together():
    pool = gpus(48)
    found = shares(pool, a=pinned(MEDIUM), b=pinned(MEDIUM))
    assert fit_together(pool, found.values())
    assert context(pool, MEDIUM, found["a"]) == 37_680


UNKNOWN = ModelProfile()
OVER_HALF = Demand(profile=SMALL, share=Share(fraction=Fraction(11, 20)))


@pytest.mark.parametrize(
    ("pool", "demands"),
    [
        (gpus(48), [pinned(MEDIUM), pinned(MEDIUM), Demand(profile=EMBED)]),
        (gpus(48), [pinned(MEDIUM), pinned(MEDIUM), pinned(EMBED)]),
        (gpus(48), [pinned(MEDIUM), OVER_HALF]),
        (gpus(80, 2), [pinned(UNKNOWN), pinned(MEDIUM), *[Demand(profile=MEDIUM)] * 2]),
        (gpus(48, 2), [Demand(), pinned(MEDIUM), pinned(MEDIUM)]),
        (gpus(48, 2), [Demand(), Demand(), pinned(EMBED), pinned(RERANK)]),
        (gpus(80, 2), [pinned(SMALL, replicas=2), Demand(profile=MEDIUM)]),
        (gpus(48, 2), [Demand(profile=SMALL), pinned(SMALL), pinned(RERANK, replicas=2)]),
    ],
)
def test_the_scheduler_has_room_for_every_model_beside_the_pins(pool, demands):
    models = {
        f"m{index}": {
            "model": "a/b",
            "gpu": each.share and str(each.share.fraction),
            "replicas": {"min": each.min_replicas},
        }
        for index, each in enumerate(demands)
    }
    config = Config.model_validate({"models": models})
    profiles = {name: each.profile for name, each in zip(models, demands, strict=True)}
    found = pools.plan(config.models, [pool], lambda name, _: profiles[name])
    capacities = {f"gpu{index}": pool.capacity for index in range(pool.count)}
    launchers = feasibility.launchers_of("here", capacities, config.launchers)
    assert feasibility.on_launchers(config, {}, launchers, found) == []


def test_small_models_stay_awake_beside_a_pinned_chat_model_and_one_that_takes_turns():
    pool = gpus(48)
    found = shares(pool, pinned=pinned(MEDIUM), a=MEDIUM, b=MEDIUM, embed=EMBED)
    assert fit_together(pool, [found["pinned"], found["a"], found["embed"]])


def test_a_pin_costs_chat_models_nothing_while_other_gpus_are_free():
    pin = replace(OVER_HALF, min_replicas=1)
    found = shares(gpus(48, 4), pin=pin, **dict.fromkeys("abcde", MEDIUM))
    assert found["a"] == Share()


def test_small_models_share_one_gpu_while_models_of_unknown_size_want_the_others():
    pool = gpus(48, 2)
    found = shares(pool, a=UNKNOWN, b=UNKNOWN, embed=EMBED, rerank=RERANK)
    assert fit_together(pool, [found["embed"], found["rerank"]])


def test_chat_models_that_fit_only_when_packed_stay_awake_together():
    large, small = chat(17, 128, 131_072), chat(5, 128, 131_072)
    found = planned(gpus(80, 2), a=large, b=large, c=small, d=small, e=small)
    assert [each.place for each in found.values()] == [0, 0, 1, 1, 1]


def test_cpu_slots_follow_the_same_rules_against_host_memory():
    models = {"a": SMALL, "b": SMALL, "embed": EMBED}
    assert fit_together(cpu_slots(32), shares(cpu_slots(32), **models).values())
    found = shares(cpu_slots(8), **models)
    assert not fit_together(cpu_slots(8), [found["a"], found["b"]])
    assert fit_together(cpu_slots(8), [found["a"], found["embed"]])


def test_a_model_never_gets_several_cpu_slots():
    assert shares(cpu_slots(16, count=4), a=MEDIUM) == {"a": Share()}


def test_a_sliding_window_limits_what_a_long_context_costs():
    cache = CacheShape(bytes_per_token=KIB, windowed_bytes_per_token=5 * KIB, window=1024)
    profile = replace(SMALL, cache=cache)
    assert needs.context_in(profile, 6 * KIB * 512) == 512
    assert needs.context_in(profile, 15 * MIB) == 10_240


PROFILES = st.builds(
    ModelProfile,
    kind=st.sampled_from([None, *ModelKind, ModelKind.GENERATE]),
    max_model_len=st.sampled_from([None, 512, 8192, 131_072]),
    is_length_fixed=st.booleans(),
    weight_bytes=st.sampled_from([0, 40 * MIB, GIB, 3 * GIB + 1, 15 * GIB, 100 * GIB]),
    overhead_bytes=st.integers(0, 2 * GIB),
    cache=st.builds(CacheShape, bytes_per_token=st.integers(0, 200 * KIB)),
    device_counts=st.sampled_from([(1,), (1, 2, 4)]),
)
EXPLICIT = [Share(), Share(2), Share(fraction=Fraction(1, 3)), Share(size_bytes=5 * GIB)]
DEMANDS = st.builds(
    Demand,
    profile=PROFILES,
    share=st.none() | st.sampled_from(EXPLICIT),
    min_replicas=st.sampled_from([0, 0, 1, 2]),
)
POOLS = st.sampled_from([gpus(16), gpus(80), gpus(24, 4), cpu_slots(23), cpu_slots(64, 3)])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from("abcdef"), DEMANDS), POOLS)
def test_a_plan_keeps_its_promises(demands, pool):
    found = plan(demands, pool)
    assert found == plan(dict(reversed(demands.items())), pool)
    taken = Counter()
    for name, demand in demands.items():
        share, profile = found[name].share, demand.profile
        assert share == (demand.share or share)
        if found[name].place is not None:
            taken[found[name].place] += pool.capacity.share_bytes(share)
        if not demand.share and (share.size_bytes or share.fraction):
            assert pool.capacity.holds(share, profile.weight_bytes)
            workable = needs.bytes_for(profile, pool.memory, needs.WORKABLE_TOKENS)
            assert pool.bytes_of(share) >= min(workable, needs.healthy_bytes(profile, pool.memory))
    assert all(size <= pool.capacity.usable_bytes for size in taken.values())
