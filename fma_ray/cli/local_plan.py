"""Plans a config's shares as a running server would, for `fma check` and `fma simulate`."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fma_ray import devices
from fma_ray.capacity import pools
from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.capacity.policies import capacity_of
from fma_ray.capacity.pools import LauncherDevices, Plan
from fma_ray.cli import local_weights
from fma_ray.config import Config
from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher import node
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.launcher.profiler import profile_of, read_summaries
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.profile import ModelProfile
from fma_ray.scheduling.events import LauncherJoined


@dataclass(frozen=True, kw_only=True)
class LocalPlan:
    """What each model is, and its share of each kind of device."""

    pools: Sequence[DevicePool]
    drivers: Mapping[str, EngineDriver]
    summaries: Mapping[str, ModelSummary]
    profiles: Mapping[str, ModelProfile]
    shares: Plan


def make(config: Config, directory: Path, gpu_launchers: Sequence[LauncherJoined]) -> LocalPlan:
    """Plan for the GPUs of these launchers or, if there are none, for this machine's CPU slots.

    The hub is asked about the models that are not on this machine, but nothing is downloaded.
    """
    slots = devices.cpu_slots(config.launchers.cpu_devices or 1, "here")
    capacities = [list(launcher.capacities.values()) for launcher in gpu_launchers]
    gpu_bytes = capacities[0][0].memory_bytes if capacities else 0
    hardware = replace(node.describe(slots), on_gpu=bool(capacities), gpu_memory_bytes=gpu_bytes)
    capacities = capacities or [[capacity_of(slot, config.budgets) for slot in slots]]
    device_pools = pools.pools_of(
        LauncherDevices(capacities=held, host_memory_bytes=hardware.memory_bytes)
        for held in capacities
    )
    summaries = asyncio.run(read_summaries(config.models, LocalFiles(directory, os.environ)))
    drivers = local_weights.drivers(config, on_gpus=hardware.on_gpu)
    profiles = {
        name: profile_of(name, drivers[name], summaries[name], model.args, hardware)
        for name, model in config.models.items()
    }
    shares = pools.plan(config.models, device_pools, lambda name, _: profiles[name])
    return LocalPlan(
        pools=device_pools, drivers=drivers, summaries=summaries, profiles=profiles, shares=shares
    )
