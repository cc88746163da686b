"""What the chart renders, as data."""

import yaml

from testkit.control_plane import CHART, render

EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))


class Release:
    def __init__(self, *options, values=None):
        self.objects = list(filter(None, yaml.safe_load_all(render(*options, values=values))))
        self.spec = self.one("RayService")["spec"]
        self.cluster = self.spec["rayClusterConfig"]
        self.groups = groups_of(self.cluster)
        self.serve_config = yaml.safe_load(self.spec["serveConfigV2"])
        [application] = self.serve_config["applications"]
        self.order = application["deployments"][1]["user_config"]

    def one(self, kind, name=None):
        alike = (thing for thing in self.objects if thing["kind"] == kind)
        [found] = (thing for thing in alike if name in (None, thing["metadata"]["name"]))
        return found

    def pod(self, group):
        return self.groups[group]["template"]["spec"]

    def env(self, group):
        entries = self.pod(group)["containers"][0]["env"]
        return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in entries}


def groups_of(cluster):
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"headgroup": cluster["headGroupSpec"], **workers}
