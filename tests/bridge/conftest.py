import logging
import os
from pathlib import Path

import pytest

from tests.support.control_plane import control_plane
from tests.support.dual_pods import namespace, platform

ANY_SHAPE = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %(plural)s.ray.io}
spec:
  group: ray.io
  scope: Namespaced
  names: {kind: %(kind)s, plural: %(plural)s}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture(scope="package")
def kuberay(plane):
    """KubeRay's own CRDs, where they have been supplied; and otherwise ones that take anything."""
    folder = Path(os.environ.get("FMA_TEST_KUBERAY_CRDS", "/absent"))
    if folder.is_dir():
        plane.kubectl("create", "-f", str(folder))
    else:
        for kind in ("RayCluster", "RayService"):
            plane.kubectl(
                "create", "-f", "-", text=ANY_SHAPE % {"kind": kind, "plural": f"{kind.lower()}s"}
            )
    plane.kubectl("wait", "--for=condition=Established", "crd", "--all")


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
