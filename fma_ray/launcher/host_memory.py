"""The old place of `memory.host`, until tests/engines imports the new one."""

from fma_ray.launcher.memory.host import held_bytes as held_bytes
