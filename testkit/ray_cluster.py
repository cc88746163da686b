"""A Ray whose nodes are started as an operator would start them, but kept to loopback."""

import json
import re
import secrets
import subprocess
import sys
from contextlib import contextmanager

from fma_ray.cluster.local import private_environment
from testkit.processes import ROOT, environment, running, serving, spare_port

GUARD = ROOT / "testkit/doubles/netguard"
WITH_NVML = {"PYTHONPATH": f"{GUARD}:{ROOT}/testkit/doubles/nvml:{ROOT}"}
ANY_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
# A Ray that is kept to loopback refuses further nodes, so the command alone is told otherwise.
RAY_COMMAND = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


class Ray:
    def __init__(self, folder):
        self.folder = folder
        self.port = spare_port()
        self.address = f"127.0.0.1:{self.port}"
        self.token = secrets.token_hex(32)
        self.env = environment(**private_environment(folder), RAY_AUTH_TOKEN=self.token)
        self.network_log = folder / "network.log"
        self.env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"  # Or a node takes 30 s to end.
        self.env |= {"PYTHONPATH": f"{GUARD}:{ROOT}", "NETGUARD_LOG": str(self.network_log)}

    @contextmanager
    def node(self, *options, **env):
        command = [
            sys.executable,
            "-c",
            RAY_COMMAND,
            "start",
            "--block",
            "--node-ip-address=127.0.0.1",
        ]
        command += ["--num-cpus=1", "--object-store-memory=100000000", *ANY_PORTS, *options]
        with running(command, self.folder / secrets.token_hex(), self.env | env) as program:
            program.expect("block forever")
            yield program
        blocked = re.findall("blocked.*", self.network_log.read_text())
        assert not blocked, blocked

    def head(self, *more, **env):
        options = ["--head", f"--port={self.port}", f"--temp-dir={self.folder}", "--num-gpus=0"]
        options += ["--include-dashboard=false", "--disable-usage-stats"]
        options += [f"--ray-client-server-port={spare_port()}"]
        return self.node(*options, *more, **env)

    def worker(self, gpus=0, **env):
        nvml = WITH_NVML if gpus else {}
        return self.node(f"--address={self.address}", f"--num-gpus={gpus}", **nvml, **env)

    def serving(self, folder, config, *options):
        env = environment(RAY_AUTH_TOKEN=self.token)
        return serving(folder, config, "--address", self.address, *options, env=env)

    def evaluate(self, expression, before=""):
        script = f"import json, ray\nray.init({self.address!r})\n{before}\n"
        script += f"print('=', json.dumps({expression}))"
        output = subprocess.check_output([sys.executable, "-c", script], env=self.env, text=True)
        return json.loads(next(line[1:] for line in output.splitlines() if line.startswith("= ")))
