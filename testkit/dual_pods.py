"""A namespace on the test control plane, with nodes and a user; and fma-ray in this process."""

import asyncio
import json
import secrets
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx

from fma_ray import devices
from fma_ray.config import Config
from fma_ray.controller.controller import Controller
from fma_ray.errors import FmaError, UnreachableError
from fma_ray.gateway.app import Gateway
from fma_ray.gateway.auth import Access
from fma_ray.launcher.launcher import Launcher
from fma_ray.tasks import Tasks
from k8s_bridge import kinds, names, objects
from k8s_bridge.api import MERGE, Api, ApiError
from k8s_bridge.bridge import Bridge
from testkit.doubles import own_server
from testkit.doubles.kubelet import Kubelet
from testkit.processes import INSTANT, environment, serving

REPLICA_SET = kinds.Kind("apps/v1", "replicasets")
ACCOUNT = kinds.Kind("v1", "serviceaccounts")
PATCH = f"""
metadata:
  labels: {{set: null, model: MODEL}}
spec:
  containers:
    - name: inference-server
      command: [python, -m, {own_server.__name__}]
      env: [{{name: NODE, value: "{{{{ .NodeName }}}}"}}]
      readinessProbe: {{httpGet: {{path: /health, port: {own_server.PORT}}}}}
"""


def errors_of(pod):
    return json.loads(objects.annotations(pod).get(names.STATUS, "{}")).get("Errors") or []


