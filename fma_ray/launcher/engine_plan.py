"""This module holds what a launcher has decided about an engine before it starts it."""

from dataclasses import dataclass

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher.fetcher import FetchedRevision
from fma_ray.launcher.memory.share_fit import ShareFit
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.protocol.revision import Revision
from fma_ray.protocol.shares import Device, Share


@dataclass(frozen=True, kw_only=True)
class EnginePlan:
    """What an engine is to serve first, where and how. Every attempt to start it has the same."""

    engine_id: str
    revision: Revision
    fetched: FetchedRevision
    driver: EngineDriver
    runtime: RuntimeSpec
    devices: list[Device]
    share: Share
    share_bytes: int  # What `share` comes to on each of the devices.
    fit: ShareFit
    spec: EngineSpec  # That of the fetch, with what follows from the share.
