import mmap
import os

import pytest

from fma_ray.launcher import host_memory


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": "1000"}),
        ("0::/not/mounted", {"memory.max": "1000"}),
        ("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_tightest_cgroup_limit_is_the_nodes_memory(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.total_bytes(tmp_path) == 1000


def test_memory_that_a_process_has_written_is_counted():
    before = host_memory.held_bytes([os.getpid()])
    with mmap.mmap(-1, 2**26) as memory:
        memory[::4096] = bytes(2**14)
        assert host_memory.held_bytes([os.getpid()]) - before == pytest.approx(2**26, rel=0.2)
