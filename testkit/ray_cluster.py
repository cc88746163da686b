"""A Ray whose nodes are started as an operator would start them, but kept to loopback."""

import json
import re
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from fma_ray.capacity.gateway_plan import PORT_LABEL
from fma_ray.cluster.local import START_TIMEOUTS, private_environment
from testkit.processes import ROOT, Program, environment, running, serving, unused_port

GUARD = ROOT / "testkit/doubles/netguard"
WITH_NVML = {"PYTHONPATH": f"{GUARD}:{ROOT}/testkit/doubles/nvml:{ROOT}"}
# With ports of their own, the agents may take as long as they need to start, as under `fma serve`.
AGENT_PORT_OPTIONS = ["--dashboard-agent-grpc-port", "--metrics-export-port"]
AGENT_PORT_OPTIONS += ["--runtime-env-agent-port", "--dashboard-agent-listen-port"]
# A Ray that is kept to loopback refuses further nodes, so the command alone is told otherwise. It
# also leaves out the server of Ray Client, which nothing uses and no option turns off.
RAY_COMMAND = """
import sys
from fma_ray.cluster.ray_internals import raylet_knows_agent_port
from ray._private import node, ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
node.Node.start_ray_client_server = lambda self: None
options = dict(word.split("=", 1) for word in sys.argv if "=" in word)
with raylet_knows_agent_port(options["--dashboard-agent-listen-port"]):
    main()
"""


class Ray:
    """Starts the nodes of one Ray cluster. `directory` must be short enough for socket paths."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.port = unused_port()
        self.address = f"127.0.0.1:{self.port}"
        self.token = secrets.token_hex(32)
        self.env = environment(**private_environment(directory), RAY_AUTH_TOKEN=self.token)
        self.env |= START_TIMEOUTS
        self.network_log = directory / "network.log"
        self.env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # Or a node takes 30 s to end.
        self.env |= {"PYTHONPATH": f"{GUARD}:{ROOT}", "NETGUARD_LOG": str(self.network_log)}

    @contextmanager
    def node(self, *options: str, **env: str) -> Iterator[Program]:
        """Run `ray start`. Afterwards, check that nothing tried to call beyond loopback."""
        command = [sys.executable, "-c", RAY_COMMAND, "start", "--block"]
        command += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"{option}={unused_port()}" for option in AGENT_PORT_OPTIONS]
        command += ["--num-cpus=1", "--object-store-memory=100000000"]
        command += ["--include-log-monitor=false", *options]
        with running(command, self.directory / secrets.token_hex(), self.env | env) as program:
            program.expect("block forever")
            yield program
        blocked = re.findall("blocked.*", self.network_log.read_text())
        assert not blocked, blocked

    def head(self, *more: str, **env: str) -> AbstractContextManager[Program]:
        options = ["--head", f"--port={self.port}", f"--temp-dir={self.directory}", "--num-gpus=0"]
        options += ["--include-dashboard=false", "--disable-usage-stats"]
        if not any(option.startswith("--autoscaling-config") for option in more):
            options.append("--no-monitor")
        return self.node(*options, *more, **env)

    def worker(
        self, gpus: int = 0, gateway_port: int | None = None, **env: str
    ) -> AbstractContextManager[Program]:
        """Run a worker node, which may ask for a gateway. Its GPUs are those of the NVML double."""
        options = [f"--address={self.address}", f"--num-gpus={gpus}"]
        if gateway_port:
            options.append(f"--labels={PORT_LABEL}={gateway_port}")
        return self.node(*options, **(WITH_NVML if gpus else {}), **env)

    def serving(
        self, directory: Path, config: Mapping[str, object], *options: str, **variables: str
    ) -> AbstractContextManager[Program]:
        """Run `fma serve` joined to this cluster."""
        env = environment(RAY_AUTH_TOKEN=self.token, **variables)
        return serving(directory, config, "--address", self.address, *options, env=env)

    def evaluate(self, expression: str, before: str = "") -> Any:
        """Run `before` in a new driver, and return the value of `expression`, through JSON."""
        script = f"import json, ray\nray.init({self.address!r})\n{before}\n"
        script += f"print('=', json.dumps({expression}))"
        output = subprocess.check_output([sys.executable, "-c", script], env=self.env, text=True)
        return json.loads(next(line[1:] for line in output.splitlines() if line.startswith("= ")))
