"""The GPU on which these tests run."""

import pytest

from fma_ray import devices
from fma_ray.errors import FmaError


@pytest.fixture
def gpu():
    try:
        return devices.find_gpus(["0"])[0]
    except FmaError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")
