"""The custom resources: configs become models, statuses are kept, and worker groups are sized."""

from collections.abc import Callable, Collection, Mapping

from k8s_bridge import kinds, objects
from k8s_bridge.api import Api
from k8s_bridge.cache import Cache
from k8s_bridge.kinds import Kind
from k8s_bridge.objects import Object, at
from k8s_bridge.rules import configs, nodes
from k8s_bridge.rules.facts import Facts
from k8s_bridge.rules.steps import Decision, Patch, Step

_WITH_STATUS = (kinds.SERVER_CONFIG, kinds.LAUNCHER_CONFIG, kinds.POPULATION_POLICY)


class Resources:
    """`changed` is told whether the models may have. `cluster` is our RayCluster, if any."""

    def __init__(
        self,
        api: Api,
        facts: Facts,
        pods: Mapping[str, Object],
        cluster: str | None,
        changed: Callable[[bool], None],
    ) -> None:
        self._facts, self._pods, self._cluster = facts, pods, cluster
        self._launchers: dict[str, configs.Launcher] = {}
        self.caches = {
            kind: Cache(api, kind, lambda old, new: changed(at(old, "spec") != at(new, "spec")))
            for kind in _WITH_STATUS
        }
        for kind in (kinds.RAY_CLUSTER, kinds.RAY_SERVICE) if cluster else ():
            self.caches[kind] = Cache(api, kind, lambda old, new: changed(False))

    def read_configs(self, taken: Collection[str]) -> None:
        found, engine = self._items(kinds.LAUNCHER_CONFIG), self._facts.settings.engine
        self._launchers = {name: configs.launcher(config) for name, config in found.items()}
        self._facts.configs = {
            name: configs.parse(config, self._launchers, engine, taken)
            for name, config in self._items(kinds.SERVER_CONFIG).items()
        }

    def service_says(self, which: str) -> str | None:
        """The active or pending RayCluster of the RayService that owns ours, if one does."""
        ours = self._items(kinds.RAY_CLUSTER).get(self._cluster or "")
        for owner in objects.each(ours, "metadata", "ownerReferences"):
            service = self._items(kinds.RAY_SERVICE).get(owner["name"])
            if service and objects.uid(service) == owner["uid"]:
                return at(service, "status", which, "rayClusterName") or None
        return None

    def decide(self, kind: Kind) -> Decision:
        steps: list[Step] = []
        # The next cluster too, so that its launchers are up by the time it gets the Lease.
        sized = (self._cluster, self.service_says("pendingServiceStatus"))
        for name, thing in self._items(kind).items():
            if kind in _WITH_STATUS:
                steps += self._status(kind, thing)
            elif kind is kinds.RAY_CLUSTER and name in sized:
                steps += nodes.size_groups(thing, self._facts.nodes, self._pods.values())
        return Decision(steps)

    def _status(self, kind: Kind, thing: Object) -> list[Step]:
        name, facts = objects.name(thing), self._facts
        if kind is kinds.SERVER_CONFIG:
            errors = facts.configs[name].errors
        elif kind is kinds.LAUNCHER_CONFIG:
            errors = self._launchers[name].errors
        else:
            staffed = {gpu.node for gpu in facts.snapshot.gpus.values()}
            errors = nodes.policy_errors(thing, facts.nodes.values(), staffed, self._launchers)
        status = {"errors": errors or None, "observedGeneration": thing["metadata"]["generation"]}
        current = all(at(thing, "status", key) == value for key, value in status.items())
        return [] if current else [Patch(kind, name, {"status": status}, status=True)]

    def _items(self, kind: Kind) -> Mapping[str, Object]:
        return self.caches[kind].items if kind in self.caches else {}
