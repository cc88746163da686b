"""The GPU on which these tests run, and their models."""

import subprocess
import sys
from pathlib import Path

import pytest

from fma_ray import devices
from fma_ray.errors import FmaError
from tests.gpu import forked_code


@pytest.fixture
def gpu():
    try:
        return devices.find_gpus(["0"])[0]
    except FmaError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")


@pytest.fixture
def save_model(tmp_path):
    """Return a function that saves a Llama, which is large for a GPU, and gives its path."""

    def save(on_gpu):
        directory = str(tmp_path / "weights")
        if on_gpu:  # It is made on the GPU, which this process must not touch.
            script = f"import tests.gpu.forked_code as code; code.save_model({directory!r}, True)"
            subprocess.run(
                [sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True
            )
        else:
            forked_code.save_model(directory, large=False)
        return directory

    return save
