"""A double for KubeRay's operator and a kubelet: a RayService's Pods, as nodes of a real Ray.

Only addresses and paths are changed, since all of its Pods share one machine's loopback.
"""

import base64
import copy
import secrets
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from huggingface_hub.constants import HF_HOME

from fma_ray import ports
from testkit.processes import Program, spare_port, wait_for
from testkit.ray_cluster import Ray

SERVE_PORT, AGENT_PORT = 8000, 52365
# A new head then gives its predecessor up in 5 s, not 20.
SOONER = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}


def eventually(condition):
    """Asking is dear here, and takes cores from what is awaited."""
    return wait_for(lambda: condition() or time.sleep(0.3), 120)


def neighbouring_ports():
    first = spare_port()
    while (second := spare_port()) != first + 1:
        first = second
    return first, second


@dataclass
class Pod:
    container: dict
    program: Program
    stand_ins: dict  # For each of the Pod's ports, those that it may have here.

    def listener(self, port):
        """The process that listens in place of `port`, and its URL."""
        for process in self.program.tree():
            with suppress(psutil.Error):
                for socket in process.net_connections():
                    if socket.status == "LISTEN" and socket.laddr.port in self.stand_ins[port]:
                        return process, ports.http_url("127.0.0.1", socket.laddr.port)
        return None

    @property
    def url(self):
        return eventually(lambda: self.listener(SERVE_PORT))[1]

    def passes(self, probe):
        asked = self.container[probe]["httpGet"]
        found = self.listener(asked["port"])
        return bool(found) and httpx.get(found[1] + asked["path"], timeout=30).status_code == 200

    def kill(self):
        for process in self.program.tree():
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Operator(ExitStack):
    def __init__(self, folder, release, secrets_by_name):
        super().__init__()
        self.ray, self.release, self.pods = Ray(folder), release, {}
        made = release.one("Secret")
        decoded = {key: base64.b64decode(value).decode() for key, value in made["data"].items()}
        self.secrets = {made["metadata"]["name"]: decoded, **secrets_by_name}
        self._serve_ports, self._proxy_port = neighbouring_ports(), spare_port()
        self.dashboard_url = ports.http_url("127.0.0.1", spare_port())

    def start(self, name):
        group, cluster = self.release.groups[name], self.release.cluster
        [container] = self.release.pod(name)["containers"]
        root, agent_port = self.ray.folder / secrets.token_hex(4), spare_port()
        self._mount(root, container, self.release.pod(name)["volumes"])
        env = {key: self._value(value, root, name) for key, value in self.release.env(name).items()}
        assert (Path(env["HOME"]) / "ray_bootstrap_config.yaml").exists()
        env |= {"RAY_AUTH_MODE": cluster["authOptions"]["mode"], "RAY_NODE_TYPE_NAME": name}
        env["HF_HUB_OFFLINE"] = "1"  # So that any call beyond loopback is a fault.
        if env.get("RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT") == str(SERVE_PORT):
            # A second gateway finds the first one's port taken.
            env["RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT"] = str(self._serve_ports[0])
            env["RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT"] = str(self._serve_ports[1] + 1)
        options = [f"--{key}={value}" for key, value in group["rayStartParams"].items()]
        options += [f"--labels={key}={value}" for key, value in group.get("labels", {}).items()]
        options += [f"--dashboard-agent-listen-port={agent_port}"]
        redis = cluster.get("gcsFaultToleranceOptions")
        if name == "headgroup":
            options += ["--include-dashboard=true", "--dashboard-host=127.0.0.1"]
            options += [f"--dashboard-port={httpx.URL(self.dashboard_url).port}"]
            if redis:
                password = self._value(redis["redisPassword"]["valueFrom"], root, name)
                options += [f"--redis-password={password}"]
                env["RAY_REDIS_ADDRESS"] = redis["redisAddress"]
                env |= SOONER
            (self.ray.folder / "ray_current_cluster").unlink(missing_ok=True)  # The last head's.
            node = self.ray.head(*options, **env)
        else:
            env["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600" if redis else "60"
            node = self.ray.node(f"--address={self.ray.address}", *options, **env)
        stand_ins = {SERVE_PORT: self._serve_ports, AGENT_PORT: [agent_port]}
        self.pods[name] = pod = Pod(container, self.enter_context(node), stand_ins)
        self.callback(pod.kill)  # A tidy exit takes a minute once the head has gone.
        eventually(lambda: pod.passes("startupProbe"))
        return pod

    def submit(self, release):
        """As the operator does when serveConfigV2 changes, and nothing else makes a new cluster."""
        assert release.groups.items() >= self.release.groups.items()
        self.release, config = release, copy.deepcopy(release.serve_config)
        config["http_options"] |= {"host": "127.0.0.1", "port": self._proxy_port}
        self._dashboard("PUT", json=config)

    def application(self):
        return self._dashboard("GET").json()["applications"]["fma"]

    def settled(self, status="RUNNING"):
        """Wait until Serve has done all that it will with the last config."""

        def reached():
            found = self.application()
            assert found["status"] in (status, "DEPLOYING", "RUNNING", "UNHEALTHY"), found
            return found["status"] == status and found

        return eventually(reached)

    def _dashboard(self, method, **body):
        headers = {"authorization": f"Bearer {self.ray.token}"}
        url = f"{self.dashboard_url}/api/serve/applications/"
        reply = httpx.request(method, url, headers=headers, timeout=120, **body)
        assert reply.status_code == 200, reply.text
        return reply

    def _mount(self, root, container, volumes):
        sources = {volume["name"]: volume for volume in volumes}
        for mount in container["volumeMounts"]:
            path = root / mount["mountPath"].lstrip("/")
            if source := sources[mount["name"]].get("configMap"):
                files = self.release.one("ConfigMap", source["name"])["data"]
                path.write_text(files[mount["subPath"]])
            else:
                path.mkdir(parents=True)
        if (root / "cache").exists():  # As a volume that has the weights already.
            (root / "cache/huggingface").symlink_to(HF_HOME)

    def _value(self, value, root, group):
        match value:
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self.secrets[name][key]
            case {"fieldRef": {"fieldPath": "spec.nodeName"}}:
                return f"node-of-{group}"
        return f"{root}{value}" if value.startswith("/") else value
