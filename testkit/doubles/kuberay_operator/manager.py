"""Runs the operator's two controllers for one namespace."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import Self

from fma_ray.tasks import Tasks
from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiClient, ApiError
from testkit.doubles.kuberay_operator import ray_cluster
from testkit.doubles.kuberay_operator.client import Client
from testkit.doubles.kuberay_operator.ray_service import RayServiceController

_REQUEUE_S = 0.2  # The real operator's is 2 s.


class Operator:
    """Reconciles every RayService and RayCluster after each change, and at intervals.

    `refusals` has the API server's reasons for the writes that it refused, such as a Pod's.
    """

    def __init__(self, api: ApiClient) -> None:
        self.client = Client(api)
        self.services = RayServiceController(self.client)
        self.refusals: set[str] = set()
        self._tasks = Tasks()

    async def __aenter__(self) -> Self:
        for informer in self.client.informers.values():
            self._tasks.spawn(informer.run())
        for informer in self.client.informers.values():
            await informer.synced.wait()
        self._tasks.spawn(self._run())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.cancel()

    async def _run(self) -> None:
        while True:
            self.client.changed.clear()
            for service in self.client.select(kinds.RAY_SERVICE, {}):
                await self._attempt(self.services.reconcile(service))
            for cluster in self.client.select(kinds.RAY_CLUSTER, {}):
                await self._attempt(ray_cluster.reconcile(self.client, cluster))
            with suppress(TimeoutError):
                async with asyncio.timeout(_REQUEUE_S):
                    await self.client.changed.wait()

    async def _attempt(self, reconciling: Awaitable[None]) -> None:
        try:
            await reconciling
        except ApiError as error:
            if error.is_rejection:
                self.refusals.add(str(error))
