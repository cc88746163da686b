"""The kinds of object that the bridge reads or writes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    api: str
    plural: str
    namespaced: bool = True

    def path(self, namespace: str, name: str = "") -> str:
        root = "/api/v1" if self.api == "v1" else f"/apis/{self.api}"
        scope = f"/namespaces/{namespace}" if self.namespaced else ""
        return f"{root}{scope}/{self.plural}" + f"/{name}" * bool(name)


POD = Kind("v1", "pods")
NODE = Kind("v1", "nodes", namespaced=False)
SECRET = Kind("v1", "secrets")
CONFIG_MAP = Kind("v1", "configmaps")
POD_TEMPLATE = Kind("v1", "podtemplates")
EVENT = Kind("v1", "events")
LEASE = Kind("coordination.k8s.io/v1", "leases")
SERVER_CONFIG = Kind("fma.llm-d.ai/v1alpha1", "inferenceserverconfigs")
LAUNCHER_CONFIG = Kind("fma.llm-d.ai/v1alpha1", "launcherconfigs")
POPULATION_POLICY = Kind("fma.llm-d.ai/v1alpha1", "launcherpopulationpolicies")
RAY_CLUSTER = Kind("ray.io/v1", "rayclusters")
RAY_SERVICE = Kind("ray.io/v1", "rayservices")
ANY_POD = Kind("v1", "pods", namespaced=False)
RESOURCE_CLAIM = Kind("resource.k8s.io/v1", "resourceclaims")
RESOURCE_SLICE = Kind("resource.k8s.io/v1", "resourceslices", namespaced=False)
