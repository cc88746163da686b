"""The operator's view of one namespace, and its way of writing to it."""

import asyncio
import copy
from collections.abc import Mapping
from typing import Any

from fma_ray.units import parse_quantity
from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.informer import Informer
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object

SERVICE = Kind("v1", "services")
JOB = Kind("batch/v1", "jobs")
ROLE = Kind("rbac.authorization.k8s.io/v1", "roles")
ROLE_BINDING = Kind("rbac.authorization.k8s.io/v1", "rolebindings")
ENDPOINT_SLICE = Kind("discovery.k8s.io/v1", "endpointslices")
_WATCHED = (
    *(kinds.RAY_SERVICE, kinds.RAY_CLUSTER, kinds.POD, kinds.SECRET),
    *(SERVICE, JOB, ROLE, ROLE_BINDING, ENDPOINT_SLICE),
)
_MANAGER = {"fieldManager": "kuberay-operator"}  # ray-operator/main.go:46,268
_STRING_MAPS = ("labels", "annotations", "nodeSelector")


class Client:
    """Reads from a cache, and writes whole objects, as controller-runtime's client does."""

    def __init__(self, api: ApiClient) -> None:
        self.changed = asyncio.Event()
        self.informers = {
            kind: Informer(api, kind, lambda _old, _new: self.changed.set()) for kind in _WATCHED
        }
        self._api = api

    def get(self, kind: Kind, name: str | None) -> Object | None:
        return copy.deepcopy(self.informers[kind].items.get(name or ""))

    def select(self, kind: Kind, labels: Mapping[str, str]) -> list[Object]:
        """Return the objects that have these labels, in the order of their names."""
        items = sorted(self.informers[kind].items.items())
        return [copy.deepcopy(o) for _, o in items if labels.items() <= objects.labels(o).items()]

    async def create(self, kind: Kind, obj: Object) -> Object:
        return await self._write("POST", kind, "", obj)

    async def create_if_missing(self, kind: Kind, obj: Object) -> None:
        if not self.get(kind, objects.name(obj)):
            await self.create(kind, obj)

    async def update(self, kind: Kind, obj: Object) -> Object:
        return await self._write("PUT", kind, objects.name(obj), obj)

    async def update_status(self, kind: Kind, obj: Object, status: Object) -> None:
        """Write the status, if it has changed."""
        if status != obj.get("status"):
            await self._write("PUT", kind, f"{objects.name(obj)}/status", obj | {"status": status})

    async def delete(self, kind: Kind, obj: Object) -> None:
        if objects.is_terminating(obj):
            return
        try:
            await self._api.call(
                "DELETE", kind, objects.name(obj), {"propagationPolicy": "Background"}
            )
        except ApiError as error:
            if error.status != 404:
                raise

    async def _write(self, method: str, kind: Kind, name: str, obj: Object) -> Object:
        body = obj | {"spec": as_go_writes(obj["spec"])} if "spec" in obj else obj
        written = await self._api.call(method, kind, name, body, query=_MANAGER)
        self.informers[kind].put(written)
        return copy.deepcopy(written)


def as_go_writes(value: Any, key: str = "") -> Any:
    """Return a spec as it is after Go has parsed and serialized it.

    Empty lists and string maps go, a number of CPUs gets its canonical form, and every worker group
    gets a `scaleStrategy`, because `omitempty` does not omit a struct
    (ray-operator/apis/ray/v1/raycluster_types.go:481).
    """
    if isinstance(value, list):
        return [as_go_writes(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    written = {
        name: as_go_writes(item, name)
        for name, item in value.items()
        if item not in (None, []) and not (name in _STRING_MAPS and not item)
    }
    if key == "workerGroupSpecs":
        written.setdefault("scaleStrategy", {})
    if key in ("requests", "limits") and "cpu" in written:
        cpus = parse_quantity(written["cpu"])
        written["cpu"] = str(cpus) if cpus.denominator == 1 else f"{cpus * 1000}m"
    return written


def owned_by(owner: Object, name: str = "", **fields: Any) -> Object:
    """Return the metadata of an object that the garbage collector deletes with `owner`."""
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": objects.name(owner),
        "uid": objects.uid(owner),
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {**fields, "name": name, "ownerReferences": [reference]}


def with_finalizer(obj: Object, finalizer: str, present: bool) -> Object:
    """Return a copy of the object that has the finalizer, or that lacks it."""
    others = [name for name in objects.finalizers(obj) if name != finalizer]
    return obj | {"metadata": obj["metadata"] | {"finalizers": others + [finalizer] * present}}


def condition(kind: str, holds: bool, reason: str) -> Object:
    """Return a status condition. Its time is fixed, so that equal statuses compare as equal."""
    time = "2000-01-01T00:00:00Z"
    fields = {"type": kind, "status": str(holds), "reason": reason}
    return fields | {"message": "", "lastTransitionTime": time}


def has_condition(obj: Object, kind: str) -> bool:
    conditions = objects.list_at(obj, "status", "conditions")
    return any(each["type"] == kind and each["status"] == "True" for each in conditions)
