"""Runs programs from the file systems of the images that buildah has built, as a Pod would.

`make check-images` runs this as root, apart from the other tests. It needs no container runtime:
each program gets a chroot with a read-only root, and a UID that the image does not know.
"""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from huggingface_hub import snapshot_download

from testkit.processes import ROOT, SMOL, running, unused_port, wait_for

USER = "1000680000:0"  # OpenShift assigns such a UID.
# It takes the root, the directory of the volumes and the user, and then env's arguments.
ENTER = r"""
root=$1 volumes=$2 user=$3 && shift 3
mount --bind "$root" "$root"
mount --types proc proc "$root/proc"
mount --rbind /sys "$root/sys"
mount --rbind /dev "$root/dev"
mount --types tmpfs tmpfs "$root/dev/shm"
mount --bind "$volumes/tmp" "$root/tmp"
mount --bind "$volumes/home" "$root/home/fma"
mount --options remount,bind,ro "$root"
exec chroot --userspec="$user" --groups= "$root" env --chdir=/home/fma --ignore-environment "$@"
"""


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


@dataclass(kw_only=True)
class Image:
    """A mounted image, with a directory that holds its writable `tmp` and `home`."""

    root: Path
    volumes: Path
    env: list[str]

    def command(self, *words):
        """Return a command that runs `words` in the image. They may begin with NAME=VALUE."""
        unshare = ["unshare", "--mount", "--propagation=private", "--pid", "--fork"]
        enter = ["sh", "-ec", ENTER, "sh", self.root, self.volumes, USER]
        return [*unshare, *enter, *self.env, *words]

    def run(self, *words):
        return subprocess.check_output(self.command(*words), text=True).strip()

    @contextmanager
    def running(self, name, *words):
        with running(self.command(*words), self.volumes / f"{name}.log", os.environ) as program:
            try:
                yield program
            finally:
                print(program.output)
                # unshare's child is the first process of its PID namespace, and ends all others.
                for process in program.tree()[1:2]:
                    process.kill()


@contextmanager
def mounted(target, volumes):
    for name in ("tmp", "home"):
        (volumes / name).mkdir()
        (volumes / name).chmod(0o777)  # As an emptyDir is.
    container = buildah("from", "--pull-never", f"{os.environ['IMAGE_PREFIX']}-{target}")
    try:
        root = Path(buildah("mount", container))
        shutil.copy("/etc/hosts", root / "etc/hosts")  # The kubelet provides one.
        env = json.loads(buildah("inspect", container))["OCIv1"]["config"]["Env"]
        yield Image(root=root, volumes=volumes, env=env)
    finally:
        buildah("rm", container)


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    with mounted("slim", tmp_path_factory.mktemp("slim")) as image:
        yield image


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    with mounted("cpu", tmp_path_factory.mktemp("cpu")) as image:
        yield image


def try_get(url):
    with suppress(httpx.TransportError):
        return httpx.get(url)


def test_the_user_is_unknown_and_the_root_is_read_only_but_python_finds_a_name_and_a_home(slim):
    assert slim.run("sh", "-c", "id -u; id -G; whoami || true").split() == USER.split(":")
    assert "Read-only" in slim.run("sh", "-c", "touch /var/tmp/file 2>&1 || true")
    script = "import getpass, pathlib; print(getpass.getuser(), pathlib.Path.home())"
    assert slim.run("python", "-c", script) == "fma /home/fma"


def test_slim_runs_both_pod_programs(slim):
    ports = {name: unused_port() for name in ("PROBES_PORT", "SPI_PORT", "PROVIDER_PORT")}
    env = [f"{name}={port}" for name, port in ports.items()]
    env += ["POD_IP=127.0.0.1", "NVIDIA_VISIBLE_DEVICES=GPU-a", "PROVIDER_SECRET=/tmp"]
    with (
        slim.running("requester", *env, "fma", "requester"),
        slim.running("provider", *env, "fma", "provider"),
    ):
        stub = f"http://127.0.0.1:{ports['SPI_PORT']}/v1/dual-pods/accelerators"
        assert wait_for(lambda: try_get(stub)).json() == ["GPU-a"]
        wait_for(lambda: try_get(f"http://127.0.0.1:{ports['PROVIDER_PORT']}/fma/ready"))


def test_cpu_has_what_the_head_and_kuberay_need(cpu, slim):
    cpu.run("python", "-c", "import actors.app, k8s_bridge.bridge, k8s_bridge.uninstall")
    assert cpu.run("/bin/bash", "-lc", "command -v ray") == cpu.run("sh", "-c", "command -v ray")
    # Ray refuses a node with another release of Python. slim has the base's, as gpu does.
    assert cpu.run("python", "--version") == slim.run("python", "--version")


def test_cpu_has_no_cuda(cpu):
    patterns = ("libcudart*", "libcublas*", "libcudnn*", "libtorch_cuda*")
    assert [path for pattern in patterns for path in cpu.root.rglob(pattern)] == []


def test_cpu_serves_a_real_model_before_and_after_a_sleep(cpu):
    files = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(files, cpu.volumes / "tmp/smol")
    (cpu.volumes / "tmp/config.yaml").write_text("models: {smol: /tmp/smol}")
    serve = ["fma", "serve", "/tmp/config.yaml", "--port", "0", "--cpu-devices", "1"]
    with cpu.running("serve", "HF_HUB_OFFLINE=1", *serve) as server:
        server.expect("Try it")

        def answer():
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 16}
            response = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=300)
            assert response.status_code == 200, response.text
            return response.json()["choices"][0]["message"]["content"]

        first = answer()
        assert "Paris" in first
        assert "asleep" in cpu.run("fma", "sleep", "smol", "--url", server.url)
        assert answer() == first

        # This is how the check in kind sends its traffic.
        script = (ROOT / "testkit/kind/traffic.py").read_text()
        with cpu.running("traffic", "python", "-c", script, server.url, "none", "smol") as traffic:
            assert traffic.expect(r"(.*)\n")[1] == "ok"
