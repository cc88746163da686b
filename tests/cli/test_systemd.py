"""The systemd unit is valid, and stopping the service in its way lets responses finish."""

import shutil
import subprocess
from configparser import ConfigParser

import pytest

from fma_ray.controller.controller import WIND_DOWN_S
from fma_ray.units import parse_seconds
from testkit.processes import FMA, ROOT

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


def test_systemd_sends_sigterm_to_the_main_process_alone(service):
    """tests/cluster/test_stopping.py shows that a stream then finishes, and the exit code is 0."""
    assert (service["KillMode"], service.get("KillSignal", "SIGTERM")) == ("mixed", "SIGTERM")
