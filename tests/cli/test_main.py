"""The entry point lists every command, imports only what one needs, and reports errors briefly."""

import importlib.metadata
import re
import subprocess
import sys

import pytest

from fma_ray import ports
from fma_ray.cli.main import COMMAND_NAMES
from testkit.processes import environment, unused_port

SERVER_MODULES = [
    "ray",
    "torch",
    "pynvml",
    "dateutil",
    "actors",
    "k8s_bridge",
    "fma_ray.config",
    "fma_ray.controller",
    "fma_ray.launcher",
    "fma_ray.scheduling",
    "fma_ray.simulation",
]
ABSENT_FROM_THE_SLIM_IMAGE = ["typer", "rich", "pydantic", "httpx", "yaml", "ray", "torch"]
RUN_FMA = "import runpy; runpy.run_module('fma_ray', run_name='__main__')"


def run_without(modules, script, *arguments, **env):
    """Run `script` in a new interpreter, in which importing any of `modules` fails."""
    block = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    command = [sys.executable, "-c", f"{block}; {script}", *arguments]
    return subprocess.run(
        command, env=environment(**env), capture_output=True, text=True, timeout=60
    )


def test_version(fma):
    assert fma("--version") == (0, f"fma-ray {importlib.metadata.version('fma-ray')}\n")


def test_the_help_lists_every_command(fma):
    code, output = fma("--help")
    assert code == 0
    assert [name for name in COMMAND_NAMES if not re.search(rf"(?m)^\W+{name} ", output)] == []


def test_an_unknown_command_is_a_usage_error(fma):
    code, output = fma("statsu")
    assert code == 2
    assert "No such command 'statsu'" in output


@pytest.mark.parametrize("command", ["check", "serve", "doctor", "apply", "simulate"])
def test_a_bad_config_is_one_line_and_exit_code_1(fma, tmp_path, command):
    (tmp_path / "c.yaml").write_text("models:\n  a:\n    model: m\n    preload: 2")
    expected = "c.yaml:4: models.a.preload: should be true or false (found '2')\n"
    assert fma(command, "c.yaml") == (1, expected)


@pytest.mark.parametrize("command", ["status", "events", "logs a", "wake a", "sleep a", "stop a"])
def test_a_client_command_loads_no_server_code_and_says_where_it_looked(command):
    url = ports.http_url("127.0.0.1", unused_port())
    done = run_without(SERVER_MODULES, RUN_FMA, *command.split(), "--url", url)
    assert done.stderr.startswith(f"No answer from {url}"), done.stderr
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize(
    "script", [RUN_FMA, "import fma_ray; fma_ray.Client()"], ids=["--version", "Client"]
)
def test_the_version_and_the_python_client_load_no_server_code(script):
    done = run_without(SERVER_MODULES, script, "--version")
    assert done.returncode == 0, done.stderr


def test_a_command_that_needs_a_blocked_module_fails():
    """This shows that the tests above would notice such an import."""
    assert "ModuleNotFoundError" in run_without(SERVER_MODULES, RUN_FMA, "check", "m").stderr


@pytest.mark.parametrize(
    ("program", "port_variable"), [("requester", "PROBES_PORT"), ("provider", "PROVIDER_PORT")]
)
def test_a_pod_program_and_its_help_need_only_what_the_slim_image_has(program, port_variable):
    helped = run_without(ABSENT_FROM_THE_SLIM_IMAGE, RUN_FMA, program, "--help")
    assert helped.returncode == 0, helped.stderr
    assert helped.stdout.startswith(f"usage: fma {program}")
    assert port_variable in helped.stdout
    # A bad port ends the program after it has imported everything.
    started = run_without(ABSENT_FROM_THE_SLIM_IMAGE, RUN_FMA, program, **{port_variable: "x"})
    assert started.stderr.startswith(port_variable), started.stderr
