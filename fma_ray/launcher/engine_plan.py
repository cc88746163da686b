"""This module holds what a launcher has decided about an engine before it starts it."""

from dataclasses import dataclass, replace
from functools import cached_property

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import EngineDriver
from fma_ray.launcher.fetcher import FetchedRevision
from fma_ray.launcher.memory.share_fit import ShareFit
from fma_ray.launcher.runtime import RuntimeSpec
from fma_ray.protocol.revision import Revision
from fma_ray.protocol.shares import Device, Share


@dataclass(frozen=True, kw_only=True)
class EnginePlan:
    """What an engine is to serve first, where and how."""

    engine_id: str
    revision: Revision
    fetched: FetchedRevision
    driver: EngineDriver
    runtime: RuntimeSpec
    devices: list[Device]
    share: Share
    share_bytes: int  # What `share` comes to on each of the devices.
    fit: ShareFit

    @cached_property
    def spec(self) -> EngineSpec:
        """The spec of the fetch, with the devices and the KV cache that follow from the share."""
        args = list(self.fetched.spec.args)
        if room := self.fit.room:
            env = {**dict(self.runtime.interpreter.env), **self.runtime.child_env}
            args = [*self.driver.cache_args(room, args, env), *args]
        return replace(self.fetched.spec, args=args, device_count=self.share.devices)
