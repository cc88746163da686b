"""The commands that need no server, and those that find none."""

import io
import subprocess
import sys

import pytest
from rich.console import Console

from fma_ray import ports
from fma_ray.cli.main import main
from fma_ray.cli.progress import Progress
from fma_ray.status import Status
from tests.support.processes import FMA, environment


@pytest.fixture
def fma(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FMA_API_KEY", raising=False)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["fma", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_check_lists_the_models_and_notes_a_missing_folder(fma, tmp_path):
    (tmp_path / "c.yaml").write_text("models: {a: org/a, '[red]b': ./absent}")
    code, said = fma("check", "c.yaml")
    assert code == 0
    assert "OK, 2 models:\n  a: org/a (engine auto)\n  [red]b: ./absent" in said
    assert f"there is no folder {tmp_path}/absent" in said


@pytest.mark.parametrize("command", ["check", "serve", "doctor"])
def test_a_bad_config_is_one_line_and_exit_code_1(fma, tmp_path, command):
    (tmp_path / "c.yaml").write_text("models:\n  a:\n    model: m\n    preload: 2")
    expected = "c.yaml:4: models.a.preload: should be true or false (found '2')\n"
    assert fma(command, "c.yaml") == (1, expected)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--host", "0.0.0.0"], "Set FMA_API_KEY, or pass --insecure"),
        (["--address", "ray://127.0.0.1:1"], "takes `auto`, or the HOST:PORT"),
        (["--address", "127.0.0.1:1"], "No Ray answers at 127.0.0.1:1"),
    ],
)
def test_serve_refuses_before_it_starts_anything(tmp_path, options, said):
    command = [FMA, "serve", "org/a", "--port", "0", *options]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, said in done.stderr) == (1, True)


def test_without_a_server_a_client_command_says_where_it_looked(fma):
    url = ports.http_url("127.0.0.1", ports.free_port("127.0.0.1"))
    code, said = fma("status", "--url", url)
    assert (code, said.count("\n")) == (1, 1)
    assert f"No answer from {url}" in said


def test_doctor_fails_on_an_interpreter_that_lacks_vllm(fma, tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\n")
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "c.yaml").write_text("models: {a: m}\nengines: {vllm: {python: ./python}}")
    code, said = fma("doctor", "c.yaml")
    assert code == 1
    assert "fail ./python has no vLLM" in said
    assert "ok   Python 3." in said


def test_progress_shows_a_download_and_keeps_control_codes_off_the_terminal():
    download = {"model": "a", "done_bytes": 2**30, "total_bytes": 2**32}
    launcher = {"id": "l", "node": "n", "devices": [], "engines": [], "downloads": [download]}
    model = {"name": "a", "aliases": [], "state": "downloading", "waiting": 1, "error": "\x1b]0;x"}
    status = Status(ready=True, models=[model], launchers=[launcher], notes=[])
    console = Console(file=io.StringIO(), markup=False)
    with Progress(console) as progress:
        progress.show(status)
    assert "a: downloading [#####...............] 1.0 GiB of 4.0 GiB" in console.file.getvalue()
    assert "\x1b" not in console.file.getvalue()
