"""Renders the Helm chart, and gives tests the result as data."""

from typing import Any

import yaml

from k8s_bridge.kube.objects import Object
from testkit.control_plane import CHART, render

EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


class Release:
    """The objects that the chart renders for some Helm options and values."""

    def __init__(self, *options: object, values: object = None) -> None:
        documents = yaml.load_all(render(*options, values=values), yaml.CSafeLoader)
        self.objects: list[Object] = [document for document in documents if document]
        self.spec: Object = self.one("RayService")["spec"]
        self.cluster: Object = self.spec["rayClusterConfig"]
        self.groups = groups_of(self.cluster)
        self.serve_config: Object = yaml.safe_load(self.spec["serveConfigV2"])
        [application] = self.serve_config["applications"]
        deployments = {each["name"]: each for each in application["deployments"]}
        self.order: Object = deployments["models"]["user_config"]

    def all(self, kind: str) -> dict[str, Object]:
        """Return the objects of a kind, by name."""
        return {obj["metadata"]["name"]: obj for obj in self.objects if obj["kind"] == kind}

    def one(self, kind: str, name: str | None = None) -> Object:
        """Return the only object of a kind or, with `name`, the only one with that name."""
        of_kind = (obj for obj in self.objects if obj["kind"] == kind)
        [found] = (obj for obj in of_kind if name in (None, obj["metadata"]["name"]))
        return found

    def pod(self, group: str) -> Object:
        """Return the Pod spec of a Ray group."""
        spec: Object = self.groups[group]["template"]["spec"]
        return spec

    def labels(self, group: str) -> dict[str, str]:
        """Return the labels of a Ray group's Pods, with the group's name as KubeRay adds it."""
        return {**self.groups[group]["template"]["metadata"]["labels"], "ray.io/group": group}

    def annotations(self, group: str) -> dict[str, str]:
        return dict(self.groups[group]["template"]["metadata"]["annotations"])

    def env(self, group: str) -> dict[str, Any]:
        """Return the variables of a group's Ray container, each as its `value` or `valueFrom`."""
        entries = self.pod(group)["containers"][0]["env"]
        return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in entries}


def groups_of(cluster: Object) -> dict[str, Object]:
    """Return a RayCluster spec's groups by name. KubeRay calls the head's `headgroup`."""
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"headgroup": cluster["headGroupSpec"], **workers}
