"""The control plane that the chart's tests share."""

import pytest

from testkit.control_plane import CHART, control_plane

CRDS = {
    "ray.io": ("RayCluster", "RayService"),
    "monitoring.coreos.com": ("PodMonitor", "PrometheusRule"),
}
RUNTIME_CLASS = (
    "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: a}"
)


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes"), bare=True, crds=CRDS) as running:
        running.kubectl("create", "-f", str(CHART / "crds"), "-f", "-", stdin=RUNTIME_CLASS)
        yield running
