"""The kinds of Kubernetes object that the bridge reads or writes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    """Where the API server serves one kind of object."""

    api_version: str
    plural: str
    namespaced: bool = True

    def path(self, namespace: str, name: str = "") -> str:
        """Return the URL path of the named object, or without a name, of the collection."""
        root = "/api/v1" if self.api_version == "v1" else f"/apis/{self.api_version}"
        scope = f"/namespaces/{namespace}" if self.namespaced else ""
        collection = f"{root}{scope}/{self.plural}"
        return f"{collection}/{name}" if name else collection


POD = Kind("v1", "pods")
POD_IN_ANY_NAMESPACE = Kind("v1", "pods", namespaced=False)
NODE = Kind("v1", "nodes", namespaced=False)
SECRET = Kind("v1", "secrets")
CONFIG_MAP = Kind("v1", "configmaps")
POD_TEMPLATE = Kind("v1", "podtemplates")
EVENT = Kind("v1", "events")
LEASE = Kind("coordination.k8s.io/v1", "leases")

# llm-d's custom resources.
SERVER_CONFIG = Kind("fma.llm-d.ai/v1alpha1", "inferenceserverconfigs")
LAUNCHER_CONFIG = Kind("fma.llm-d.ai/v1alpha1", "launcherconfigs")
POPULATION_POLICY = Kind("fma.llm-d.ai/v1alpha1", "launcherpopulationpolicies")

# KubeRay's custom resources.
RAY_CLUSTER = Kind("ray.io/v1", "rayclusters")
RAY_SERVICE = Kind("ray.io/v1", "rayservices")

# Dynamic Resource Allocation (DRA).
RESOURCE_CLAIM = Kind("resource.k8s.io/v1", "resourceclaims")
RESOURCE_SLICE = Kind("resource.k8s.io/v1", "resourceslices", namespaced=False)
