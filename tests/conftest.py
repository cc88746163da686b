"""Fixtures for all tests.

Only pytest is imported at the top, so that tests/gpu runs where Ray is not installed.
"""

import pytest


@pytest.fixture(scope="session")
def model_directory():
    """Return a function that downloads a real model, once, and gives its directory."""
    from functools import cache

    from fma_ray.model_files import hub

    return cache(lambda name: hub.fetch(name, [], lambda *_: None))
