"""The systemd unit is valid, and stopping the service in its way lets responses finish."""

import os
import shutil
import signal
import subprocess
from configparser import ConfigParser

import httpx
import pytest

from fma_ray.controller.controller import WIND_DOWN_S
from fma_ray.units import parse_seconds
from testkit.processes import FMA, ROOT, alive, serving
from testkit.stack import instant

UNIT = ROOT / "configs/systemd/fma-ray.service"


@pytest.fixture
def service():
    parser = ConfigParser(interpolation=None)
    parser.read(UNIT)
    return parser["Service"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    (tmp_path / UNIT.name).write_text(UNIT.read_text().replace("/opt/fma-ray/bin/fma", str(FMA)))
    command = ["systemd-analyze", "verify", tmp_path / UNIT.name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert UNIT.name not in done.stderr  # A warning names the unit, but does not fail the command.
    assert done.returncode == 0, done.stderr


def test_systemd_waits_for_the_drain_and_the_clean_up(service):
    assert parse_seconds(service["TimeoutStopSec"]) >= WIND_DOWN_S + 60


@pytest.mark.slow
def test_the_units_signals_let_a_stream_finish(service, tmp_path):
    """The test sends the signals that systemd would, as systemd.kill(5) describes them."""
    body = {"model": "a", "stream": True, "hold": str(tmp_path / "go")}
    with (
        serving(tmp_path, {"models": {"a": instant()}}, "--cpu-devices", "1") as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=90) as response,
    ):
        main_process, *children = server.tree()
        signalled = [main_process]
        if service.get("KillMode") != "mixed":
            signalled += filter(alive, children)
        for process in signalled:
            os.kill(process.pid, signal.Signals[service.get("KillSignal", "SIGTERM")])
        server.expect("Requests still to finish: 1", 60)
        (tmp_path / "go").touch()
        assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(90) == 0  # systemd counts any other code as a failure.
