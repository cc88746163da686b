"""A double for the kubelets of some Nodes, which runs and probes one namespace's Pods.

Each Pod gets a loopback address of its own and GPUs from its node. Only its first container runs,
without any isolation.
"""

import asyncio
import base64
import secrets
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import aiohttp
from aiohttp import web

from fma_ray.tasks import Tasks, until
from k8s_bridge import names
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import STRATEGIC_MERGE_PATCH, ApiClient, ApiError
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.objects import Object, at
from k8s_bridge.programs.provider import Provider
from k8s_bridge.programs.requester import RequesterStub
from k8s_bridge.sharing import fractions
from testkit.doubles import own_server
from testkit.processes import environment


@dataclass(kw_only=True)
class _AdmittedPod:
    """A Pod that the kubelet has begun to run."""

    name: str
    uid: str
    node: str
    container: Object
    address: str
    changed: asyncio.Event
    restart_count: int = 0


class Kubelet:
    """Runs the Pods that are scheduled on the nodes that were added with `add_node`.

    A container's command runs as a process or, with `inline`, as the same code in this process,
    which is much faster. An unready Pod is probed every `probe_s`, and a ready one less often.
    """

    def __init__(
        self, api: ApiClient, directory: Path, *, inline: bool = False, probe_s: float = 0.03
    ) -> None:
        self.pods = Informer(api, kinds.POD, self._on_pod)
        # These two are keyed by the Pod's name.
        self.running_at: dict[str, float] = {}  # When it first ran, by `time.perf_counter`.
        self.stubs: dict[str, RequesterStub] = {}  # Only inline requesters have an entry.
        self.rejects: Callable[[Object], bool] = lambda _: False  # As if the node were full.
        self.unready: set[str] = set()  # The Pods with these names fail their probes.
        self._api = api
        self._directory = directory
        self._inline = inline
        self._probe_s = probe_s
        self._secrets = Informer(api, kinds.SECRET, self._on_secret)
        self._free_gpus: dict[str, list[str]] = {}  # By node.
        self._crashes: dict[str, asyncio.Event] = {}  # By Pod name.
        self._admitted: dict[str, _AdmittedPod] = {}  # By UID.
        self._tasks = Tasks()

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(60), connector=aiohttp.TCPConnector(limit=0)
        )
        for informer in (self.pods, self._secrets):
            self._tasks.spawn(informer.run())
            await informer.synced.wait()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.cancel()
        await self._http.close()

    async def add_node(self, name: str, gpu_ids: Sequence[str], labels: Mapping[str, str]) -> None:
        self._free_gpus[name] = list(gpu_ids)
        capacity = {"cpu": "64", "memory": "64Gi", "pods": "110", names.GPU: str(len(gpu_ids))}
        node = {
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **labels}},
            "status": {
                "capacity": capacity,
                "allocatable": capacity,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        await self._api.call("POST", kinds.NODE, body=node)

    async def remove_node(self, name: str) -> None:
        """Delete a Node as if its machine had vanished: its containers stop, unreported."""
        del self._free_gpus[name]
        for pod in self._admitted.values():
            pod.changed.set()
        await self._api.call("DELETE", kinds.NODE, name)

    def crash(self, pod_name: str) -> None:
        """Make a Pod's container stop and be restarted."""
        self._crashes[pod_name].set()

    def _on_pod(self, old: Object | None, new: Object | None) -> None:
        uid = objects.uid(new or old or {})
        if uid in self._admitted:
            self._admitted[uid].changed.set()
        elif new and objects.node_of(new) in self._free_gpus:
            self._admitted[uid] = _AdmittedPod(
                name=objects.name(new),
                uid=uid,
                node=objects.node_of(new),
                container=new["spec"]["containers"][0],
                address=_random_loopback_address(),
                changed=asyncio.Event(),
            )
            self._tasks.spawn(self._run_pod(self._admitted[uid], new))

    def _on_secret(self, _old: Object | None, new: Object | None) -> None:
        if new:
            volume = self._directory / objects.name(new)
            volume.mkdir(exist_ok=True)
            for key, value in new["data"].items():
                (volume / key).write_bytes(base64.b64decode(value))

    async def _run_pod(self, pod: _AdmittedPod, manifest: Object) -> None:
        if self.rejects(manifest):
            await self._reject(pod)
            return
        free_gpus = self._free_gpus[pod.node]
        gpu_count = int(at(pod.container, "resources", "limits", names.GPU) or 0)
        while len(free_gpus) < gpu_count:  # The GPUs' previous holder is still terminating.
            await asyncio.sleep(0.01)
        gpus = free_gpus[:gpu_count]
        del free_gpus[:gpu_count]
        # KAI's binder would show a fractional Pod a GPU without taking it from the others.
        visible_gpus = free_gpus[:1] if not gpus and fractions.is_fractional(manifest) else gpus
        env = self._container_env(manifest, pod.container)
        env["POD_IP"] = pod.address
        env.setdefault(names.VISIBLE_GPUS, ",".join(visible_gpus))

        while self._should_run(pod):
            await self._run_container(pod, env)
            if self._should_run(pod):
                pod.restart_count += 1

        free_gpus[:] = sorted(free_gpus + gpus)
        if pod.node in self._free_gpus:
            await self._report_status(pod, ready=False, phase="Succeeded")
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
            with suppress(ApiError):
                await self._api.call("DELETE", kinds.POD, pod.name, options)

    async def _reject(self, pod: _AdmittedPod) -> None:
        message = "Pod was rejected: Node didn't have enough resource: pods"
        status = {"phase": "Failed", "reason": "OutOfpods", "message": message}
        body = {"metadata": {"uid": pod.uid}, "status": status}
        with suppress(ApiError):
            await self._api.call(
                "PATCH", kinds.POD, f"{pod.name}/status", body, content_type=STRATEGIC_MERGE_PATCH
            )

    def _should_run(self, pod: _AdmittedPod) -> bool:
        current = self.pods.items.get(pod.name)
        if current is None or objects.uid(current) != pod.uid:
            return False
        return pod.node in self._free_gpus and not objects.is_terminating(current)

    async def _run_container(self, pod: _AdmittedPod, env: dict[str, str]) -> None:
        """Run and probe the container until it crashes or should stop."""
        crash = self._crashes[pod.name] = asyncio.Event()
        async with AsyncExitStack() as container:
            start = self._start_inline if self._inline else self._start_process
            await start(container, pod, env)
            self.running_at.setdefault(pod.name, time.perf_counter())
            reported_ready = None
            while self._should_run(pod) and not crash.is_set():
                # A container is always reported as unready first.
                ready = reported_ready is not None and await self._probe(pod)
                if ready != reported_ready and await self._report_status(pod, ready=ready):
                    reported_ready = ready
                pod.changed.clear()
                interval_s = 10 * self._probe_s if ready else self._probe_s
                await until(pod.changed, pod.changed.is_set, interval_s)

    def _container_env(self, manifest: Object, container: Object) -> dict[str, str]:
        """Return the variables. Nothing is mounted, so a Secret's mount path becomes a real one."""
        secret_names = {
            volume["name"]: at(volume, "secret", "secretName")
            for volume in manifest["spec"].get("volumes", [])
        }
        real_paths = {
            mount["mountPath"]: str(self._directory / secret_names[mount["name"]])
            for mount in container.get("volumeMounts", [])
            if secret_names[mount["name"]]
        }
        env = {entry["name"]: entry.get("value", "") for entry in container.get("env", [])}
        return {variable: real_paths.get(value, value) for variable, value in env.items()}

    async def _start_process(
        self, container: AsyncExitStack, pod: _AdmittedPod, env: dict[str, str]
    ) -> None:
        env = environment(**env, PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin")
        with (self._directory / f"{pod.name}.log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *pod.container["command"], env=env, stdout=log, stderr=log
            )
        container.push_async_callback(self._stop_process, pod, process)

    async def _stop_process(self, pod: _AdmittedPod, process: asyncio.subprocess.Process) -> None:
        """Send SIGTERM, and then SIGKILL after the grace period if the Pod is being deleted."""
        grace_s = at(self.pods.items.get(pod.name), "metadata", "deletionGracePeriodSeconds") or 0
        with suppress(ProcessLookupError):
            try:
                process.terminate()
                await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=grace_s)
            finally:
                process.kill()
        await process.wait()

    async def _start_inline(
        self, container: AsyncExitStack, pod: _AdmittedPod, env: dict[str, str]
    ) -> None:
        command = pod.container["command"]
        apps: dict[int, web.Application] = {}
        if command == ["fma", "requester"]:
            stub = self.stubs[pod.name] = RequesterStub(env)
            apps[int(env.get("PROBES_PORT", 8080))] = stub.probes
            apps[int(env.get("SPI_PORT", 8081))] = stub.admin
        elif command == ["fma", "provider"]:
            apps[int(env["PROVIDER_PORT"])] = Provider(Path(env["PROVIDER_SECRET"])).app
        elif own_server.__name__ in command:
            apps[own_server.PORT] = own_server.application()
        # A provider lets its requests finish, for as long as its grace period allows.
        grace_s = at(self.pods.items.get(pod.name), "spec", "terminationGracePeriodSeconds")
        timeout_s = grace_s if command == ["fma", "provider"] else 0.1
        for port, app in apps.items():
            runner = web.AppRunner(
                app, access_log=None, handler_cancellation=True, shutdown_timeout=timeout_s
            )
            await runner.setup()
            container.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, pod.address, port).start()

    async def _probe(self, pod: _AdmittedPod) -> bool:
        if pod.name in self.unready:
            return False
        # An inline stub is read directly. With hundreds waiting, probes would be most of the work.
        if pod.name in self.stubs:
            return not self.stubs[pod.name].unready.is_set()
        probe = at(pod.container, "readinessProbe", "httpGet")
        if not probe:
            return True
        with suppress(aiohttp.ClientError, TimeoutError):
            url = f"http://{pod.address}:{probe['port']}{probe['path']}"
            async with self._http.get(url) as response:
                return response.status == 200
        return False

    async def _report_status(
        self, pod: _AdmittedPod, *, ready: bool, phase: str = "Running"
    ) -> bool:
        """Write the Pod's status, and return whether that worked."""
        container_status = {
            "name": pod.container["name"],
            "image": pod.container["image"],
            "imageID": "",
            "state": {"running": {}} if phase == "Running" else {"terminated": {"exitCode": 0}},
            "ready": ready,
            "restartCount": pod.restart_count,
        }
        status = {
            "phase": phase,
            "podIP": pod.address,
            "podIPs": [{"ip": pod.address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [container_status],
        }
        body = {"metadata": {"uid": pod.uid}, "status": status}
        with suppress(ApiError):
            await self._api.call(
                "PATCH", kinds.POD, f"{pod.name}/status", body, content_type=STRATEGIC_MERGE_PATCH
            )
            return True
        return False


def _random_loopback_address() -> str:
    return ".".join(["127", *(str(2 + secrets.randbelow(250)) for _ in range(3))])
