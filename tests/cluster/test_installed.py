"""The package as users get it: installed outside the checkout, and run from their own folder."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import openai
import pytest

from testkit.processes import ROOT, SMOL, environment, running

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_it_serves_from_a_folder_that_has_its_own_actors_py(tmp_path, package):
    source, venv, project = (tmp_path / name for name in ("source", "venv", "project"))
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info")
    )
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-deps", package(source))
    shutil.rmtree(source)
    # The dependencies are gigabytes, so they are borrowed. Our editable install is not: it is
    # a .pth file itself, and those do not nest.
    site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(venv) in run(venv / "bin/python", "-Pc", "import actors; print(actors.__file__)")
    complaints = subprocess.run([venv / "bin/pip", "check"], capture_output=True, text=True).stdout
    assert "fma-ray" not in complaints

    project.mkdir()
    (project / "actors.py").write_text("raise ImportError('the wrong actors')")
    command = [venv / "bin/fma", "serve", SMOL, "--port", "0", "--cpu-devices", "1"]
    with running(command, tmp_path / "log", environment(PYTHONPATH=""), project) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model=SMOL, messages=question, temperature=0)
        assert "Paris" in reply.choices[0].message.content
