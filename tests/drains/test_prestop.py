"""`fma prestop` ends well, whatever has become of its gateway."""

import socket
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from fma_ray.cli import prestop
from fma_ray.protocol.drain import DRAINED, SOCKET_VARIABLE


@pytest.fixture
def listener(monkeypatch):
    """Give a bound socket for the hook, which does not listen yet."""
    monkeypatch.setattr(prestop, "_RETRY_S", 0.01)
    with TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as bound:
        bound.bind(f"{directory}/socket")
        monkeypatch.setenv(SOCKET_VARIABLE, bound.getsockname())
        yield bound


def answer(listener, *lines):
    """Have one gateway after another send a line and die."""

    def serve():
        for line in lines:
            with listener.accept()[0] as connection:
                connection.recv(1000)
                connection.sendall(f"{line}\n".encode())
        listener.close()

    listener.listen()
    threading.Thread(target=serve, daemon=True).start()


def test_it_goes_on_with_the_gateway_that_replaces_a_dead_one(listener, capsys):
    answer(listener, "Waiting.", "Waiting.", DRAINED)
    prestop.run([])
    assert capsys.readouterr().out == f"Waiting.\n{DRAINED}\n"


def test_it_fails_if_no_gateway_comes_back(listener, monkeypatch):
    monkeypatch.setattr(prestop, "MID_DRAIN_TIMEOUT_S", 0.05)
    answer(listener, "Waiting.")
    with pytest.raises(SystemExit, match="lost during the drain"):
        prestop.run([])


def test_a_node_without_a_gateway_may_end(listener, monkeypatch, capsys):
    monkeypatch.setattr(prestop, "GATEWAY_TIMEOUT_S", 0.05)
    prestop.run([])
    assert "No gateway answers" in capsys.readouterr().out
    Path(listener.getsockname()).unlink()
    prestop.run([])
    assert "nothing to drain" in capsys.readouterr().out


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf", "soon"])
def test_a_bad_grace_period_is_refused(seconds, capsys):
    with pytest.raises(SystemExit):
        prestop.run([f"--grace-period={seconds}"])
    assert "is not a number of seconds" in capsys.readouterr().err


def test_it_needs_only_the_standard_library_and_names_the_command_for_other_nodes():
    root = Path(prestop.__file__).parents[2]
    command = [sys.executable, "-S", "-m", "fma_ray", "prestop"]  # -S hides the installed packages.
    ended = subprocess.run(command, env={}, cwd=root, capture_output=True, text=True, check=False)
    assert (ended.returncode, "use `fma drain NODE`" in ended.stderr) == (1, True)
