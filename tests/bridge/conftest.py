import logging

import pytest

from testkit.control_plane import control_plane
from testkit.dual_pods import namespace, platform


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture(scope="package")
def kuberay(plane):
    plane.define("ray.io", "RayCluster", "RayService")


@pytest.fixture
async def k(plane, tmp_path, caplog):
    """A namespace whose Pods' programs run in this process."""
    async with namespace(plane, tmp_path, inline=True) as space:
        yield space
    # The bridge retries whatever fails, which would hide a permission that it lacks, or a defect.
    records = caplog.get_records("setup") + caplog.get_records("call")
    assert [
        r.getMessage()
        for r in records
        if "cannot" in r.getMessage() and "forbidden" in r.getMessage()
    ] == []
    assert [r.getMessage() for r in records if r.exc_info and r.levelno >= logging.ERROR] == []


@pytest.fixture
async def fma(k, tmp_path):
    """With one node, whose launcher borrows its two GPUs."""
    async with platform(k, tmp_path) as running:
        running.node = await k.add_node()
        running.add_launcher(running.node)
        yield running
