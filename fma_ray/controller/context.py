"""The Context is what the Controller hands to each of its parts, in place of itself."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from fma_ray.controller.keys import KeyService
from fma_ray.controller.launchers.pool import LauncherPool
from fma_ray.controller.registry import ModelRegistry
from fma_ray.controller.sizing.sizer import Sizer
from fma_ray.scheduling import SchedulerQueries, events
from fma_ray.tasks import Tasks


@dataclass(frozen=True, kw_only=True)
class Context:
    """The scheduler, the launchers and the models, which nearly every part needs."""

    # Gives the scheduler an event. Its actions have been performed, or begun, when this returns.
    handle: Callable[[events.Event], None]
    queries: SchedulerQueries
    launchers: LauncherPool
    registry: ModelRegistry
    sizer: Sizer
    keys: KeyService
    tasks: Tasks  # These are cancelled when the controller stops.
    synced: asyncio.Event  # Set once the initial sync with the launchers is done.
