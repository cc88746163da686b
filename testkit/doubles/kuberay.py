"""A double for KubeRay's operator and a kubelet, which runs a RayService's Pods as real Ray nodes.

The nodes get the options and variables that the chart renders. Only addresses, ports and paths are
changed, because all the Pods share one machine.
"""

import base64
import copy
import secrets
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
from huggingface_hub.constants import HF_HOME

from fma_ray import ports
from fma_ray.capacity.gateway_plan import PORT_LABEL
from k8s_bridge.kube.objects import Object
from testkit.doubles.projection import project
from testkit.helm import Release
from testkit.processes import Program, running, unused_port, wait_for
from testkit.ray_cluster import Ray

T = TypeVar("T")

HEAD = "headgroup"
SERVE_PORT = 8000
_AGENT_PORT = 52365
# With these, a new head gives up on its predecessor after 5 s rather than 20.
_FAST_HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
}


def poll_slowly(condition: Callable[[], T | None]) -> T:
    """Wait for a true value. Each check is costly here, and takes CPU from what is awaited."""

    def check() -> T | None:
        value = condition()
        if not value:
            time.sleep(0.3)
        return value

    value = wait_for(check, 120)
    assert value is not None
    return value


@dataclass(kw_only=True)
class RayPod:
    """One running Pod of the Ray cluster."""

    container: Object
    program: Program
    env: Mapping[str, str]
    real_ports: Mapping[int, int]  # For each port in the spec, the one that stands in for it.

    @property
    def url(self) -> str:
        """The URL of the gateway in this Pod, once that listens."""
        poll_slowly(lambda: self._get(SERVE_PORT, "/-/healthz"))
        return self._url(SERVE_PORT)

    def gateway(self) -> psutil.Process:
        """Return the process of the gateway in this Pod, once that listens."""
        return poll_slowly(lambda: self._listener(self.real_ports[SERVE_PORT]))

    def passes(self, probe: str) -> bool:
        """Run one of the container's probes, such as readinessProbe."""
        request = self.container[probe]["httpGet"]
        return self._get(request["port"], request["path"]) == 200

    def pre_stop(self) -> AbstractContextManager[Program]:
        """Run the container's preStop hook, as a kubelet does when the Pod is deleted."""
        program, *arguments = self.container["lifecycle"]["preStop"]["exec"]["command"]
        command = [Path(sys.executable).with_name(program), *arguments]
        return running(command, self.program.log.with_suffix(".prestop"), self.env)

    def kill(self) -> None:
        for process in self.program.tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _url(self, port: int) -> str:
        return ports.http_url("127.0.0.1", self.real_ports[port])

    def _get(self, port: int, path: str) -> int | None:
        """Return the status of a response, or None if nothing listens."""
        with suppress(httpx.TransportError):
            return httpx.get(self._url(port) + path, timeout=30, verify=False).status_code
        return None

    def _listener(self, real_port: int) -> psutil.Process | None:
        for process in self.program.tree():
            with suppress(psutil.Error):
                for socket in process.net_connections():
                    if socket.status == "LISTEN" and socket.laddr.port == real_port:
                        return process
        return None


