"""`fma serve` refuses bad options before it starts anything. tests/cluster runs it in full."""

import subprocess

import pytest

from fma_ray.keys import KeySettings
from fma_ray.state import directory, keys
from testkit.processes import FMA, environment


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--host", "0.0.0.0"], "Set FMA_API_KEY, or pass --insecure"),
        (["--watch"], "--watch needs a config file"),
        (["--address", "ray://127.0.0.1:1"], "takes `auto`, or the HOST:PORT"),
        (["--address", "127.0.0.1:1"], "No Ray answers at 127.0.0.1:1"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(options, expected):
    command = [FMA, "serve", "org/a", "--port", "0", *options]
    env = environment(HF_HUB_OFFLINE="1")
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert expected in done.stderr
    assert done.returncode == 1


@pytest.fixture
def serve(fma, tmp_path, monkeypatch):
    """Give a function that runs `fma serve` up to the start of Ray, and returns its output."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for variable in ("FMA_STATE_DIR", "FMA_ADMIN_KEY"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("fma_ray.cli.serve._run_until_stopped", lambda spec: print("Starting"))
    return lambda *options: fma("serve", "org/a", "--port", "0", *options).output


def add_key():
    key, stored = KeySettings(name="ana").generate()
    keys.add(directory.default_directory(["org/a"]), stored)
    return key


@pytest.mark.parametrize("variable", ["FMA_API_KEY", "FMA_ADMIN_KEY"])
def test_a_named_key_cannot_become_the_servers_own(serve, monkeypatch, variable):
    monkeypatch.setenv(variable, add_key())
    assert f"{variable} holds the named key 'ana'" in serve()


def test_a_second_server_does_not_serve_a_config_without_its_keys(serve):
    with directory.locked(directory.default_directory(["org/a"]), is_default=False):
        assert "Starting" in serve()
        add_key()
        assert "would not have its keys" in serve()
    assert "Starting" in serve()
