"""Fixtures for the tests that run the real vLLM."""

import pytest

from testkit.processes import VLLM_PYTHON


@pytest.fixture(scope="session")
def vllm_python():
    """The interpreter that has vLLM's CPU build."""
    assert VLLM_PYTHON.exists(), "Run `make install-vllm` first."
    return str(VLLM_PYTHON)
