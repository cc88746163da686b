"""The old place of `memory.footprint`, until tests/gpu imports the new one."""

from fma_ray.launcher.memory.footprint import Footprint as Footprint
