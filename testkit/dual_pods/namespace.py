"""A namespace on the test control plane, with a kubelet double and what a user does in it."""

import asyncio
import itertools
import json
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from fma_ray import devices
from k8s_bridge import names, roles
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import MERGE_PATCH, ApiClient
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object
from testkit.control_plane import ControlPlane
from testkit.doubles import own_server
from testkit.doubles.kubelet import Kubelet

_REPLICA_SET = Kind("apps/v1", "replicasets")
_CONFIG_PORT = 8005
# This outlasts the longest back-off of the bridge, the scheduler and the Pods' garbage collector.
_TIMEOUT_S = 120.0

# A server patch for a requester that has no owner. Its provider runs the `own_server` double.
SERVER_PATCH = f"""
metadata:
  labels: {{model: MODEL}}
spec:
  containers:
    - name: inference-server
      command: [python, -m, {own_server.__name__}]
      env: [{{name: NODE, value: "{{{{ .NodeName }}}}"}}]
      readinessProbe: {{httpGet: {{path: /health, port: {own_server.PORT}}}}}
"""


def errors_of(requester: Object) -> list[str]:
    """Return the errors in a requester's status annotation."""
    status = json.loads(objects.annotations(requester).get(names.STATUS, "{}"))
    return status.get("Errors") or []


