"""The package as users get it: installed outside the checkout, and run from their own directory."""

import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import httpx
import openai
import pytest

from testkit.distributions import link_requirements
from testkit.doubles import instant
from testkit.processes import ROOT, SMOL, environment, running

pytestmark = pytest.mark.slow

PACKAGES = ("fma_ray", "actors", "k8s_bridge")


def run(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, text=True, env=environment(PYTHONPATH=""))


def as_wheel(source):
    run(sys.executable, "-m", "build", "--wheel", cwd=source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qm.", cwd=source)
    return f"git+{source.as_uri()}"


def install(package, tmp_path):
    """Install fma-ray, with only its declared dependencies. Return `fma` and site-packages."""
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info")
    )
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-deps", package(source))
    shutil.rmtree(source)
    site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    [installed] = metadata.distributions(name="fma-ray", path=[str(site)])
    link_requirements(installed.requires, site)
    assert str(venv) in run(venv / "bin/python", "-Pc", "import actors; print(actors.__file__)")
    assert "fma-ray" not in subprocess.run([*pip, "check"], capture_output=True, text=True).stdout
    return venv / "bin/fma", site


def installed_files(site):
    return {file.relative_to(site) for name in PACKAGES for file in (site / name).rglob("*")}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    fma, site = install(as_wheel, tmp_path_factory.mktemp("wheel"))
    return fma, site, installed_files(site)


def test_a_wheel_serves_a_real_model_and_an_engine_that_is_installed_beside_it(
    from_wheel, tmp_path
):
    fma, site, _ = from_wheel
    shutil.copy(instant.__file__, site)
    project = tmp_path / "project"
    project.mkdir()
    (project / "actors.py").write_text("raise ImportError('the wrong actors')")
    command = [fma, "serve", SMOL, "--port", "0", "--cpu-devices", "1"]
    with running(command, tmp_path / "log", environment(PYTHONPATH=""), project) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        response = client.chat.completions.create(model=SMOL, messages=question, temperature=0)
        assert "Paris" in response.choices[0].message.content

        config = project / "config.yaml"
        config.write_text("models: {a: {model: none, engine: 'instant:InstantEngine'}}")
        run(fma, "apply", config, "--url", server.url, cwd=project)
        response = httpx.post(f"{server.url}/v1/completions", json={"model": "a"}, timeout=60)
        assert response.json()["model"] == "a"


def test_an_install_from_git_has_the_files_of_the_wheel(from_wheel, tmp_path):
    _, site = install(as_git_url, tmp_path)
    assert Path("fma_ray/ui/static/index.html") in installed_files(site)
    assert installed_files(site) == from_wheel[2]