class Namespace:
    """What a user with kubectl does and sees."""

    def __init__(self, plane, api, kubelet, kubeconfig):
        self.plane, self.api, self.kubelet, self.kubeconfig = plane, api, kubelet, kubeconfig
        self.name, self.pods = api.namespace, kubelet.pods.items

    @property
    def settings(self):
        return {
            "namespace": self.name,
            "provider_image": "fma-ray",
            "kubeconfig": str(self.kubeconfig),
        }

    async def add_node(self, gpus=2, labels=None):
        """Its GPUs are CPU slots, named as a launcher that borrows them would."""
        name = f"{self.name}-n{secrets.token_hex(2)}"
        ids = [device.id for device in devices.cpu_slots(gpus, name)]
        await self.kubelet.add_node(name, ids, {"test": self.name, **(labels or {})})
        return name

    async def create(self, kind, name, kind_name=None, **fields):
        typed = {"apiVersion": kind.api, "kind": kind_name} if kind_name else {}
        metadata = {"name": name} | fields.pop("metadata", {})
        return await self.api.call("POST", kind, "", {**typed, "metadata": metadata, **fields})

    async def patch(self, kind, name, **fields):
        return await self.api.call("PATCH", kind, name, fields, content_type=MERGE)

    async def config(self, name, family=None, **fields):
        server = {"port": 8005, "options": f"--model {name}", "labels": {"serves": "it"}} | fields
        spec = {"modelServerConfig": server} | ({"launcherConfigName": family} if family else {})
        return await self.create(kinds.SERVER_CONFIG, name, "InferenceServerConfig", spec=spec)

    async def gpu_map(self, *nodes):
        data = {n: json.dumps({d.id: d.index for d in devices.cpu_slots(2, n)}) for n in nodes}
        await self.create(kinds.CONFIG_MAP, names.GPU_MAP, data=data)

    def template(self, name, annotations, gpus=1, **spec):
        container = {
            "name": names.CONTAINER,
            "image": "fma-ray",
            "command": ["fma", "requester"],
            "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
            "resources": {"limits": {names.GPU: str(gpus)} if gpus else {}},
        } | spec.pop("container", {})
        metadata = {"labels": {"set": name[:63]}, "annotations": annotations}
        spec = {"containers": [container], "nodeSelector": {"test": self.name}, **spec}
        return {"metadata": metadata, "spec": spec}

    async def requester(self, name, annotations, **options):
        return await self.create(kinds.POD, name, **self.template(name, annotations, **options))

    async def replica_set(self, name, *, direct=False, config=None, **options):
        asks = (
            {names.PATCH: PATCH.replace("MODEL", name)}
            if direct
            else {names.CONFIG: config or name}
        )
        template = self.template(name, asks, **options)
        spec = {"replicas": 1, "selector": {"matchLabels": {"set": name}}, "template": template}
        await self.create(REPLICA_SET, name, spec=spec)

    async def scale(self, name, replicas):
        await self.patch(REPLICA_SET, name, spec={"replicas": replicas})

    async def delete(self, pod):
        await self.api.call("DELETE", kinds.POD, objects.name(pod))

    async def until(self, condition, timeout_s=20):
        """`condition` may be asynchronous."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while True:
                    value = condition()
                    if value := await value if asyncio.iscoroutine(value) else value:
                        return value
                    await asyncio.sleep(0.01)
        shown = ("name", "labels", "annotations", "finalizers", "deletionTimestamp")
        pods = [[objects.is_ready(p), *map(p["metadata"].get, shown)] for p in self.pods.values()]
        raise AssertionError("It never happened. The Pods:\n" + "\n".join(map(str, pods)))

    def of_set(self, name):
        return [pod for pod in self.pods.values() if objects.labels(pod).get("set") == name[:63]]

    def providers(self, sleeping=None):
        found = (pod for pod in self.pods.values() if names.ENGINE in objects.labels(pod))
        state = {None: ("true", "false"), True: ("true",), False: ("false",)}[sleeping]
        return [pod for pod in found if objects.labels(pod)[names.SLEEPING] in state]

    async def pair(self, name, other_than=None, timeout_s=20):
        """Wait for a requester of the set and its provider to be ready and to name each other."""

        def found():
            for requester in self.of_set(name):
                if other_than and objects.uid(requester) == objects.uid(other_than):
                    continue
                for provider in self.providers(sleeping=False):
                    pods = (requester, provider)
                    duals = [objects.labels(pod).get(names.DUAL) for pod in pods[::-1]]
                    named = duals == [objects.label_value(objects.name(pod)) for pod in pods]
                    if named and all(objects.is_ready(p) and not objects.is_going(p) for p in pods):
                        return pods
            return None

        return await self.until(found, timeout_s)

    async def gone(self, *pods):
        uids = set(map(objects.uid, pods))
        await self.until(lambda: uids.isdisjoint(map(objects.uid, self.pods.values())))

    async def rest(self, name):
        """Scale the set to 0. Return its provider, once that is free and asleep."""
        requester, provider = await self.pair(name)
        await self.scale(name, 0)
        await self.gone(requester)
        provider = self.pods[objects.name(provider)]
        assert (objects.bound_to(provider), objects.finalizers(provider)) == ("", [])
        assert objects.labels(provider).keys().isdisjoint({names.DUAL, "serves"})
        assert objects.labels(provider)[names.SLEEPING] == "true"
        return provider

    async def error(self, name, text):
        await self.until(
            lambda: any(text in e for pod in self.of_set(name) for e in errors_of(pod))
        )

    async def status_errors(self, kind, name):
        thing = await self.api.call("GET", kind, name)
        current = (
            objects.at(thing, "status", "observedGeneration") == thing["metadata"]["generation"]
        )
        return (thing["status"].get("errors") or ["none"]) if current else None

    async def ask(self, provider, path="/v1/completions", port=8005, **fields):
        async with httpx.AsyncClient(timeout=120, verify=False) as http:
            url = f"http://{objects.ip(provider)}:{port}{path}"
            return await http.post(url, json={"model": "any", **fields})


@asynccontextmanager
async def namespace(plane, folder, name=None, **kubelet_options):
    name = name or f"t{secrets.token_hex(3)}"
    kubeconfig = await asyncio.to_thread(plane.new_namespace, name)
    api = await Api.connect(name, plane.admin)
    try:
        with suppress(ApiError):  # Unless the controller manager was quicker.
            await api.call("POST", ACCOUNT, "", {"metadata": {"name": "default"}})
        async with Kubelet(api, folder, **kubelet_options) as kubelet:
            yield Namespace(plane, api, kubelet, kubeconfig)
    finally:
        await api.close()


class _Line:
    """Calls to whichever controller is there now. They fail when it goes, as Ray's may."""

    def __init__(self, platform):
        self._platform = platform

    def __getattr__(self, name):
        async def call(*arguments):
            async def attempt():
                try:
                    controller = self._platform.controller
                    apis = (controller.routing, controller.admin, controller.bridge)
                    api = next(api for api in apis if hasattr(api, name))
                    return await getattr(api, name)(*arguments), None
                except FmaError as error:
                    return None, error

            await asyncio.wait([work := self._platform.life.spawn(attempt())])
            down = (None, UnreachableError("The controller is down."))
            result, error = down if work.cancelled() else work.result()
            if error:
                raise error
            return result

        return call


