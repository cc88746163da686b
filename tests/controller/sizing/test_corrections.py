"""A start corrects the estimate of a model's memory, and the corrections come to an end."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fma_ray.capacity import auto_shares, pools
from fma_ray.capacity.auto_shares import Demand
from fma_ray.controller.sizing.corrections import after_failure, after_start, corrected
from fma_ray.protocol.profile import ModelKind, ModelProfile
from fma_ray.protocol.shares import DeviceCapacity, Share
from tests.controller.sizing.doubles import GIB, GPU_BYTES, chat, encoder

sizes_gib = st.floats(0.05, 40)
profiles = st.builds(chat, sizes_gib) | st.builds(encoder, st.just(ModelKind.EMBED), sizes_gib)


def pool_of(gpus):
    capacity = DeviceCapacity(memory_bytes=GPU_BYTES, reserve=0.1)
    [pool] = pools.pools_of([pools.LauncherDevices(capacities=[capacity] * gpus)])
    return pool


@settings(derandomize=True, database=None, deadline=None)
@given(
    profile=profiles,
    neighbours=st.lists(profiles, max_size=4),
    gpus=st.sampled_from([1, 2, 4]),
    measured_gib=st.sampled_from([0, 0.1, 3, 30]),
)
def test_each_failure_gives_a_larger_share_until_there_is_none(
    profile, neighbours, gpus, measured_gib
):
    pool = pool_of(gpus)
    others = {str(number): Demand(profile=each) for number, each in enumerate(neighbours)}
    correction, tried = None, []
    while len(tried) < 10:
        demands = others | {"m": Demand(profile=corrected(profile, correction))}
        share = auto_shares.plan(demands, pool)["m"].share
        tried.append((share.devices, pool.bytes_of(share)))
        correction = after_failure(profile, correction, pool, share, int(measured_gib * GIB))
        if correction is None:
            break
    assert tried == sorted(set(tried))
    assert len(tried) <= 6
    assert tried[-1] == (min(gpus, max(profile.device_counts)), pool.memory.usable_bytes)


def test_a_measurement_close_to_the_estimate_changes_nothing():
    for measured_gib in (6.5, 8, 8.7):
        assert after_start(chat(8), None, 1, int(measured_gib * GIB)) is None


def test_an_estimate_is_lowered_at_most_once_and_may_always_rise():
    profile = chat(8)

    def fixed_gib(correction):
        found = corrected(profile, correction)
        return round((found.weight_bytes + found.overhead_bytes) / GIB, 1)

    lowered = after_start(profile, None, 1, 4 * GIB)
    assert fixed_gib(lowered) == 4.2
    assert after_start(profile, lowered, 1, GIB) == lowered
    raised = after_start(profile, lowered, 1, 10 * GIB)
    assert fixed_gib(raised) == 10.5
    assert after_start(profile, raised, 1, 4 * GIB) == raised


def test_a_model_of_unknown_size_keeps_its_whole_device():
    unknown = ModelProfile()
    assert after_start(unknown, None, 1, GIB) is None
    assert after_failure(unknown, None, pool_of(2), Share(), GIB) is None
    assert corrected(unknown, after_start(chat(8), None, 1, GIB)) == unknown
