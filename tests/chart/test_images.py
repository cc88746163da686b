"""Runs the Dockerfile's install steps in virtual environments, without building any image."""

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

from testkit.distributions import link_requirements
from testkit.processes import ROOT, environment, running, unused_port, wait_for

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IMPORT_THE_HEAD = """
import importlib.util
import actors.app, k8s_bridge.bridge, k8s_bridge.uninstall

assert not importlib.util.find_spec("pytest"), "The development environment is visible."
print(actors.app.__file__)
"""


def requirements_of(image):
    """Return the project's dependencies, with the extras that install.sh names for an image."""
    script = (ROOT / "docker/install.sh").read_text()
    extras = re.search(rf" {image}\) .* '\.\[(.*)\]'", script)[1].split(",")
    optional = PROJECT["optional-dependencies"]
    return PROJECT["dependencies"] + [each for extra in extras for each in optional[extra]]


def run_install_step(directory, image):
    """Install into `directory`/venv from the files that Docker gets. Return its variables."""
    source = directory / "source"
    source.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, source / name)
    _, _, stage = (source / "docker/Dockerfile").read_text().partition(f" AS {image}\n")
    command = re.search(r"cd /source && (.*)", stage)[1]
    assert command.endswith(image)
    env = environment(PYTHONPATH="", PATH=f"{directory}/venv/bin:/usr/bin:/bin")
    subprocess.run(command.split(), cwd=source, env=env, check=True)
    shutil.rmtree(source)
    return env


def make_venv(directory, linked_requirements=()):
    """Make a venv that has pip and these requirements, linked from ours rather than downloaded."""
    venv = directory / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # The links are outside the venv, so that its pip can never uninstall anything through them.
    links = directory / "links"
    links.mkdir()
    link_requirements(["pip", *linked_requirements], links)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (site_packages / "links.pth").write_text(str(links))


def try_get(url):
    try:
        return httpx.get(url)
    except httpx.TransportError:
        return None


def test_the_slim_image_runs_both_pod_programs_with_nothing_large(tmp_path):
    make_venv(tmp_path)
    env = run_install_step(tmp_path, "slim")
    assert not list(tmp_path.glob("venv/lib/*/site-packages/ray"))
    ports = {name: str(unused_port()) for name in ("PROBES_PORT", "SPI_PORT", "PROVIDER_PORT")}
    env |= ports | {"POD_IP": "127.0.0.1", "NVIDIA_VISIBLE_DEVICES": "GPU-a"}
    env |= {"PROVIDER_SECRET": str(tmp_path)}
    with (
        running(["fma", "requester"], tmp_path / "requester.log", env, tmp_path),
        running(["fma", "provider"], tmp_path / "provider.log", env, tmp_path),
    ):
        stub = f"http://127.0.0.1:{ports['SPI_PORT']}/v1/dual-pods/accelerators"
        assert wait_for(lambda: try_get(stub), 20).json() == ["GPU-a"]
        wait_for(lambda: try_get(f"http://127.0.0.1:{ports['PROVIDER_PORT']}/fma/ready"), 20)


def test_the_cpu_image_has_the_application_and_the_bridge(tmp_path):
    make_venv(tmp_path, requirements_of("cpu"))  # These would be gigabytes to download.
    env = run_install_step(tmp_path, "cpu")
    command = ["python", "-c", IMPORT_THE_HEAD]
    found = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert found.startswith(str(tmp_path))


def test_the_gpu_images_pins_suit_the_package_and_the_head():
    def pins(path):
        found = re.findall(r"^(\S+)==(\S+)", (ROOT / path).read_text(), re.M)
        return {canonicalize_name(name): version for name, version in found}

    gpu = pins("docker/constraints-gpu.txt")
    head = pins("constraints.txt")
    for needed in map(Requirement, requirements_of("gpu")):
        assert gpu[canonicalize_name(needed.name)] in needed.specifier
    assert [name for name in ("ray", "pydantic", "msgspec") if gpu[name] != head[name]] == []
