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
PIP = (sys.executable, "-m", "pip")
INSTALL = ("install", "--no-deps", "--no-compile")


def run(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, text=True, env=environment(PYTHONPATH=""))


def copy_of_the_source(directory):
    # Other tests write compiled files meanwhile, under names that soon disappear.
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")
    return shutil.copytree(ROOT, directory / "source", ignore=ignored)


def installed_files(site):
    return {file.relative_to(site) for name in PACKAGES for file in (site / name).rglob("*")}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    """Install fma-ray with only its declared dependencies. Return `fma`, its site and its files."""
    directory = tmp_path_factory.mktemp("wheel")
    source, venv = copy_of_the_source(directory), directory / "venv"
    run(sys.executable, "-m", "build", "--wheel", cwd=source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [*PIP, "--python", venv / "bin/python"]
    run(*pip, *INSTALL, *source.glob("dist/*.whl"))
    shutil.rmtree(source)
    site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    files = installed_files(site)
    [installed] = metadata.distributions(name="fma-ray", path=[str(site)])
    link_requirements(installed.requires, site)
    assert str(venv) in run(venv / "bin/python", "-Pc", "import actors; print(actors.__file__)")
    assert "fma-ray" not in subprocess.run([*pip, "check"], capture_output=True, text=True).stdout
    return venv / "bin/fma", site, files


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
        options = {"temperature": 0, "max_tokens": 10}
        response = client.chat.completions.create(model=SMOL, messages=question, **options)
        assert "Paris" in response.choices[0].message.content

        config = project / "config.yaml"
        config.write_text("models: {a: {model: none, engine: 'instant:InstantEngine'}}")
        run(fma, "apply", config, "--url", server.url, cwd=project)
        response = httpx.post(f"{server.url}/v1/completions", json={"model": "a"}, timeout=60)
        assert response.json()["model"] == "a"


def test_an_install_from_git_has_the_files_of_the_wheel(from_wheel, tmp_path):
    source, site = copy_of_the_source(tmp_path), tmp_path / "site"
    git = ("git", "-c", "user.name=t", "-c", "user.email=t@example.org")
    for words in (["init", "--quiet"], ["add", "."], ["commit", "-qm."]):
        run(*git, *words, cwd=source)
    run(*PIP, *INSTALL, "--target", site, f"git+{source.as_uri()}")
    assert Path("fma_ray/ui/static/index.html") in installed_files(site)
    assert installed_files(site) == from_wheel[2]
