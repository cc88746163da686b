"""The bridge's main loop: it connects to Kubernetes, and reconciles while it holds the Lease.

During a KubeRay upgrade, two Ray clusters run at once, each with a bridge. The Lease follows the
RayService's traffic from the old cluster to the new one. The old bridge releases it only after its
engines have left the borrowed GPUs, so the two clusters never use the same GPU.
"""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from fma_ray.config import Config
from fma_ray.protocol.bridge import BridgeApi, ObservedState
from fma_ray.tasks import until
from k8s_bridge import names
from k8s_bridge.controller_client import ControllerClient
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.lease import Lease
from k8s_bridge.reconciler import Reconciler

logger = logging.getLogger(__name__)

_ELECTION_INTERVAL_S = 0.5
_RECONNECT_INTERVAL_S = 5.0
_SYNC_POLL_INTERVAL_S = 0.02


class Bridge:
    """Connects one controller to one Kubernetes namespace.

    `identity` names this Ray cluster in the Lease. `cluster` is the name of its RayCluster, if it
    runs under KubeRay. A relative `kubeconfig` in the config is resolved against `directory`.
    """

    def __init__(
        self,
        config: Config,
        controller: BridgeApi,
        identity: str,
        cluster: str | None = None,
        directory: Path | None = None,
    ) -> None:
        self._config = config
        self._identity = identity
        self._cluster = cluster
        self._directory = directory or Path.cwd()
        self._controller = ControllerClient(controller, self._on_observed)
        self._observed: ObservedState | None = None
        self._reconciler: Reconciler | None = None  # It is set once its informers have synced.
        self._step_down_generation = 0  # Of the desired state that gave up the borrowed GPUs.
        self._resigning = False
        self._resigned = asyncio.Event()
        self._wakeup = asyncio.Event()

    async def run(self) -> None:
        """Run until cancelled. Outages of the API server and of the controller are waited out."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._controller.run())
            group.create_task(self._run_against_kubernetes())

    async def resign(self) -> None:
        """Stop the engines on borrowed GPUs, and give up the Lease for good."""
        self._resigning = True
        self._wakeup.set()
        if self._reconciler:
            await self._resigned.wait()

    async def _run_against_kubernetes(self) -> None:
        api = await self._connect()
        lease = Lease(api, name=names.LEASE, identity=self._identity)
        reconciler = Reconciler(
            self._config, api, self._controller, cluster=self._cluster, may_write=lambda: lease.held
        )
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(reconciler.run())
                while not reconciler.informers_synced:
                    self._report_problem(reconciler.problem)
                    await asyncio.sleep(_SYNC_POLL_INTERVAL_S)
                reconciler.finish_initial_sync()
                self._reconciler = reconciler
                while True:
                    self._wakeup.clear()
                    await self._update_leadership(reconciler, lease)
                    await until(self._wakeup, self._wakeup.is_set, _ELECTION_INTERVAL_S)
        finally:
            await reconciler.close()
            await api.close()

    async def _connect(self) -> ApiClient:
        settings = self._config.kubernetes
        assert settings is not None
        kubeconfig = None
        if settings.kubeconfig:
            kubeconfig = self._directory / Path(settings.kubeconfig).expanduser()
        while True:
            try:
                return await ApiClient.connect(settings.namespace, kubeconfig)
            except ApiError as error:
                self._report_problem(f"has {error}")  # The error reads "no credentials for ...".
                await asyncio.sleep(_RECONNECT_INTERVAL_S)

    async def _update_leadership(self, reconciler: Reconciler, lease: Lease) -> None:
        """Refresh the Lease, and then lead, wait or stand by."""
        should_lead = reconciler.active_cluster in (None, self._cluster) and not self._resigning
        try:
            await lease.refresh(acquire=should_lead)
        except ApiError as error:
            # The engines stay as they are, because an API outage must not stop the serving.
            self._report_problem(f"cannot renew its Lease: {error}")
            if self._resigning:
                self._resigned.set()
            return
        reconciler.on_lease(lease.last_seen)
        held_by_another = bool(lease.holder) and not lease.names_us
        if should_lead and lease.held and self._observed:
            self._lead(reconciler, self._observed)
        elif not should_lead or held_by_another:
            await self._stand_by(reconciler, lease)

    def _lead(self, reconciler: Reconciler, observed: ObservedState) -> None:
        if not reconciler.active:
            reconciler.on_observed(observed)
            reconciler.resume()
            self._controller.leading = True
            self._controller.send()
        self._report_problem(reconciler.problem)

    async def _stand_by(self, reconciler: Reconciler, lease: Lease) -> None:
        """Stop reconciling, and release the Lease once no engine is left on a borrowed GPU."""
        controller = self._controller
        if controller.leading is not False:
            await reconciler.pause()
            controller.leading = False
            controller.reservations = {}
            controller.external_engines = {}
            self._step_down_generation = controller.next_generation
            controller.send()
        if lease.names_us and self._has_left_borrowed_gpus():
            with suppress(ApiError):
                await lease.release()
        if self._resigning and not lease.names_us:
            self._resigned.set()
        self._report_problem("stands by, because another Ray cluster is the active one")

    def _has_left_borrowed_gpus(self) -> bool:
        observed = self._observed
        if observed is None or observed.generation < self._step_down_generation:
            return False
        return not any(engine.borrowed for engine in observed.engines.values())

    def _on_observed(self, observed: ObservedState) -> None:
        # Leading waits for the first observed state, and resigning waits for the engines to stop.
        is_awaited = self._observed is None or (
            self._resigning and self._controller.leading is False
        )
        self._observed = observed
        if self._reconciler:
            self._reconciler.on_observed(observed)
        if is_awaited:
            self._wakeup.set()

    def _report_problem(self, problem: str | None) -> None:
        """Show "The Kubernetes bridge <problem>." in `fma status`. None clears it."""
        notes = [f"The Kubernetes bridge {problem}."] if problem else []
        if notes != self._controller.notes:
            logger.info("%s", notes[0] if notes else "The Kubernetes bridge is working.")
            self._controller.notes = notes
            self._controller.send()
