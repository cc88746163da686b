"""An engine's residue is worked out from NVML's figures, however NVML lists its processes."""

import pytest

from fma_ray.devices import GpuMemoryUsage
from fma_ray.launcher.memory.footprint import Footprint

GIB = 2**30


@pytest.mark.parametrize("listed_as", [7, 10**7])
@pytest.mark.parametrize("growth_gib", [0.5, 3])
def test_growth_under_load_does_not_hide_the_residue_under_any_process_id(listed_as, growth_gib):
    engine_pids = [7, 8]

    def engine_holding(gib):
        # NVML lists another process under an id that one of the engine's processes also has.
        bytes_by_pid = {8: 4 * GIB}
        if gib:
            bytes_by_pid[listed_as] = gib * GIB
        return GpuMemoryUsage(free_bytes=int((20 - gib) * GIB), bytes_by_pid=bytes_by_pid)

    started = Footprint.after_start(engine_holding(0), engine_holding(10), engine_pids)
    asleep = started.after_sleep(engine_holding(10 + growth_gib), engine_holding(1.75), engine_pids)
    assert asleep.residue_bytes == 1.75 * GIB
    assert not asleep.is_estimate
    assert asleep.wake_bytes == (8.25 + growth_gib) * GIB


def test_an_estimate_of_the_residue_never_falls_and_still_says_what_a_wake_needs():
    def free(gib):
        return GpuMemoryUsage(free_bytes=gib * GIB, bytes_by_pid={})

    footprint = Footprint.after_start(free(24), free(14), pids=[7])
    footprint = footprint.after_sleep(free(14), free(22), pids=[7])
    # Before its second sleep, the engine has grown by 1 GiB.
    footprint = footprint.after_sleep(free(13), free(22), pids=[7])
    assert footprint.residue_bytes == 2 * GIB
    assert footprint.wake_bytes == 9 * GIB


def test_an_estimate_leaves_out_a_listed_neighbour_that_slept_during_the_start():
    before = GpuMemoryUsage(free_bytes=14 * GIB, bytes_by_pid={1: 10 * GIB})
    # The engine has two processes, and NVML lists neither under an id that the launcher knows.
    after = GpuMemoryUsage(free_bytes=15 * GIB, bytes_by_pid={1: GIB, 2: 7 * GIB, 3: GIB})
    footprint = Footprint.after_start(before, after, pids=[7, 8])
    assert (footprint.awake_bytes, footprint.is_estimate) == (8 * GIB, True)
