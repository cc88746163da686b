"""A double for the kubelets of one namespace's nodes, which reports Ray's Pods as running.

The only containers that it really runs are the `fma` commands of Jobs, such as the chart's hooks.
Each gets the rights of its Pod's service account.
"""

import asyncio
import itertools
from contextlib import suppress
from typing import Self

from fma_ray.tasks import Tasks, until
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import STRATEGIC_MERGE_PATCH, ApiClient, ApiError
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object, at, list_at
from testkit.control_plane import ControlPlane
from testkit.processes import FMA, environment

SERVICE_ACCOUNT = Kind("v1", "serviceaccounts")
_JOB_NAME = "batch.kubernetes.io/job-name"


class HollowKubelet:
    """Starts each scheduled Pod whose Secrets and ConfigMaps exist, and ends each deleted one.

    A deleted Pod goes on terminating for as long as its name is in `draining`.
    """

    def __init__(self, api: ApiClient, plane: ControlPlane) -> None:
        self.pods = Informer(api, kinds.POD, self._on_pod)
        self.draining: set[str] = set()
        self.finished_jobs: list[str] = []  # The names of those that succeeded, in order.
        self.problems: list[str] = []  # Why Pods could not start, and what failed Jobs printed.
        self._api = api
        self._plane = plane
        self._changes: dict[str, asyncio.Event] = {}  # By the UID of each Pod that was started.
        self._addresses = (f"192.0.2.{host}" for host in itertools.count(1))  # For documentation.
        self._tasks = Tasks()

    async def __aenter__(self) -> Self:
        self._tasks.spawn(self.pods.run())
        await self.pods.synced.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.cancel()

    def _on_pod(self, _old: Object | None, pod: Object | None) -> None:
        if not pod or not objects.node_of(pod):
            return
        if objects.uid(pod) not in self._changes:
            self._changes[objects.uid(pod)] = asyncio.Event()
            self._tasks.spawn(self._run(pod))
        self._changes[objects.uid(pod)].set()

    async def _run(self, pod: Object) -> None:
        name = objects.name(pod)

        def is_deleted() -> bool:
            return name not in self.pods.items or objects.is_terminating(self.pods.items[name])

        if missing := await self._missing_objects(pod):
            self.problems.append(f"The Pod {name} cannot start without {missing}.")
        elif _JOB_NAME in objects.labels(pod):
            await self._report(pod, await self._run_job(pod))
        else:
            await self._report(pod, "Running")
        await until(self._changes[objects.uid(pod)], is_deleted)
        while name in self.draining:
            await asyncio.sleep(0.02)
        with suppress(ApiError):
            await self._api.call("DELETE", kinds.POD, name, {"gracePeriodSeconds": 0})

    async def _missing_objects(self, pod: Object) -> list[str]:
        needed = []
        for volume in list_at(pod, "spec", "volumes"):
            if "configMap" in volume:
                needed.append((kinds.CONFIG_MAP, volume["configMap"]["name"]))
            if "secret" in volume and not volume["secret"].get("optional"):
                needed.append((kinds.SECRET, volume["secret"]["secretName"]))
        missing = []
        for kind, name in needed:
            try:
                await self._api.call("GET", kind, name)
            except ApiError:
                missing.append(f"{kind.plural}/{name}")
        return missing

    async def _run_job(self, pod: Object) -> str:
        """Run a Job's Pod, and return its final phase."""
        program, *words = pod["spec"]["containers"][0].get("command", [""])
        if program == "fma":
            account = pod["spec"]["serviceAccountName"]
            request = await self._api.call("POST", SERVICE_ACCOUNT, f"{account}/token", {})
            user = f"{self._api.namespace}.{account}"
            kubeconfig = self._plane.write_kubeconfig(user, at(request, "status", "token"))
            process = await asyncio.create_subprocess_exec(
                FMA,
                *words,
                env=environment(KUBECONFIG=str(kubeconfig)),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            try:
                output, _ = await process.communicate()
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
            if process.returncode:
                self.problems.append(output.decode())
                return "Failed"
        self.finished_jobs.append(objects.labels(pod)[_JOB_NAME])
        return "Succeeded"

    async def _report(self, pod: Object, phase: str) -> None:
        # Nothing here sets a readiness gate's condition.
        ready = phase == "Running" and not pod["spec"].get("readinessGates")
        address = next(self._addresses)
        status = {
            "phase": phase,
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        with suppress(ApiError):  # The Pod may have been deleted.
            await self._api.call(
                "PATCH",
                kinds.POD,
                f"{objects.name(pod)}/status",
                {"status": status},
                content_type=STRATEGIC_MERGE_PATCH,
            )
