"""These functions describe one engine: to a new controller, for the status, and for a dashboard."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from fma_ray.errors import FmaError
from fma_ray.launcher.engine import EngineHandle
from fma_ray.protocol.engine import DiscoveredEngine, EngineState
from fma_ray.protocol.launcher import EngineDetails
from fma_ray.protocol.shares import Device

_GATE_TIMEOUT_S = 1.0  # The status must not wait long for an engine that hangs.


@dataclass(frozen=True, kw_only=True)
class EngineSummary:
    """Which model an engine serves, in which state and on which devices."""

    model: str
    state: EngineState
    devices: tuple[Device, ...]


def summary_of(engine: EngineHandle) -> EngineSummary:
    return EngineSummary(model=engine.model, state=engine.state, devices=tuple(engine.devices))


def as_discovered(engine: EngineHandle) -> DiscoveredEngine:
    """Return what a controller needs in order to adopt an engine that it did not start."""
    return DiscoveredEngine(
        engine=engine.id,
        model=engine.model,
        devices=tuple(device.id for device in engine.devices),
        state=engine.state,
        revision=engine.revision.id,
        share=engine.plan.share,
        memory=engine.memory.sleeper_memory,
        has_slept=engine.memory.has_slept,
        paused=engine.client.counts.paused,
        group=engine.group,
        kept=engine.kept.images(),
    )


async def details_of(engine: EngineHandle) -> EngineDetails:
    """Return the engine's part of the status. Its memory is left out until its first sleep."""
    in_flight, adapters = await asyncio.gather(_count_in_flight(engine), _loaded_adapters(engine))
    has_slept = engine.memory.has_slept
    footprints = engine.memory.footprints.values()
    sleeper_memory = engine.memory.sleeper_memory
    return EngineDetails(
        pid=engine.process.pid if engine.process else None,
        in_flight=in_flight,
        message=engine.log.tail(1) if engine.is_loading else "",
        residue_bytes=sleeper_memory.residue_bytes if has_slept and footprints else None,
        residue_is_estimate=any(footprint.is_estimate for footprint in footprints),
        host_bytes=sleeper_memory.all_host_bytes if has_slept else None,
        adapters=adapters,
    )


async def _count_in_flight(engine: EngineHandle) -> int | None:
    """Return how many requests the engine is serving, or None if its gate does not answer."""
    if engine.state not in (EngineState.AWAKE, EngineState.DRAINING):
        return 0
    with suppress(aiohttp.ClientError, FmaError, TimeoutError):
        return (await asyncio.wait_for(engine.client.read_counts(), _GATE_TIMEOUT_S)).in_flight
    return None


async def _loaded_adapters(engine: EngineHandle) -> list[str]:
    with suppress(aiohttp.ClientError, FmaError, TimeoutError):
        return await asyncio.wait_for(engine.adapters.loaded(), _GATE_TIMEOUT_S)
    return []
