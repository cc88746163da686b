"""Fixtures for the bridge's tests, which share one real control plane."""

import gc
import logging

import pytest

from k8s_bridge.kube import lease
from k8s_bridge.kube.api import ApiClient
from testkit.control_plane import control_plane
from testkit.dual_pods.namespace import namespace
from testkit.dual_pods.servers import in_process_server


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    gc.collect()  # An earlier test's failed task logs its error only when it is collected.
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture(scope="package")
def kuberay(plane):
    """Install KubeRay's CRDs. No operator acts on them."""
    plane.install_crds("ray.io", "RayCluster", "RayService")


@pytest.fixture
async def kube(plane, tmp_path, caplog, monkeypatch):
    """A new namespace, whose Pods' programs run in this process."""
    # If the API server stalls, a call waits for it.
    monkeypatch.setattr(lease, "_CALL_TIMEOUT_S", 600)
    monkeypatch.setitem(ApiClient.call.__kwdefaults__, "timeout_s", 600)
    caplog.clear()
    async with namespace(plane, tmp_path, inline=True) as space:
        yield space
    # The bridge retries whatever fails, which would hide a missing permission or a defect.
    records = caplog.get_records("setup") + caplog.get_records("call")
    messages = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
    assert [text for text in messages if "cannot" in text and "forbidden" in text] == []
    assert [r.getMessage() for r in records if r.exc_info and r.levelno >= logging.ERROR] == []


@pytest.fixture
async def node(kube):
    """The name of a node with two GPUs."""
    return await kube.add_node()


@pytest.fixture
async def fma(kube, node, tmp_path):
    """A server with one launcher, which borrows the GPUs of `node`."""
    async with in_process_server(kube, tmp_path) as server:
        server.add_launcher(node)
        yield server
