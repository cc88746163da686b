"""This module serves the administration routes, which gateways pass on to the controller."""

import time
from collections.abc import Mapping

from fma_ray.config import Config
from fma_ray.controller.apply.rollout import Rollouts
from fma_ray.controller.bridge_sync import BridgeSync
from fma_ray.controller.config_file import ConfigFileStatus
from fma_ray.controller.context import Context
from fma_ray.controller.helm import HelmFollower
from fma_ray.controller.launchers.autoscaler import Autoscaler
from fma_ray.controller.launchers.drains import NodeDrains
from fma_ray.controller.node_gateways import NodeGateways
from fma_ray.controller.observability.event_log import EventLog
from fma_ray.controller.observability.gpu_time import GpuTime
from fma_ray.controller.observability.scraper import Scraper
from fma_ray.controller.observability.status_builder import build_status, model_state
from fma_ray.controller.open_calls import OpenCalls
from fma_ray.controller.request_log import RequestLogService
from fma_ray.controller.workers import ExpectedWorkers
from fma_ray.errors import FmaError
from fma_ray.keys import KeyInfo, StoredKey
from fma_ray.protocol.engine import EngineState, StartKind
from fma_ray.protocol.gateway import AdminApi
from fma_ray.protocol.launcher import LogChunk
from fma_ray.protocol.request_metrics import MetricsView
from fma_ray.status import Change, EventRecord, Status, Timeline


class AdminService(AdminApi):
    """The controller's AdminApi. `model` is always a model's name, and never an alias."""

    def __init__(
        self,
        context: Context,
        *,
        open_calls: OpenCalls,
        rollouts: Rollouts,
        autoscaler: Autoscaler,
        drains: NodeDrains,
        bridge: BridgeSync,
        helm: HelmFollower | None,
        workers: ExpectedWorkers,
        gateways: NodeGateways,
        config_file: ConfigFileStatus,
        scraper: Scraper,
        event_log: EventLog,
        gpu_time: GpuTime,
        request_log: RequestLogService,
    ) -> None:
        self._context = context
        self._open_calls = open_calls
        self._rollouts = rollouts
        self._autoscaler = autoscaler
        self._drains = drains
        self._bridge = bridge
        self._helm = helm
        self._workers = workers
        self._gateways = gateways
        self._config_file = config_file
        self._scraper = scraper
        self._event_log = event_log
        self._gpu_time = gpu_time
        self._request_log = request_log
        self._ready = False  # Once it is true it stays true, whatever is preloaded later.

    async def status(self) -> Status:
        queries = self._context.queries
        details = await self._context.launchers.ask_all(lambda launcher: launcher.details())
        now_s = time.monotonic()
        if not (self._ready or self._workers.missing()):
            self._ready = queries.initial_sync_done and not queries.is_preloading(now_s)
        status = build_status(self._context, details, now_s, ready=self._ready)
        if progress := self._rollouts.progress:
            status.rollout = [progress]
        notes = [*self._bridge.notes, self._autoscaler.note, self._helm.note if self._helm else ""]
        status.notes += [note for note in (*notes, self._config_file.note) if note]
        status.notes += [*self._drains.notes, *self._workers.notes, *self._gateways.notes]
        status.notes += self._context.keys.notes
        status.notes += self._request_log.notes
        status.nodes = self._bridge.nodes
        status.gateways = self._gateways.statuses
        return status

    async def metrics(self, view: MetricsView) -> bytes:
        return await self._scraper.scrape(view)

    async def events(self, after: int = 0, model: str | None = None) -> list[EventRecord]:
        """Return the events whose numbers are above `after`, for one model or for all."""
        return self._event_log.after(after, model)

    async def timeline(self, after: float = 0.0) -> Timeline:
        """Return the spans that are open, or that ended after the Unix time `after`."""
        return self._gpu_time.timeline(after)

    async def logs(self, model: str, offsets: Mapping[str, int]) -> list[LogChunk]:
        """Read the logs of the model's engines on every launcher, each from its offset."""
        launchers = self._context.launchers
        answers = await launchers.ask_all(lambda launcher: launcher.logs(model, offsets))
        return [chunk for _, chunks in sorted(answers.items()) for chunk in chunks]

    async def apply(self, new: Config, dry_run: bool = False) -> list[Change]:
        """Replace the models with those of `new`. Nothing changes unless all of it can."""
        if self._helm:
            message = "Helm owns this server's models. Change its values, and run `helm upgrade`."
            raise FmaError("forbidden", message)
        if dry_run:
            return await self._rollouts.preview(new)
        return await self._rollouts.apply(new)

    async def wake(self, model: str) -> StartKind:
        """Wait until the model is awake, and return whether that took a wake or a start."""
        return (await self._open_calls.wake(model)).start

    async def sleep(self, model: str) -> str:
        """Put the model's engines to sleep, and return its state afterwards."""
        return await self._command(model, EngineState.ASLEEP)

    async def stop(self, model: str) -> str:
        """Stop the model's engines and any apply that is trying it. Return its state afterwards."""
        await self._rollouts.stop(model)
        return await self._command(model, EngineState.STOPPING)

    async def drain(self, node: str, undo: bool) -> str | None:
        """Begin or undo the drain of a node. Return what it still waits for."""
        if undo:
            self._drains.undrain(node)
            return None
        return self._drains.drain(node)

    async def list_keys(self) -> list[KeyInfo]:
        return await self._context.keys.listing()

    async def add_key(self, key: StoredKey) -> bool:
        """Store and publish a key. Return whether it is the server's first."""
        return await self._context.keys.add(key)

    async def revoke_key(self, name: str) -> None:
        await self._context.keys.revoke(name)

    async def _command(self, model: str, goal: EngineState) -> str:
        await self._open_calls.command(model, goal)
        return model_state(self._context.queries.model(model)).value
