"""Fixtures for the tests that run real engines."""

import gc

import pytest

from testkit.processes import VLLM_PYTHON


@pytest.fixture(autouse=True)
def _unfreeze_the_heap():
    """Undo `gc.freeze`, which a torch engine calls, so that a test's models can be freed."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def vllm_python():
    """The interpreter that has vLLM's CPU build."""
    assert VLLM_PYTHON.exists(), "Run `make install-vllm` first."
    return str(VLLM_PYTHON)
