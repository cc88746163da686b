"""The images' install steps, in plain virtual environments. No image is built."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testkit.processes import ROOT, environment, running, spare_port, wait_for

pytestmark = pytest.mark.slow


def installed(folder, kind):
    """Do as the Dockerfile does, with only the files that it is sent. Return the environment."""
    source, venv = folder / "source", folder / "venv"
    source.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    borrows = kind == "cpu"  # Its dependencies are gigabytes, so pip finds them in ours.
    subprocess.run([sys.executable, "-m", "venv", venv, *["--without-pip"] * borrows], check=True)
    if borrows:
        site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env = environment(PYTHONPATH="", PATH=f"{venv}/bin:/usr/bin:/bin")
    stage = (source / "docker/Dockerfile").read_text().partition(f" AS {kind}\n")[2]
    step = re.search(r"cd /source && (.*)", stage)[1]
    assert step.endswith(kind)
    subprocess.run(step.split(), cwd=source, env=env, check=True)
    shutil.rmtree(source)
    return env


def answer(url):
    try:
        return httpx.get(url)
    except httpx.TransportError:
        return None


def test_the_slim_image_runs_both_pod_programs_with_nothing_large(tmp_path):
    env = installed(tmp_path, "slim")
    assert not list(tmp_path.glob("venv/lib/*/site-packages/ray"))
    ports = {name: str(spare_port()) for name in ("PROBES_PORT", "SPI_PORT", "PROVIDER_PORT")}
    env |= ports | {"POD_IP": "127.0.0.1", "NVIDIA_VISIBLE_DEVICES": "GPU-a"}
    env |= {"PROVIDER_SECRET": str(tmp_path)}
    with (
        running(["fma", "requester"], tmp_path / "requester.log", env, tmp_path),
        running(["fma", "provider"], tmp_path / "provider.log", env, tmp_path),
    ):
        stub = f"http://127.0.0.1:{ports['SPI_PORT']}/v1/dual-pods/accelerators"
        assert wait_for(lambda: answer(stub), 20).json() == ["GPU-a"]
        wait_for(lambda: answer(f"http://127.0.0.1:{ports['PROVIDER_PORT']}/fma/ready"), 20)


def test_the_cpu_image_has_the_application_and_the_bridge(tmp_path):
    env = installed(tmp_path, "cpu")
    script = "import actors.app, k8s_bridge.bridge; print(actors.app.__file__)"
    found = subprocess.check_output(["python", "-c", script], cwd=tmp_path, env=env, text=True)
    assert found.startswith(str(tmp_path))


def test_the_gpu_images_pins_suit_the_package_and_the_head():
    def pins(path):
        found = re.findall(r"^(\S+)==(\S+)", (ROOT / path).read_text(), re.M)
        return {canonicalize_name(name): version for name, version in found}

    gpu, head = pins("docker/constraints-gpu.txt"), pins("constraints.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for needed in map(Requirement, project["dependencies"] + extras["vllm"] + extras["kubernetes"]):
        assert gpu[canonicalize_name(needed.name)] in needed.specifier
    assert [name for name in ("ray", "pydantic", "msgspec") if gpu[name] != head[name]] == []
