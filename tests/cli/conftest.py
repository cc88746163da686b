"""Runs the `fma` command inside the test's own process."""

import sys
from typing import NamedTuple

import pytest

from fma_ray import devices
from fma_ray.__main__ import main
from testkit.doubles.nvml import pynvml
from testkit.timing import long_timeouts  # noqa: F401


class CommandResult(NamedTuple):
    code: int
    output: str  # Its standard output, and then its standard error.


@pytest.fixture
def fma(monkeypatch, capsys, tmp_path):
    """Give a function that runs a command in `tmp_path`, with the model hub offline."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FMA_API_KEY", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fma", *arguments])
        with pytest.raises(SystemExit) as exited:
            main()
        return CommandResult(code=exited.value.code, output="".join(capsys.readouterr()))

    return run


@pytest.fixture
def two_gpus(monkeypatch):
    """Make this machine appear to have two GPUs of 24 GiB."""
    monkeypatch.setattr(devices, "pynvml", pynvml)
    monkeypatch.setattr(devices, "_initialised", False)
