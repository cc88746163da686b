"""Reconciles the custom resources of llm-d and KubeRay.

It turns InferenceServerConfigs into models, writes the status of llm-d's three kinds, and sizes the
RayCluster's borrowed worker groups.
"""

from collections.abc import Callable, Collection, Mapping

from k8s_bridge import names
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import ApiClient
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object, at
from k8s_bridge.rules import configs, nodes
from k8s_bridge.rules.cluster_view import ClusterView
from k8s_bridge.rules.steps import Decision, PatchObject, Step

_LLM_D_KINDS = (kinds.SERVER_CONFIG, kinds.LAUNCHER_CONFIG, kinds.POPULATION_POLICY)


class ResourceReconciler:
    """Watches the custom resources, and decides about all the objects of one kind at a time.

    KubeRay's kinds are watched only if `cluster` names our RayCluster. `on_change` is called for
    each change, with whether it may have changed the models.
    """

    def __init__(
        self,
        api: ApiClient,
        view: ClusterView,
        pods: Mapping[str, Object],
        *,
        cluster: str | None,
        on_change: Callable[[bool], None],
    ) -> None:
        self._view = view
        self._pods = pods
        self._cluster = cluster
        self.cluster_is_deleted = False  # Its Pods run on for as long as they drain.
        self._launcher_configs: dict[str, configs.ParsedLauncherConfig] = {}

        def on_llm_d_object(old: Object | None, new: Object | None) -> None:
            on_change(_what_is_parsed(old) != _what_is_parsed(new))

        def on_ray_cluster(old: Object | None, new: Object | None) -> None:
            if objects.name(new or old or {}) == cluster:
                self.cluster_is_deleted |= new is None or objects.is_terminating(new)
            on_change(False)

        self.informers = {kind: Informer(api, kind, on_llm_d_object) for kind in _LLM_D_KINDS}
        if cluster:
            self.informers |= {
                kinds.RAY_CLUSTER: Informer(api, kinds.RAY_CLUSTER, on_ray_cluster),
                kinds.RAY_SERVICE: Informer(api, kinds.RAY_SERVICE, lambda *_: on_change(False)),
            }

    @property
    def active_cluster(self) -> str | None:
        """The RayCluster that has the traffic of the RayService that owns ours, if one does."""
        return at(self._ray_service(), "status", "activeServiceStatus", "rayClusterName") or None

    def parse_configs(self, taken_names: Collection[str]) -> None:
        """Parse every InferenceServerConfig into the view. None may use one of `taken_names`."""
        self._launcher_configs = {
            name: configs.parse_launcher_config(config)
            for name, config in self._items(kinds.LAUNCHER_CONFIG).items()
        }
        engine = self._view.settings.engine
        # Of several models with the same alias, adapter or preset, the first gets that name.
        oldest_first = sorted(self._items(kinds.SERVER_CONFIG).values(), key=_age_and_name)
        self._view.configs = {
            objects.name(config): configs.parse(config, self._launcher_configs, engine, taken_names)
            for config in oldest_first
        }

    def decide(self, kind: Kind) -> Decision:
        """Return the patches that the objects of `kind` need."""
        # The pending cluster is sized too, so that its launchers are up when it gets the Lease.
        pending = at(self._ray_service(), "status", "pendingServiceStatus", "rayClusterName")
        patches: list[Step] = []
        for name, obj in self._items(kind).items():
            if kind in _LLM_D_KINDS:
                patches += self._patch_status(kind, obj)
            elif kind is kinds.RAY_CLUSTER and name in (self._cluster, pending):
                patches += nodes.size_borrowed_groups(obj, self._view.nodes, self._pods.values())
        return Decision(patches)

    def _patch_status(self, kind: Kind, obj: Object) -> list[Step]:
        status = {
            "errors": self._errors(kind, obj) or None,
            "observedGeneration": obj["metadata"]["generation"],
        }
        if all(at(obj, "status", key) == value for key, value in status.items()):
            return []
        body = {"status": status}
        return [PatchObject(kind=kind, name=objects.name(obj), body=body, status=True)]

    def _errors(self, kind: Kind, obj: Object) -> list[str]:
        if kind is kinds.SERVER_CONFIG:
            return self._view.configs[objects.name(obj)].errors
        if kind is kinds.LAUNCHER_CONFIG:
            return self._launcher_configs[objects.name(obj)].errors
        return nodes.population_policy_errors(
            obj,
            self._view.nodes.values(),
            nodes_with_launcher={gpu.node for gpu in self._view.observed.gpus.values()},
            launcher_configs=self._launcher_configs,
        )

    def _ray_service(self) -> Object | None:
        """Return the RayService that owns our RayCluster, if there is one."""
        cluster = self._items(kinds.RAY_CLUSTER).get(self._cluster or "")
        for owner in objects.list_at(cluster, "metadata", "ownerReferences"):
            service = self._items(kinds.RAY_SERVICE).get(owner["name"])
            if service and objects.uid(service) == owner["uid"]:
                return service
        return None

    def _items(self, kind: Kind) -> Mapping[str, Object]:
        return self.informers[kind].items if kind in self.informers else {}


def _what_is_parsed(obj: Object | None) -> object:
    return at(obj, "spec"), at(obj, "metadata", "annotations", names.MODEL_CONFIG)


def _age_and_name(obj: Object) -> tuple[str, str]:
    return obj["metadata"]["creationTimestamp"], objects.name(obj)