class Namespace:
    """Does and sees what a user with kubectl would.

    Every requester made here has a `set` label with its own name or its ReplicaSet's, by which the
    `wait_for_*` methods find it. Nodes are cluster-wide, so each has a `test` label with the name
    of its namespace, and requesters select their own namespace's nodes.
    """

    def __init__(self, api: ApiClient, kubelet: Kubelet, kubeconfig: Path) -> None:
        self.name = api.namespace
        self.api = api  # It has an administrator's rights.
        self.kubelet = kubelet
        self.kubeconfig = kubeconfig  # It has the rights that the chart gives the bridge.
        self.pods = kubelet.pods.items  # By name, and kept current.
        self._node_numbers = itertools.count()

    @property
    def bridge_settings(self) -> dict[str, Any]:
        """The `kubernetes` section of a config for a bridge in this namespace."""
        return {
            "namespace": self.name,
            "provider_image": "fma-ray",
            "kubeconfig": str(self.kubeconfig),
        }

    async def add_node(self, gpus: int = 2, labels: Mapping[str, str] | None = None) -> str:
        """Add a Node, and return its name. Its GPUs have the ids of a launcher's CPU slots."""
        name = f"{self.name}-n{next(self._node_numbers)}"
        gpu_ids = [device.id for device in devices.cpu_slots(gpus, name)]
        await self.kubelet.add_node(name, gpu_ids, {"test": self.name, **(labels or {})})
        return name

    async def create(self, kind: Kind, name: str, kind_name: str = "", **fields: Any) -> Object:
        """Create an object. A custom resource needs its `kind_name`, such as LauncherConfig."""
        body = fields | {"metadata": {"name": name} | fields.get("metadata", {})}
        if kind_name:
            body |= {"apiVersion": kind.api_version, "kind": kind_name}
        return await self.api.call("POST", kind, body=body)

    async def patch(self, kind: Kind, name: str, **fields: Any) -> Object:
        return await self.api.call("PATCH", kind, name, fields, content_type=MERGE_PATCH)

    async def delete(self, pod: Object) -> None:
        await self.api.call("DELETE", kinds.POD, objects.name(pod))

    async def list_all(self, kind: Kind) -> list[Object]:
        items, _ = await self.api.list(kind)
        return items

    async def create_config(self, name: str, launcher_config: str = "", **fields: Any) -> Object:
        """Create an InferenceServerConfig, whose provider has the label `serves` while it does."""
        server = {"port": _CONFIG_PORT, "options": f"--model {name}", "labels": {"serves": "it"}}
        spec: Object = {"modelServerConfig": server | fields}
        if launcher_config:
            spec["launcherConfigName"] = launcher_config
        return await self.create(kinds.SERVER_CONFIG, name, "InferenceServerConfig", spec=spec)

    async def create_gpu_map(self, *nodes: str) -> None:
        """Create the gpu-map ConfigMap, for nodes with two GPUs each."""
        data = {
            node: json.dumps({device.id: device.index for device in devices.cpu_slots(2, node)})
            for node in nodes
        }
        await self.create(kinds.CONFIG_MAP, names.GPU_MAP, data=data)

    def requester_template(
        self, name: str, annotations: Mapping[str, str], gpus: int = 1, **spec: Any
    ) -> Object:
        """Return the metadata and spec of a Pod that runs `fma requester`."""
        container = {
            "name": names.CONTAINER,
            "image": "fma-ray",
            "command": ["fma", "requester"],
            "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
            "resources": {"limits": {names.GPU: str(gpus)} if gpus else {}},
        }
        return {
            "metadata": {"labels": {"set": name[:63]}, "annotations": annotations},
            "spec": {"containers": [container], "nodeSelector": {"test": self.name}, **spec},
        }

    async def create_requester(
        self, name: str, annotations: Mapping[str, str], **options: Any
    ) -> Object:
        """Create a requester that has no owner. `options` are those of `requester_template`."""
        template = self.requester_template(name, annotations, **options)
        return await self.create(kinds.POD, name, **template)

    async def create_replica_set(self, name: str, *, direct: bool = False, **options: Any) -> None:
        """Create a ReplicaSet of one requester, for the config of the same name unless `direct`."""
        annotations = {names.CONFIG: name}
        if direct:  # The patch removes the `set` label, or the ReplicaSet would adopt the provider.
            patch = SERVER_PATCH.replace("model: MODEL", f"set: null, model: {name}")
            annotations = {names.PATCH: patch}
        template = self.requester_template(name, annotations, **options)
        spec = {"replicas": 1, "selector": {"matchLabels": {"set": name}}, "template": template}
        await self.create(_REPLICA_SET, name, spec=spec)

    async def scale(self, name: str, replicas: int) -> None:
        await self.patch(_REPLICA_SET, name, spec={"replicas": replicas})

    async def release(self, name: str) -> Object:
        """Scale a ReplicaSet to 0 once it is ready. Return its provider, unbound and asleep."""
        requester, provider = await self.wait_for_pair(name)
        await self.scale(name, 0)
        await self.wait_until_gone(requester)
        provider = self.pods[objects.name(provider)]
        assert roles.requester_uid(provider) == ""
        assert objects.finalizers(provider) == []
        assert objects.labels(provider).keys().isdisjoint({names.DUAL, "serves"})
        assert roles.is_labelled_asleep(provider)
        return provider

    def requesters(self, name: str) -> list[Object]:
        """Return the requester called `name`, or those of the ReplicaSet with that name."""
        return [pod for pod in self.pods.values() if objects.labels(pod).get("set") == name[:63]]

    def providers(self, sleeping: bool | None = None) -> list[Object]:
        """Return all the providers, or only those that are labelled as asleep, or as not."""
        return [
            pod
            for pod in self.pods.values()
            if roles.is_provider(pod) and sleeping in (None, roles.is_labelled_asleep(pod))
        ]

    async def status_errors(self, kind: Kind, name: str) -> list[str] | None:
        """Return the errors in a custom resource's status, or None while that is out of date."""
        obj = await self.api.call("GET", kind, name)
        if objects.at(obj, "status", "observedGeneration") != obj["metadata"]["generation"]:
            return None
        return objects.list_at(obj, "status", "errors")

    async def ask(
        self, provider: Object, path: str = "/v1/completions", **fields: Any
    ) -> httpx.Response:
        """Send a request straight to a provider's address, as a Service would."""
        async with httpx.AsyncClient(timeout=120, verify=False) as http:
            url = f"http://{objects.ip(provider)}:{_CONFIG_PORT}{path}"
            return await http.post(url, json={"model": "any", **fields})

    async def until(self, condition: Callable[[], Any], timeout_s: float = _TIMEOUT_S) -> Any:
        """Poll `condition`, which may be asynchronous, and return its first true value."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while True:
                    value = condition()
                    if asyncio.iscoroutine(value):
                        value = await value
                    if value:
                        return value
                    await asyncio.sleep(0.01)
        pods = "\n".join(map(_describe, self.pods.values()))
        raise AssertionError(f"The condition was still false after {timeout_s} s. Pods:\n{pods}")

    async def wait_for_pair(
        self, name: str, timeout_s: float = _TIMEOUT_S
    ) -> tuple[Object, Object]:
        """Wait until one of `requesters(name)` and its provider are ready, and return both.

        Errors from before, such as a slow stub's, have cleared by then.
        """

        def find_pair() -> tuple[Object, Object] | None:
            for requester in (r for r in self.requesters(name) if _is_up(r) and not errors_of(r)):
                for provider in filter(_is_up, self.providers(sleeping=False)):
                    if _names_as_dual(requester, provider) and _names_as_dual(provider, requester):
                        return requester, provider
            return None

        requester, provider = await self.until(find_pair, timeout_s)
        return requester, provider

    async def wait_until_gone(self, *pods: Object) -> None:
        uids = set(map(objects.uid, pods))
        await self.until(lambda: uids.isdisjoint(map(objects.uid, self.pods.values())))

    async def wait_for_error(self, name: str, text: str) -> None:
        """Wait until one of `requesters(name)` has an error that contains `text`."""
        await self.until(
            lambda: any(text in line for pod in self.requesters(name) for line in errors_of(pod))
        )

    async def wait_for_status(self, kind: Kind, name: str) -> list[str]:
        """Wait until a custom resource's status is up to date, and return the errors in it."""

        async def is_current() -> bool:
            return await self.status_errors(kind, name) is not None

        await self.until(is_current)
        return await self.status_errors(kind, name) or []


def _is_up(pod: Object) -> bool:
    return objects.is_ready(pod) and not objects.is_ending(pod)


def _names_as_dual(pod: Object, other: Object) -> bool:
    return objects.labels(pod).get(names.DUAL) == objects.label_value(objects.name(other))


def _describe(pod: Object) -> str:
    keys = ("labels", "annotations", "finalizers", "deletionTimestamp")
    metadata = {key: pod["metadata"].get(key) for key in keys}
    return f"{objects.name(pod)}: ready={objects.is_ready(pod)} {metadata}"


@asynccontextmanager
async def namespace(
    plane: ControlPlane, directory: Path, name: str = "", **kubelet_options: Any
) -> AsyncIterator[Namespace]:
    """Create a namespace with the chart's RBAC, and run a kubelet double for it."""
    name = name or f"t{secrets.token_hex(4)}"
    kubeconfig = await asyncio.to_thread(plane.new_namespace, name)
    api = await ApiClient.connect(name, plane.admin)
    try:
        async with Kubelet(api, directory, **kubelet_options) as kubelet:
            yield Namespace(api, kubelet, kubeconfig)
    finally:
        await api.close()
