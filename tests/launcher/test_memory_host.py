"""Host memory is read from /proc and /sys: the node's limit, and what a process holds."""

import gc
import mmap
import os

import pytest

from fma_ray.launcher.memory import host

MIB = 2**20


@pytest.mark.parametrize(
    ("own_cgroups", "limits"),
    [
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": "1000"}),
        ("0::/not/mounted", {"memory.max": "1000"}),
        ("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_tightest_cgroup_limit_is_the_nodes_memory(tmp_path, own_cgroups, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    files["proc/self/cgroup"] = own_cgroups
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.total_bytes(tmp_path) == 1000


def test_memory_that_a_process_has_written_is_counted():
    gc.collect()  # Earlier tests' models must not be freed between two measurements.
    before = host.held_bytes([os.getpid()])
    with mmap.mmap(-1, 64 * MIB) as memory:
        for page_start in range(0, len(memory), mmap.PAGESIZE):
            memory[page_start] = 0
        assert host.held_bytes([os.getpid()]) - before == pytest.approx(64 * MIB, rel=0.2)
