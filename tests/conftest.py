"""Fixtures for all tests.

Only pytest is imported at the top, so that tests/gpu runs where Ray is not installed.
"""

import os

import pytest

# Two tests share the cores, so torch's idle threads must not spin for as long as they would.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")


@pytest.fixture(scope="session")
def model_directory():
    """Return a function that downloads a real model, once, and gives its directory."""
    from functools import cache

    from fma_ray.model_files import hub

    return cache(lambda name: hub.fetch(name, [], lambda *_: None))


@pytest.fixture
def sharing(monkeypatch):
    """Return the module of the instant engine that swaps weights, with its driver registered."""
    from fma_ray.engines import driver_registry
    from testkit.doubles import sharing
    from tests.scheduling.costs import assume_slow_starts

    assume_slow_starts(monkeypatch)
    monkeypatch.setitem(driver_registry.BUILT_IN, sharing.PATH, sharing.DRIVER)
    return sharing
