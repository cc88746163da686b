"""Runs a real Kubernetes control plane on loopback.

It has etcd, kube-apiserver, kube-scheduler and kube-controller-manager, but no kubelet, so nothing
runs Pods until a test adds `testkit.doubles.kubelet`.
"""

import json
import os
import secrets
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fma_ray import ports
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object, at, list_at
from testkit.processes import ROOT, Program, environment, running, unused_port, wait_for

BIN = ROOT / ".kubernetes/bin"
HELMS = {3: "../helm3/bin/helm", 4: "helm"}  # By major version, and relative to BIN.
CHART = ROOT / "charts/fma-ray"
MANIFESTS = ROOT / "configs/kubernetes"
IMAGE = "--set=image.repository=registry.example/fma-ray"  # The one value that the chart requires.

# These make the scheduler and the controller manager start and act without delay.
_FAST_FLAGS = [
    "--leader-elect=false",
    "--secure-port=0",
    "--kube-api-qps=500",
    "--kube-api-burst=500",
]
# A Pod that misses the event which makes it schedulable would otherwise wait for five minutes.
_RETRY_UNSCHEDULABLE = "--pod-max-in-unschedulable-pods-duration=5s"
# Collecting garbage less often saves a third of the Go programs' CPU time.
_GO_ENV = {"GOGC": "400"}
_CRDS_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_ACCESS_REVIEWS_PATH = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_BRIDGE_ACCOUNT = "fma-ray"
_SCHEMALESS_CRD = """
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


def run(program: str, *arguments: object, stdin: str | None = None, **env: str) -> str:
    """Run one of Kubernetes' tools and return its output. Raise RuntimeError if it fails."""
    done = subprocess.run(
        [_installed(program), *map(str, arguments)],
        input=stdin,
        env=environment(**_GO_ENV, **env),
        text=True,
        capture_output=True,
        timeout=90,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def render(*options: object, values: object = None) -> str:
    """Return what the chart would install as the release fma-ray, in the namespace fma-system."""
    arguments = ["template", "fma-ray", CHART, "--namespace=fma-system", IMAGE, *options]
    stdin = yaml.safe_dump(values or {})
    return run("helm", *arguments, "--values=-", stdin=stdin, KUBECONFIG=os.devnull)


def kuberay_crds() -> Path | None:
    """Return the directory of KubeRay's real CRDs, if FMA_TEST_KUBERAY_CRDS names one."""
    directory = Path(os.environ.get("FMA_TEST_KUBERAY_CRDS", "/absent"))
    return directory if directory.is_dir() else None


@dataclass
class ControlPlane:
    """An administrator's access to the API server at `url`."""

    directory: Path
    url: str
    api_server: Program | None = None
    token: str = field(default_factory=secrets.token_hex)

    @property
    def admin(self) -> Path:
        """The administrator's kubeconfig."""
        return self.directory / "admin.kubeconfig"

    def request(self, method: str, path: str, body: object = None) -> httpx.Response:
        """Make one request, at a small part of the cost of running kubectl. A PATCH applies."""
        headers = {"authorization": f"Bearer {self.token}"}
        if method == "PATCH":
            headers["content-type"] = "application/apply-patch+yaml"
            path += "?fieldManager=testkit&fieldValidation=Strict"
        return httpx.request(
            method, self.url + path, json=body, headers=headers, verify=False, timeout=90
        )

    def call(self, method: str, path: str, body: object = None) -> Object:
        """Return the JSON of a request. Raise RuntimeError if it fails."""
        response = self.request(method, path, body)
        if not response.is_success:
            raise RuntimeError(response.text)
        return dict(response.json())

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        options = (f"--kubeconfig={self.admin}", f"--cache-dir={self.directory / 'kubectl'}")
        return run("kubectl", *options, *arguments, stdin=stdin)

    def helm(self, *arguments: object, stdin: str | None = None, version: int = 4) -> str:
        cache_directory = str(self.directory / f"helm{version}")
        return run(
            HELMS[version],
            *arguments,
            stdin=stdin,
            KUBECONFIG=str(self.admin),
            HELM_CACHE_HOME=cache_directory,
            KUBECACHEDIR=cache_directory,
        )

    def install_crds(self, group: str, *kinds: str) -> None:
        """Install CRDs that accept any object. For ray.io, use KubeRay's own if they are given."""
        if group == "ray.io" and kuberay_crds():
            self.kubectl("create", "-f", str(kuberay_crds()))
        else:
            crds = [
                _SCHEMALESS_CRD % {"group": group, "kind": kind, "plural": f"{kind.lower()}s"}
                for kind in kinds
            ]
            self.kubectl("create", "-f", "-", stdin="---".join(crds))
        wait_for(self.crds_are_established)

    def crds_are_established(self) -> bool:
        def is_established(crd: Object) -> bool:
            conditions = list_at(crd, "status", "conditions")
            return ("Established", "True") in [(c["type"], c["status"]) for c in conditions]

        return all(map(is_established, self.call("GET", _CRDS_PATH)["items"]))

    def wait_until_pods_are_admitted(self, namespace: str) -> None:
        """Wait for the controller manager to make the account that a Pod has by default."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
        wait_for(lambda: self.request("GET", path).is_success, 120)

    def new_namespace(self, name: str) -> Path:
        """Create a namespace with the chart's RBAC. Return the bridge's kubeconfig."""
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        self.apply_rbac(name)
        self.wait_until_pods_are_admitted(name)
        return self.kubeconfig_for(name, _BRIDGE_ACCOUNT)

    def apply_rbac(self, namespace: str, *helm_options: str) -> None:
        """Give the bridge's account in `namespace` the rights that the chart would."""
        manifests = _render_with_bridge("access.yaml", *helm_options)
        made = list(yaml.load_all(manifests.replace("fma-system", namespace), yaml.CSafeLoader))
        for obj in made:
            kind = Kind(
                obj["apiVersion"], f"{obj['kind'].lower()}s", "namespace" in obj["metadata"]
            )
            self.call("PATCH", kind.path(namespace, obj["metadata"]["name"]), obj)
        # The API server authorizes from a cache, which follows these writes.
        user = f"system:serviceaccount:{namespace}:{_BRIDGE_ACCOUNT}"
        for role in (obj for obj in made if "rules" in obj):
            wait_for(partial(self._has_role, user, role))

    def _has_role(self, user: str, role: Object) -> bool:
        """Return whether the role's last rule, which is where options add theirs, is in force."""
        rule = role["rules"][-1]
        resource, _, subresource = rule["resources"][0].partition("/")
        attributes = {
            "namespace": at(role, "metadata", "namespace"),
            "group": rule["apiGroups"][0],
            "resource": resource,
            "subresource": subresource,
            "verb": rule["verbs"][0],
        }
        review = {"spec": {"user": user, "resourceAttributes": attributes}}
        return bool(self.call("POST", _ACCESS_REVIEWS_PATH, review)["status"]["allowed"])

    def kubeconfig_for(self, namespace: str, service_account: str) -> Path:
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        issued = self.call("POST", path, {"spec": {"expirationSeconds": 24 * 3600}})
        return self.write_kubeconfig(f"{namespace}.{service_account}", issued["status"]["token"])

    def write_kubeconfig(self, user: str, token: str, namespace: str = "default") -> Path:
        authority = str(self.directory / "certs/apiserver.crt")
        cluster = {"server": self.url, "certificate-authority": authority}
        context = {"cluster": "test", "user": user, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path = self.directory / f"{user}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def is_ready(self) -> bool:
        """Return whether the API server is ready. Fail with its log if it has exited."""
        assert self.api_server is not None
        assert self.api_server.process.poll() is None, self.api_server.output[-3000:]
        with suppress(httpx.TransportError):
            return self.request("GET", "/readyz").is_success
        return False


@contextmanager
def control_plane(
    directory: Path, *, bare: bool = False, crds: Mapping[str, Sequence[str]] | None = None
) -> Iterator[ControlPlane]:
    """Run a control plane. Unless it is `bare`, it has the chart's CRDs and admission policy.

    `crds` has further kinds, by group. The garbage collector knows these from the start, whereas it
    takes up to 30 s to find those that are installed later.
    """
    etcd_url = ports.http_url("127.0.0.1", unused_port())
    port = unused_port()
    plane = ControlPlane(directory, f"https://127.0.0.1:{port}")
    _write_credentials(plane)
    with ExitStack() as stack:

        def start(program: str, *flags: str) -> Program:
            log = directory / f"{program}.log"
            process = running([_installed(program), *flags], log, environment(**_GO_ENV))
            started = stack.enter_context(process)
            # Their state is thrown away, so they are killed rather than asked to shut down.
            stack.callback(started.process.wait)
            stack.callback(started.process.kill)
            return started

        start("etcd", *_etcd_flags(directory, etcd_url))
        plane.api_server = start("kube-apiserver", *_api_server_flags(directory, etcd_url, port))
        wait_for(plane.is_ready, 120)
        if not bare:
            _install_crds_and_policy(plane)
        for group, kinds in (crds or {}).items():
            plane.install_crds(group, *kinds)
        flags = [f"--kubeconfig={plane.admin}", *_FAST_FLAGS]
        start("kube-scheduler", *flags, _RETRY_UNSCHEDULABLE)
        # The kubelet double sends no heartbeats, so the lifecycle controller would evict its Pods.
        start("kube-controller-manager", *flags, "--controllers=*,-node-lifecycle-controller")
        plane.wait_until_pods_are_admitted("default")
        yield plane


def _installed(program: str) -> Path:
    assert (BIN / program).exists(), f"{program} is missing. Run `make install-kubernetes` first."
    return BIN / program


@cache
def _render_with_bridge(template: str, *options: str) -> str:
    return render("--set=kubernetes.enabled=true", f"--show-only=templates/{template}", *options)


def _write_credentials(plane: ControlPlane) -> None:
    """Write the key that signs service accounts' tokens, and the administrator's token."""
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        encoding=serialization.Encoding.PEM,
        format=serialization.PrivateFormat.TraditionalOpenSSL,
        encryption_algorithm=serialization.NoEncryption(),
    )
    (plane.directory / "accounts.key").write_bytes(key)
    (plane.directory / "tokens.csv").write_text(f"{plane.token},admin,admin,system:masters\n")
    plane.write_kubeconfig("admin", plane.token, "fma-system")


def _etcd_flags(directory: Path, url: str) -> list[str]:
    peer_url = ports.http_url("127.0.0.1", unused_port())
    return [
        f"--data-dir={directory / 'etcd'}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]


def _api_server_flags(directory: Path, etcd_url: str, port: int) -> list[str]:
    return [
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        f"--cert-dir={directory / 'certs'}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--authorization-mode=RBAC",
        f"--token-auth-file={directory / 'tokens.csv'}",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={directory / 'accounts.key'}",
        f"--service-account-signing-key-file={directory / 'accounts.key'}",
        # It taints each new Node as not ready, and nothing here would remove that taint.
        "--disable-admission-plugins=TaintNodesByCondition",
    ]


def _install_crds_and_policy(plane: ControlPlane) -> None:
    plane.kubectl("apply", "-f", str(CHART / "crds"))
    # One policy covers all namespaces, because a new policy takes a second to come into force.
    policy, binding = yaml.safe_load_all(_render_with_bridge("policy.yaml"))
    del binding["spec"]["matchResources"]
    plane.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all([policy, binding]))
    wait_for(plane.crds_are_established)
