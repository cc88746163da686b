"""A release of the chart on the test control plane, under doubles of KubeRay and the kubelet."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from k8s_bridge import names
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import ApiClient
from k8s_bridge.kube.objects import Object, at, list_at
from testkit.control_plane import CHART, IMAGE, ControlPlane
from testkit.doubles.hollow_kubelet import HollowKubelet
from testkit.doubles.kuberay_operator.client import SERVICE, has_condition
from testkit.doubles.kuberay_operator.manager import Operator

T = TypeVar("T")

NAME = "fma"


class LiveRelease:
    """Does and sees what a user with Helm and kubectl would, in a namespace of its own.

    Nodes are cluster-wide, so a test's values give its Pods `pod_spec`, which selects its own.
    """

    def __init__(
        self,
        plane: ControlPlane,
        api: ApiClient,
        operator: Operator,
        kubelet: HollowKubelet,
        helm_version: int,
    ) -> None:
        self.namespace = api.namespace
        self.pod_spec = {"nodeSelector": {"test": self.namespace}}
        self.api = api  # It has an administrator's rights.
        self.operator = operator
        self.kubelet = kubelet
        self.helm_version = helm_version
        self._plane = plane
        self._node_numbers = itertools.count()

    async def helm(self, *arguments: object, stdin: str | None = None) -> str:
        words = (*arguments, f"--namespace={self.namespace}")
        version = self.helm_version
        return await asyncio.to_thread(self._plane.helm, *words, stdin=stdin, version=version)

    async def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        words = (f"--namespace={self.namespace}", *arguments)
        return await asyncio.to_thread(self._plane.kubectl, *words, stdin=stdin)

    async def upgrade(self, values: Object, *options: str, chart: Path = CHART) -> None:
        """Install or upgrade the release. Its head gets `pod_spec`, unless `values` is empty."""
        if values:
            values = {"head": {"podSpec": self.pod_spec}} | values
        words = ("upgrade", "--install", NAME, chart, IMAGE, "--skip-crds", "--timeout=80s")
        try:
            await self.helm(*words, *options, "--values=-", stdin=yaml.safe_dump(values))
        except RuntimeError as error:
            error.add_note(self._describe())
            raise

    async def add_node(self, gpus: int = 16) -> str:
        name = f"{self.namespace}-{next(self._node_numbers)}"
        labels = {"kubernetes.io/hostname": name, "test": self.namespace}
        allocatable = {"cpu": "256", "memory": "8Ti", "pods": "110", names.GPU: str(gpus)}
        node = {
            "metadata": {"name": name, "labels": labels},
            "status": {"allocatable": allocatable},
        }
        await self.api.call("POST", kinds.NODE, body=node)
        return name

    @property
    def ray_service(self) -> Object:
        return self.operator.client.get(kinds.RAY_SERVICE, NAME) or {}

    @property
    def service(self) -> Object:
        """The Service in front of the gateways."""
        return self.operator.client.get(SERVICE, f"{NAME}-serve-svc") or {}

    @property
    def clusters(self) -> dict[str, Object]:
        clusters = self.operator.client.select(kinds.RAY_CLUSTER, {})
        return {objects.name(cluster): cluster for cluster in clusters}

    def group(self, cluster: str, name: str) -> Object:
        """Return one of a RayCluster's worker groups."""
        groups = self.clusters[cluster]["spec"]["workerGroupSpecs"]
        [group] = (each for each in groups if each["groupName"] == name)
        return group

    def pods(self, group: str = "") -> dict[str, Object]:
        """Return Ray's Pods by name, or only those of one group."""
        labels = {names.RAY_GROUP: group} if group else {"ray.io/is-ray-node": "yes"}
        return {objects.name(pod): pod for pod in self.operator.client.select(kinds.POD, labels)}

    async def settled(self) -> str:
        """Wait until one RayCluster has the latest config, all its Pods and the traffic.

        Return its name.
        """
        service = await self.api.call("GET", kinds.RAY_SERVICE, NAME)
        clusters, _ = await self.api.list(kinds.RAY_CLUSTER)
        for each in (await self.api.list(SERVICE))[0]:
            self.operator.client.informers[SERVICE].put(each)  # Its watch may be behind.

        def settled_cluster() -> str | None:
            # The cache must first catch up with what Helm and its hooks have written.
            if at(self.ray_service, "status", "observedGeneration") != _generation(service):
                return None
            cached = self.clusters
            if any(_generation(cached.get(objects.name(c), c)) < _generation(c) for c in clusters):
                return None
            active: str = at(self.ray_service, "status", "activeServiceStatus", "rayClusterName")
            pending = at(self.ray_service, "status", "pendingServiceStatus", "rayClusterName")
            if pending or list(cached) != [active] or not has_condition(self.ray_service, "Ready"):
                return None
            return active if self._has_its_pods(cached[active]) else None

        return await self.until(settled_cluster)

    async def until(self, condition: Callable[[], T | None]) -> T:
        """Poll `condition`, and return its first true value."""
        with suppress(TimeoutError):
            async with asyncio.timeout(120):
                while not (value := condition()):
                    await asyncio.sleep(0.05)
                return value
        raise AssertionError(f"The condition stayed false.\n{self._describe()}")

    def _has_its_pods(self, cluster: Object) -> bool:
        groups = list_at(cluster, "spec", "workerGroupSpecs")
        workers = sum(max(group["replicas"], group["minReplicas"]) for group in groups)
        pods = self.pods().values()
        running = [at(pod, "status", "phase") == "Running" for pod in pods]
        return running == [True] * (1 + workers) and not any(map(objects.is_terminating, pods))

    def _describe(self) -> str:
        pods = {name: pod.get("status") for name, pod in self.kubelet.pods.items.items()}
        facts: dict[str, Any] = {"RayService": self.ray_service.get("status"), "Pods": pods}
        facts |= {"refusals": sorted(self.operator.refusals), "problems": self.kubelet.problems}
        return yaml.safe_dump(facts)


def _generation(obj: Object) -> int:
    return int(obj["metadata"]["generation"])


@asynccontextmanager
async def live_release(plane: ControlPlane, helm_version: int = 4) -> AsyncIterator[LiveRelease]:
    """Make a namespace that enforces the `restricted` level, and run the doubles for it."""
    api = await ApiClient.connect(f"t{secrets.token_hex(4)}", plane.admin)
    try:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": api.namespace, "labels": labels}}
        await api.call("POST", kinds.Kind("v1", "namespaces", namespaced=False), body=namespace)
        async with Operator(api) as operator, HollowKubelet(api, plane) as kubelet:
            yield LiveRelease(plane, api, operator, kubelet, helm_version)
    finally:
        await api.close()
