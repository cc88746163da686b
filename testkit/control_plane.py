"""Real etcd, kube-apiserver, kube-scheduler and kube-controller-manager, on loopback."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fma_ray import ports
from testkit.processes import ROOT, Program, environment, running, spare_port, wait_for

BIN = ROOT / ".kubernetes/bin"
CHART = ROOT / "charts/fma-ray"
MANIFESTS = ROOT / "configs/kubernetes"
IMAGE = "--set=image.repository=registry.example/fma-ray"
QUICK = ["--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500"]
ANY_SHAPE = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %(plural)s.%(group)s}
spec:
  group: %(group)s
  scope: Namespaced
  names: {kind: %(kind)s, plural: %(plural)s}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def run(program: str, *words: object, text: str | None = None, **env: str) -> str:
    assert (BIN / program).exists(), "Run `make install-kubernetes` first."
    command, env = [BIN / program, *map(str, words)], environment(**env)
    done = subprocess.run(command, input=text, env=env, text=True, capture_output=True, timeout=90)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def render(*options: object, values: object = None, name: str = "fma-ray") -> str:
    """What the chart would install in the namespace fma-system."""
    words = ["template", name, CHART, "--namespace=fma-system", IMAGE, *options, "--values=-"]
    return run("helm", *words, text=yaml.safe_dump(values or {}), KUBECONFIG=os.devnull)


@cache
def _for_the_bridge(template: str, *options: str) -> str:
    return render("--set=kubernetes.enabled=true", f"--show-only=templates/{template}", *options)


def kuberay_crds() -> Path | None:
    folder = Path(os.environ.get("FMA_TEST_KUBERAY_CRDS", "/absent"))
    return folder if folder.is_dir() else None


@dataclass
class ControlPlane:
    folder: Path
    url: str
    api_server: Program | None = None

    @property
    def admin(self) -> Path:
        return self.folder / "admin.kubeconfig"

    def kubectl(self, *words: str, text: str | None = None) -> str:
        options = (f"--kubeconfig={self.admin}", f"--cache-dir={self.folder / 'kubectl'}")
        return run("kubectl", *options, *words, text=text)

    def helm(self, *words: object, text: str | None = None) -> str:
        caches = dict.fromkeys(("HELM_CACHE_HOME", "KUBECACHEDIR"), str(self.folder / "helm"))
        return run("helm", *words, text=text, KUBECONFIG=str(self.admin), **caches)

    def define(self, group: str, *kinds: str) -> None:
        """KubeRay's own CRDs, where they have been supplied; or else ones that take anything."""
        if group == "ray.io" and (folder := kuberay_crds()):
            self.kubectl("create", "-f", str(folder))
        else:
            names = ({"group": group, "kind": kind, "plural": f"{kind.lower()}s"} for kind in kinds)
            self.kubectl("create", "-f", "-", text="---".join(ANY_SHAPE % each for each in names))
        wait_for(self.serves_every_kind)

    def serves_every_kind(self) -> bool:
        """`kubectl wait` fails on a definition that has no conditions yet."""
        each = "{{range .status.conditions}}{{.type}}={{.status}} {{end}}\n"
        states = self.kubectl("get", "crd", "-o=go-template={{range .items}}" + each + "{{end}}")
        return all("Established=True" in line for line in states.splitlines())

    def new_namespace(self, name: str) -> Path:
        """With the chart's RBAC. Return a kubeconfig for the bridge's own account."""
        self.kubectl("create", "namespace", name)
        self.grant(name)
        return self.account(name, "fma-ray")

    def grant(self, namespace: str, *options: str) -> None:
        """`options` are Helm's."""
        access = _for_the_bridge("access.yaml", *options).replace("fma-system", namespace)
        self.kubectl("apply", "-f", "-", text=access)

    def account(self, namespace: str, name: str) -> Path:
        token = self.kubectl("create", "token", name, "-n", namespace, "--duration=24h")
        return self.write_kubeconfig(f"{namespace}.{name}", token.strip())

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
def control_plane(folder: Path, *, bare: bool = False):
    """Unless it is `bare`, with the chart's CRDs and its admission policy."""
    assert (BIN / "kube-apiserver").exists(), "Run `make install-kubernetes` first."
    etcd, peer = (ports.http_url("127.0.0.1", spare_port()) for _ in "ab")
    port, token, key = spare_port(), secrets.token_hex(), folder / "accounts.key"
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
        if not bare:
            plane.kubectl("apply", "-f", str(CHART / "crds"))
            # One for all namespaces, since a new policy takes a second to come into force.
            policy, binding = yaml.safe_load_all(_for_the_bridge("policy.yaml"))
            del binding["spec"]["matchResources"]
            plane.kubectl("apply", "-f", "-", text=yaml.safe_dump_all([policy, binding]))
            wait_for(plane.serves_every_kind)
        start("kube-scheduler", f"--kubeconfig={plane.admin}", *QUICK)
        # Nodes send no heartbeats here.
        controllers = "--controllers=*,-node-lifecycle-controller"
        start("kube-controller-manager", f"--kubeconfig={plane.admin}", controllers, *QUICK)
        yield plane