class _Detached:
    """A call to a launcher runs to its end though its caller has gone, as Ray's do."""

    def __init__(self, launcher, calls):
        self._launcher, self._calls = launcher, calls

    def __getattr__(self, name):
        async def call(*arguments):
            work = asyncio.create_task(getattr(self._launcher, name)(*arguments))
            self._calls.add(work)
            return await asyncio.shield(work)

        return call


class Platform:
    """The real controller, gateway, launchers and bridge, without Ray. Engines are processes."""

    def __init__(self, folder, config, identity, cluster):
        self.config, self.folder, self.identity, self.cluster = config, folder, identity, cluster
        self.launchers, self.saved, self.life, self._bridge = {}, None, Tasks(), Tasks()
        self._calls = set()
        self._start_controller()
        self.line = _Line(self)
        self.gateway = Gateway(self.line, self.line, config.names(), Access(insecure=True))
        transport = httpx.ASGITransport(self.gateway)
        self.http = httpx.AsyncClient(transport=transport, base_url="http://gateway", timeout=60)

    def add_launcher(self, node, gpus=2, *, borrowed=True, group="", host=None):
        env = environment(
            FMA_NODE_NAME=node, FMA_BORROWED_GPUS=str(borrowed), RAY_NODE_TYPE_NAME=group
        )
        self.launchers[node] = host or Launcher(
            self.config,
            devices.cpu_slots(gpus, node),
            address="127.0.0.1",
            env=env,
            log_folder=self.folder,
            directory=self.folder,
        )
        self.controller.hosts.expect(set(self.launchers))
        self._attach(node)

    def start_bridge(self):
        self.bridge = Bridge(self.config, self.line, self.identity, self.cluster)
        self._bridge.spawn(self.bridge.run())

    async def kill_bridge(self):
        await self._bridge.cancel()

    async def restart_controller(self):
        self.controller._closed = True  # So that it does nothing on its way out.
        await self.controller._tasks.cancel()
        await self.life.cancel()
        self._start_controller()

    async def ask(self, model, **fields):
        return await self.http.post("/v1/completions", json={"model": model, **fields})

    async def engines(self):
        """As the launchers have them: each id, to its process."""
        found = [(await launcher.details()).engines for launcher in self.launchers.values()]
        return {key: detail.pid for engines in found for key, detail in engines.items()}

    async def close(self):
        await self.kill_bridge()
        await self.gateway.close()
        await self.controller.close()
        await self.life.cancel()
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    def _start_controller(self):
        async def remember(saved):
            self.saved = type(saved).model_validate_json(saved.model_dump_json())

        self.controller = Controller(self.config, self.saved)
        self.controller._remember = remember
        self.controller.hosts.expect(set(self.launchers))
        for node in self.launchers:
            self._attach(node)

    def _attach(self, node):
        host = _Detached(self.launchers[node], self._calls)
        self.life.spawn(self.controller.attach(node, node, host))


@asynccontextmanager
async def platform(space, folder, *, identity="one", cluster=None, kubernetes=None, **sections):
    settings = space.settings | {"engine": INSTANT} | (kubernetes or {})
    config = Config.model_validate({"kubernetes": settings, **sections})
    async with AsyncExitStack() as stack:
        running = Platform(folder, config, identity, cluster)
        stack.push_async_callback(running.close)
        running.start_bridge()
        yield running


@asynccontextmanager
async def on_ray(space, folder, node, **settings):
    """`fma serve` on a Ray of its own, whose launcher borrows the node's two GPUs."""
    env = environment(FMA_NODE_NAME=node, FMA_BORROWED_GPUS="true")
    server = serving(
        folder, {"kubernetes": space.settings | settings}, "--cpu-devices", "2", env=env
    )
    program = await asyncio.to_thread(server.__enter__)
    try:
        yield program
    finally:
        await asyncio.to_thread(server.__exit__, None, None, None)
