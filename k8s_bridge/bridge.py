"""The bridge's main loop: it connects to Kubernetes, and reconciles while it holds the Lease.

During a KubeRay upgrade, two Ray clusters run at once, each with a bridge. The Lease follows the
RayService's traffic from the old cluster to the new one. The old bridge releases it only after its
engines have left the borrowed GPUs, so the two clusters never use the same GPU.

A bridge that cannot renew the Lease does not know whether another is taking it. So each renewal
gives the controller and the launchers deadlines, by which they end those engines on their own.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fma_ray.config import Config
from fma_ray.protocol.bridge import BridgeApi, LeaseDeadlines, ObservedState
from fma_ray.tasks import until
from k8s_bridge import names
from k8s_bridge.controller_client import ControllerClient
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.lease import HELD_FRACTION, Lease
from k8s_bridge.reconciler import Reconciler

logger = logging.getLogger(__name__)

_ELECTION_INTERVAL_S = 0.5
_RECONNECT_INTERVAL_S = 5.0
_SYNC_POLL_INTERVAL_S = 0.02
# Launchers end their engines once this part of the Lease's duration has passed without a renewal.
# The rest is for the processes to exit.
_END_FRACTION = 0.85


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
        assert config.kubernetes is not None
        self._config = config
        self._settings = config.kubernetes
        self._identity = identity
        self._cluster = cluster
        self._directory = directory or Path.cwd()
        self._controller = ControllerClient(controller, self._on_observed)
        self._observed: ObservedState | None = None
        self._reconciler: Reconciler | None = None  # It is set once its informers have synced.
        self._step_down_generation = 0  # Of the desired state that gave up the borrowed GPUs.
        self._lost_launcher_until_s = 0.0  # Until then, one that is lost may still have engines.
        self._end_at_s = 0.0  # Of the last deadlines.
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
        lease = Lease(
            api, name=names.LEASE, identity=self._identity, duration_s=self._settings.lease_duration
        )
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
        settings = self._settings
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
        is_ending = self._resigning or self._is_cluster_ending(reconciler)
        should_lead = reconciler.active_cluster in (None, self._cluster) and not is_ending
        try:
            await lease.refresh(acquire=should_lead)
        except ApiError as error:
            # The engines serve on until the last renewal's deadlines, so a short outage is free.
            self._report_problem(f"cannot renew its Lease: {error}")
            if error.is_refusal:
                reconciler.on_lease_refused(error)
            if self._resigning:
                self._resigned.set()
            return
        reconciler.on_lease(lease.last_seen)
        if lease.held:
            self._send_deadlines(lease)
        held_by_another = bool(lease.holder) and not lease.names_us
        if should_lead and lease.held and self._observed:
            self._lead(reconciler, self._observed)
        elif not should_lead or held_by_another:
            await self._stand_by(reconciler, lease)

    def _is_cluster_ending(self, reconciler: Reconciler) -> bool:
        return reconciler.cluster_is_deleted or bool(self._observed and self._observed.closing)

    def _send_deadlines(self, lease: Lease) -> None:
        self._end_at_s = lease.renewed_at_s + _END_FRACTION * lease.duration_s
        stop_at_s = lease.renewed_at_s + HELD_FRACTION * lease.duration_s
        self._controller.send_renewal(LeaseDeadlines(stop_at_s=stop_at_s, end_at_s=self._end_at_s))

    def _lead(self, reconciler: Reconciler, observed: ObservedState) -> None:
        if not reconciler.active:
            reconciler.on_observed(observed)
            reconciler.resume()
            self._controller.leading = True
            self._controller.send()
        self._report_problem(reconciler.problem, reconciler.notes)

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
        if self._is_cluster_ending(reconciler):
            self._report_problem("stands by, because this Ray cluster is ending")
        else:
            self._report_problem("stands by, because another Ray cluster is the active one")

    def _has_left_borrowed_gpus(self) -> bool:
        observed = self._observed
        if observed is None or observed.generation < self._step_down_generation:
            return False
        if time.monotonic() < self._lost_launcher_until_s:
            return False
        return not any(engine.borrowed for engine in observed.engines.values())

    def _on_observed(self, observed: ObservedState) -> None:
        # Leading waits for the first observed state, and a hand-over for the engines to stop.
        if self._controller.leading is False:
            is_awaited = self._resigning or not self._has_left_borrowed_gpus()
        else:
            is_awaited = self._observed is None or observed.closing
        if self._observed and _has_lost_borrowed_engines(self._observed, observed):
            exit_time_s = (1 - _END_FRACTION) * self._settings.lease_duration
            self._lost_launcher_until_s = self._end_at_s + exit_time_s
        self._observed = observed
        if self._reconciler:
            self._reconciler.on_observed(observed)
        if is_awaited:
            self._wakeup.set()

    def _report_problem(self, problem: str | None, other_notes: Sequence[str] = ()) -> None:
        """Show "The Kubernetes bridge <problem>." and other notes in `fma status`, and no more."""
        notes = [f"The Kubernetes bridge {problem}."] if problem else []
        notes += other_notes
        if notes != self._controller.notes:
            logger.info("%s", " ".join(notes) or "The Kubernetes bridge is working.")
            self._controller.notes = notes
            self._controller.send()


def _has_lost_borrowed_engines(before: ObservedState, after: ObservedState) -> bool:
    """Return whether a launcher has gone while it had engines on borrowed GPUs.

    It may only be cut off from the head. Its engines then run until its deadline.
    """
    lost_gpus = before.gpus.keys() - after.gpus.keys()
    return bool(lost_gpus) and any(
        engine.borrowed and not engine.external and not lost_gpus.isdisjoint(engine.devices)
        for engine in before.engines.values()
    )
