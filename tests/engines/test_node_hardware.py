"""What a launcher finds out about its node, for the drivers' defaults and for disk images."""

from fma_ray import devices
from fma_ray.launcher import node


def test_a_containers_cpu_quota_limits_the_cores(tmp_path):
    files = {"proc/cpuinfo": "flags: amx_bf16", "sys/fs/cgroup/cpu.max": "5 10"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    hardware = node.describe(devices.cpu_slots(1, "test"), tmp_path)
    assert (hardware.cores, hardware.has_bfloat16) == (1, True)


def test_a_directory_in_memory_has_no_room_for_disk_images():
    assert node.free_disk_bytes(node.image_directory({"XDG_CACHE_HOME": "/dev/shm/new"})) == 0
