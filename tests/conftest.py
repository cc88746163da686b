"""Imports nothing at the top but pytest, so that tests/gpu runs where Ray is not installed."""

import pytest


@pytest.fixture(scope="session")
def model_folder():
    """Download a real model, once, and give its folder."""
    from functools import cache

    from fma_ray.model_files import hub

    return cache(lambda name: hub.fetch(name, [], lambda *_: None))
