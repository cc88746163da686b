"""Real etcd, kube-apiserver, kube-scheduler and kube-controller-manager, on loopback."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fma_ray import ports
from tests.support.processes import ROOT, Program, environment, running, wait_for

BIN = ROOT / ".kubernetes/bin"
MANIFESTS = ROOT / "configs/kubernetes"
QUICK = ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500"]


@dataclass
class ControlPlane:
    folder: Path
    url: str
    api_server: Program | None = None

    @property
    def admin(self) -> Path:
        return self.folder / "admin.kubeconfig"

    def kubectl(self, *words: str, text: str | None = None) -> str:
        command = [str(BIN / "kubectl"), f"--kubeconfig={self.admin}", *words]
        command.append(f"--cache-dir={self.folder / 'kubectl'}")
        done = subprocess.run(command, input=text, text=True, capture_output=True, timeout=60)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def new_namespace(self, name: str) -> Path:
        """As an operator would set it up. Return a kubeconfig for the bridge's own account."""
        access = (MANIFESTS / "access.yaml").read_text().replace("fma-system", name)
        self.kubectl("apply", "-f", "-", text=access)
        token = self.kubectl("create", "token", "fma-ray", "-n", name, "--duration=24h")
        return self.write_kubeconfig(name, token.strip())

    def write_kubeconfig(self, name: str, token: str, namespace: str = "default") -> Path:
        authority = str(self.folder / "certs/apiserver.crt")
        context = {"cluster": "test", "user": name, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": self.url, "certificate-authority": authority},
                }
            ],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        (self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return self.folder / f"{name}.kubeconfig"

    def is_ready(self) -> bool:
        assert self.api_server is not None
        assert self.api_server.process.poll() is None, self.api_server.output[-3000:]
        try:
            return self.kubectl("get", "--raw", "/readyz") == "ok"
        except RuntimeError:
            return False


@contextmanager
def control_plane(folder: Path):
    assert (BIN / "kube-apiserver").exists(), "Run `make install-kubernetes` first."
    etcd, peer = (ports.http_url("127.0.0.1", ports.free_port("127.0.0.1")) for _ in "ab")
    port, token, key = ports.free_port("127.0.0.1"), secrets.token_hex(), folder / "accounts.key"
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL)
    key.write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(*form, serialization.NoEncryption())
    )
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    plane = ControlPlane(folder, f"https://127.0.0.1:{port}")
    plane.write_kubeconfig("admin", token, "fma-system")
    with ExitStack() as stack:

        def start(program, *flags):
            log, env = folder / f"{program}.log", environment()
            started = stack.enter_context(running([BIN / program, *flags], log, env))
            stack.callback(started.process.wait)
            stack.callback(started.process.kill)  # Nothing of theirs is worth a tidy exit.
            return started

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            *(f"--{flag}={etcd}" for flag in ("listen-client-urls", "advertise-client-urls")),
            *(f"--{flag}={peer}" for flag in ("listen-peer-urls", "initial-advertise-peer-urls")),
            f"--initial-cluster=default={peer}",
        )
        plane.api_server = start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--cert-dir={folder / 'certs'}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--disable-admission-plugins=TaintNodesByCondition",  # Nothing would take it off.
        )
        wait_for(plane.is_ready, 120)
        plane.kubectl("apply", "-f", str(ROOT / "charts/fma-ray/crds"))
        plane.kubectl("apply", "-f", str(MANIFESTS / "policy.yaml"))
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
        start("kube-scheduler", f"--kubeconfig={plane.admin}", *QUICK)
        # Nodes send no heartbeats here.
        controllers = "--controllers=*,-node-lifecycle-controller"
        start("kube-controller-manager", f"--kubeconfig={plane.admin}", controllers, *QUICK)
        yield plane