class KubeRayOperator(ExitStack):
    """Starts a release's Pods when told to, and submits its Serve config. Exiting kills the Pods.

    `other_secrets` has the contents of the Secrets that the values refer to, by name.
    """

    def __init__(
        self, directory: Path, release: Release, other_secrets: Mapping[str, dict[str, str]]
    ) -> None:
        super().__init__()
        self.release = release
        self.pods: dict[str, RayPod] = {}  # By group. A group has at most one.
        self.dashboard_url = ports.http_url("127.0.0.1", unused_port())
        keys = release.one("Secret")
        decoded = {key: base64.b64decode(value).decode() for key, value in keys["data"].items()}
        self.secrets = {keys["metadata"]["name"]: decoded, **other_secrets}
        self._directory = directory
        self._secret_mounts: list[tuple[str, Path]] = []
        self._ray = Ray(directory)
        self._head_serve_port = unused_port()  # Serve remembers it when the head is replaced.
        self._proxy_port = unused_port()

    def start(self, group: str) -> RayPod:
        """Start a Pod of a group, and wait for its startup probe to pass."""
        [container] = self.release.pod(group)["containers"]
        root = self._directory / secrets.token_hex(4)  # This stands in for the Pod's file system.
        self._mount_volumes(root, container, self.release.pod(group)["volumes"])
        env = self._env(group, root)
        agent_port = unused_port()
        serve_port = self._head_serve_port if group == HEAD else unused_port()
        spec = self.release.groups[group]
        options = [f"--{key}={value}" for key, value in spec["rayStartParams"].items()]
        labels = dict(spec["labels"])
        if labels.get(PORT_LABEL) == str(SERVE_PORT):
            labels[PORT_LABEL] = serve_port
        options += ["--labels=" + ",".join(f"{key}={value}" for key, value in labels.items())]
        options += [f"--dashboard-agent-listen-port={agent_port}"]
        redis = self.release.cluster.get("gcsFaultToleranceOptions")
        if group == HEAD:
            options += ["--include-dashboard=true", "--dashboard-host=127.0.0.1"]
            options += [f"--dashboard-port={httpx.URL(self.dashboard_url).port}"]
            if redis:
                password = self._resolve(redis["redisPassword"]["valueFrom"], root, group)
                options += [f"--redis-password={password}"]
                env |= {"RAY_REDIS_ADDRESS": redis["redisAddress"], **_FAST_HEALTH_CHECKS}
            # An earlier head may have left this file behind.
            (self._directory / "ray_current_cluster").unlink(missing_ok=True)
            node = self._ray.head(*options, **env)
        else:
            env["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600" if redis else "60"
            node = self._ray.node(f"--address={self._ray.address}", *options, **env)
        pod = self.pods[group] = RayPod(
            container=container,
            program=self.enter_context(node),
            env=self._ray.env | env,
            real_ports={SERVE_PORT: serve_port, _AGENT_PORT: agent_port},
        )
        self.callback(pod.kill)  # A graceful exit takes a minute once the head is gone.
        poll_slowly(lambda: pod.passes("startupProbe"))
        return pod

    def submit(self, release: Release) -> None:
        """Send Serve a new serveConfigV2, as the operator does when the cluster can stay."""
        assert release.groups.items() >= self.release.groups.items(), "This needs a new cluster."
        self.release = release
        config = copy.deepcopy(release.serve_config)
        config["http_options"] |= {"host": "127.0.0.1", "port": self._proxy_port}
        [application] = config["applications"]
        assert application["args"]["gateway_host"] == "0.0.0.0"
        application["args"]["gateway_host"] = "127.0.0.1"
        self._call_serve_api("PUT", config)

    def update_secret(self, name: str, entries: Mapping[str, str]) -> None:
        """Replace a Secret's entries, also in the Pods that have mounted it."""
        self.secrets[name] = dict(entries)
        for secret, path in self._secret_mounts:
            if secret == name:
                project(path, entries)

    def application(self) -> Object:
        """Return Serve's details of the application, from which KubeRay takes its status."""
        details: Object = self._call_serve_api("GET").json()["applications"]["fma"]
        return details

    def wait_for_status(self, status: str = "RUNNING") -> Object:
        """Wait until the application has this status, and return its details."""

        def reached() -> Object | None:
            details = self.application()
            assert details["status"] in (status, "DEPLOYING", "RUNNING", "UNHEALTHY"), details
            return details if details["status"] == status else None

        return poll_slowly(reached)

    def _call_serve_api(self, method: str, body: Object | None = None) -> httpx.Response:
        headers = {"authorization": f"Bearer {self._ray.token}"}
        url = f"{self.dashboard_url}/api/serve/applications/"
        response = httpx.request(method, url, headers=headers, json=body, timeout=120)
        assert response.status_code == 200, response.text
        return response

    def _env(self, group: str, root: Path) -> dict[str, str]:
        env = {
            variable: self._resolve(value, root, group)
            for variable, value in self.release.env(group).items()
        }
        # Without this file, Ray would call the cloud metadata addresses.
        assert (Path(env["HOME"]) / "ray_bootstrap_config.yaml").exists()
        env["RAY_AUTH_MODE"] = self.release.cluster["authOptions"]["mode"]
        env["RAY_NODE_TYPE_NAME"] = group
        env["HF_HUB_OFFLINE"] = "1"  # With this, any call beyond loopback is a defect.
        if env.get("RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT") == str(SERVE_PORT):
            env["RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT"] = str(self._head_serve_port)
            env["RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT"] = str(self._head_serve_port + 1)
        return env

    def _mount_volumes(self, root: Path, container: Object, volumes: list[Object]) -> None:
        volumes_by_name = {volume["name"]: volume for volume in volumes}
        for mount in container["volumeMounts"]:
            path = root / mount["mountPath"].lstrip("/")
            volume = volumes_by_name[mount["name"]]
            if config_map := volume.get("configMap"):
                files = self.release.one("ConfigMap", config_map["name"])["data"]
                path.write_text(files[mount["subPath"]])
            elif secret := volume.get("secret"):
                self._secret_mounts.append((secret["secretName"], path))
                project(path, self.secrets[secret["secretName"]])
            elif claim := volume.get("persistentVolumeClaim"):
                (self._directory / claim["claimName"]).mkdir(exist_ok=True)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(self._directory / claim["claimName"])
            else:
                path.mkdir(parents=True)
        if (root / "cache").exists():  # The cache volume starts with this machine's weights in it.
            (root / "cache/huggingface").symlink_to(HF_HOME)

    def _resolve(self, value: Any, root: Path, group: str) -> str:
        """Return what a `value` or a `valueFrom` comes to. An absolute path moves under `root`."""
        match value:
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self.secrets[name][key]
            case {"fieldRef": {"fieldPath": "spec.nodeName"}}:
                return f"node-of-{group}"
        return f"{root}{value}" if value.startswith("/") else str(value)
