"""The scheduling core: events go in, and actions come out. It has no I/O and no clock."""

from fma_ray.scheduling.scheduler import Scheduler
from fma_ray.scheduling.settings import ModelPolicy, SleeperLimits

__all__ = ["ModelPolicy", "Scheduler", "SleeperLimits"]
