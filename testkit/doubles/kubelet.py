"""A kubelet for some Nodes. Each Pod gets a loopback address and GPUs, and is run and probed.

Its first container's command runs as a process; or, if `inline`, as the same code in this one.
"""

import asyncio
import base64
import secrets
import sys
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from fma_ray.tasks import Tasks, until
from k8s_bridge import kinds, names, objects
from k8s_bridge.api import STRATEGIC, ApiError
from k8s_bridge.cache import Cache
from k8s_bridge.programs.provider import Provider
from k8s_bridge.programs.requester import Stub
from k8s_bridge.sharing import fractions
from testkit.doubles import own_server
from testkit.processes import environment


class Kubelet:
    def __init__(self, api, folder, *, inline=False, probe_s=0.03):
        self.api, self.folder, self.inline, self.probe_s = api, folder, inline, probe_s
        self.free_gpus = {}  # By node.
        self.pods = Cache(api, kinds.POD, self._pod_changed)
        self.secrets = Cache(api, kinds.SECRET, self._secret_changed)
        self.crashes = {}  # By Pod: set one to have its container restart.
        self.running_at = {}  # By Pod: when we began to report it so.
        self.stubs = {}  # By Pod, if inline.
        self._changed, self._tasks = {}, Tasks()

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(2), connector=aiohttp.TCPConnector(limit=0)
        )
        for cache in (self.pods, self.secrets):
            self._tasks.spawn(cache.run())
            await cache.synced.wait()
        return self

    async def __aexit__(self, *_):
        await self._tasks.cancel()
        await self._http.close()

    async def add_node(self, name, gpus, labels=None):
        self.free_gpus[name] = list(gpus)
        room = {"cpu": "64", "memory": "64Gi", "pods": "110", names.GPU: str(len(gpus))}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
        status = {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        await self.api.call("POST", kinds.NODE, "", {"metadata": metadata, "status": status})

    async def remove_node(self, name):
        """Its Pods' programs end, and nobody reports it."""
        del self.free_gpus[name]
        for changed in self._changed.values():
            changed.set()
        await self.api.call("DELETE", kinds.NODE, name)

    def _pod_changed(self, old, new):
        uid = objects.uid(new or old)
        if uid in self._changed:
            self._changed[uid].set()
        elif new and objects.node_of(new) in self.free_gpus:
            self._changed[uid] = asyncio.Event()
            self._tasks.spawn(self._run(new, self._changed[uid]))

    def _secret_changed(self, old, new):
        if new:
            (folder := self.folder / objects.name(new)).mkdir(exist_ok=True)
            for key, value in new["data"].items():
                (folder / key).write_bytes(base64.b64decode(value))

    async def _run(self, pod, changed):
        name, node, container = (
            objects.name(pod),
            objects.node_of(pod),
            pod["spec"]["containers"][0],
        )
        address = ".".join(["127", *(str(2 + secrets.randbelow(250)) for _ in range(3))])
        count, free = (
            int(objects.at(container, "resources", "limits", names.GPU) or 0),
            self.free_gpus[node],
        )
        while len(free) < count:  # The last holder is still ending.
            await asyncio.sleep(0.01)
        gpus, free[:] = free[:count], free[count:]
        seen = gpus or free[: fractions.is_fractional(pod)]  # As KAI's binder would see to.
        env = self._env(pod, container) | {
            "POD_IP": address,
            "NVIDIA_VISIBLE_DEVICES": ",".join(seen),
        }

        def wanted():
            now = self.pods.items.get(name)
            same = now and objects.uid(now) == objects.uid(pod)
            return same and node in self.free_gpus and not objects.deleted_at_s(now)

        restarts, crash = 0, self.crashes.setdefault(name, asyncio.Event())
        while wanted():
            crash.clear()
            async with AsyncExitStack() as program:
                await self._start(program, name, container["command"], env)
                reported = None
                self.running_at.setdefault(name, time.perf_counter())
                while wanted() and not crash.is_set():
                    ready = reported is not None and await self._probe(name, address, container)
                    if ready != reported and await self._report(pod, address, ready, restarts):
                        reported = ready
                    changed.clear()
                    await until(changed, changed.is_set, self.probe_s * (10 if ready else 1))
            restarts += 1
        free[:] = sorted(free + gpus)
        if node in self.free_gpus:
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": objects.uid(pod)}}
            await self._report(pod, address, False, restarts - 1, phase="Succeeded")
            with suppress(ApiError):
                await self.api.call("DELETE", kinds.POD, name, options)

    def _env(self, pod, container):
        """There are no mounts, so a variable that names one is pointed at the real folder."""
        volumes = {
            v["name"]: objects.at(v, "secret", "secretName") for v in pod["spec"].get("volumes", [])
        }
        mounts = {m["mountPath"]: volumes[m["name"]] for m in container.get("volumeMounts", [])}
        given = {entry["name"]: entry.get("value", "") for entry in container.get("env", [])}
        return {k: str(self.folder / mounts[v]) if mounts.get(v) else v for k, v in given.items()}

    async def _start(self, program, name, command, env):
        if not self.inline:
            path = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
            with (self.folder / f"{name}.log").open("ab") as log:
                process = await asyncio.create_subprocess_exec(
                    *command, env=environment(**env, **path), stdout=log, stderr=log
                )
            program.push_async_callback(self._end, name, process)
            return
        if command == ["fma", "requester"]:
            stub = self.stubs[name] = Stub(env)
            apps = {
                int(env.get("PROBES_PORT", 8080)): stub.probes,
                int(env.get("SPI_PORT", 8081)): stub.admin,
            }
        elif command == ["fma", "provider"]:
            apps = {int(env["PROVIDER_PORT"]): Provider(Path(env["PROVIDER_SECRET"])).app}
        else:
            apps = (
                {own_server.PORT: own_server.application()}
                if own_server.__name__ in command
                else {}
            )
        for port, app in apps.items():
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
            await runner.setup()
            program.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, env["POD_IP"], port).start()

    async def _end(self, name, process):
        """A Pod that is being deleted has its grace period."""
        pod = self.pods.items.get(name)
        grace_s = objects.at(pod, "metadata", "deletionGracePeriodSeconds") or 0
        with suppress(ProcessLookupError):
            try:
                process.terminate()
                await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=grace_s)
            finally:
                process.kill()
        await process.wait()

    async def _probe(self, name, address, container):
        if name in self.stubs:  # With hundreds waiting, probes would be most of the work.
            return not self.stubs[name].unready.is_set()
        if not (probe := objects.at(container, "readinessProbe", "httpGet")):
            return True
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._http.get(f"http://{address}:{probe['port']}{probe['path']}") as reply:
                return reply.status == 200
        return False

    async def _report(self, pod, address, ready, restarts, phase="Running"):
        container = pod["spec"]["containers"][0]
        state = {"running": {}} if phase == "Running" else {"terminated": {"exitCode": 0}}
        own = {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "state": state,
        }
        status = {
            "phase": phase,
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [own | {"ready": ready, "restartCount": restarts}],
        }
        body = {"metadata": {"uid": objects.uid(pod)}, "status": status}
        with suppress(ApiError):
            await self.api.call(
                "PATCH", kinds.POD, f"{objects.name(pod)}/status", body, content_type=STRATEGIC
            )
            return True
        return False
