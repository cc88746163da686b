"""The bridge: it connects, takes the Lease when it may, and hands it on when it must."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from fma_ray.config import Config
from fma_ray.protocol.bridge import BridgeApi, ObservedState
from fma_ray.tasks import until
from k8s_bridge.api import Api, ApiError
from k8s_bridge.lease import Lease
from k8s_bridge.link import Link
from k8s_bridge.reconciler import Reconciler

logger = logging.getLogger(__name__)

_INTERVAL_S = 0.5
_RECONNECT_S = 5.0


class Bridge:
    """`identity` names this Ray cluster in the Lease. `cluster` is its RayCluster, if any."""

    def __init__(
        self,
        config: Config,
        controller: BridgeApi,
        identity: str,
        cluster: str | None = None,
        directory: Path | None = None,
    ) -> None:
        self._config, self._identity, self._cluster = config, identity, cluster
        self._directory = directory or Path.cwd()
        self._link = Link(controller, self._see)
        self._snapshot: ObservedState | None = None
        self._reconciler: Reconciler | None = None
        self._withdrawn_at = 0  # The generation that gave up the borrowed GPUs.
        self._resigning = False
        self._resigned = asyncio.Event()
        self._stirred = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._link.run())
            group.create_task(self._work())

    async def resign(self) -> None:
        """Stop the engines on borrowed GPUs, and give up the Lease for good."""
        self._resigning = True
        self._stirred.set()
        if self._reconciler:
            await self._resigned.wait()

    async def _work(self) -> None:
        api = await self._connect()
        lease = Lease(api, self._identity)
        reconciler = Reconciler(self._config, api, self._link, self._cluster, lambda: lease.held)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(reconciler.recorder.run())
                for cache in reconciler.caches.values():
                    group.create_task(cache.run())
                while not all(cache.synced.is_set() for cache in reconciler.caches.values()):
                    self._note(_problem(reconciler))
                    await asyncio.sleep(0.02)
                reconciler.begin()
                self._reconciler = reconciler
                while True:
                    self._stirred.clear()
                    await self._turn(reconciler, lease)
                    await until(self._stirred, self._stirred.is_set, _INTERVAL_S)
        finally:
            await reconciler.pause()
            await reconciler.executor.close()
            await api.close()

    async def _connect(self) -> Api:
        settings = self._config.kubernetes
        assert settings is not None
        path = (
            self._directory / Path(settings.kubeconfig).expanduser()
            if settings.kubeconfig
            else None
        )
        while True:
            try:
                return await Api.connect(settings.namespace, path)
            except ApiError as error:
                self._note(f"has {error}")
                await asyncio.sleep(_RECONNECT_S)

    async def _turn(self, reconciler: Reconciler, lease: Lease) -> None:
        # Under a RayService, the Lease follows the traffic from the old cluster to the new.
        active = reconciler.resources.service_says("activeServiceStatus") in (None, self._cluster)
        link, wanted = self._link, active and not self._resigning
        try:
            await lease.step(wanted=wanted)
        except ApiError as error:  # The engines stay: an outage must not stop the serving.
            self._note(f"cannot renew its Lease: {error}")
            if self._resigning:
                self._resigned.set()
            return None
        if wanted and lease.held and self._snapshot:
            if not reconciler.active:
                reconciler.see(self._snapshot)
                reconciler.resume()
                link.leading = True
                link.send()
            return self._note(_problem(reconciler))
        if wanted and (lease.ours or not lease.holder):
            return None
        if link.leading is not False:
            await reconciler.pause()
            link.leading, link.reservations, link.external_engines = False, {}, {}
            self._withdrawn_at = link.next_generation
            link.send()
        if lease.ours and self._has_vacated():
            with suppress(ApiError):
                await lease.release()
        if self._resigning and not lease.ours:
            self._resigned.set()
        return self._note("stands by: another Ray cluster is the active one")

    def _has_vacated(self) -> bool:
        seen = self._snapshot
        if seen is None or seen.generation < self._withdrawn_at:
            return False
        return not any(engine.borrowed for engine in seen.engines.values())

    def _see(self, snapshot: ObservedState) -> None:
        waited_for = self._snapshot is None or (self._link.leading is False and self._resigning)
        self._snapshot = snapshot
        if self._reconciler:
            self._reconciler.see(snapshot)
        if waited_for:
            self._stirred.set()

    def _note(self, problem: str | None) -> None:
        """For `fma status`."""
        notes = [f"The Kubernetes bridge {problem}."] if problem else []
        if notes != self._link.notes:
            logger.info("%s", notes[0] if notes else "The Kubernetes bridge is at work.")
            self._link.notes = notes
            self._link.send()


def _problem(reconciler: Reconciler) -> str | None:
    return next((cache.problem for cache in reconciler.caches.values() if cache.problem), None)
