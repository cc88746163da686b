"""The GPUs that a Pod has by ResourceClaims, as the ResourceSlices describe them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from k8s_bridge import names, objects
from k8s_bridge.objects import Object, at, each
from k8s_bridge.sharing import quantities

_EXTENDED = "resource.kubernetes.io/extended-resource-claim"
_RESERVATION_APPS = ("kai-resource-reservation", "runai-reservation")


@dataclass(frozen=True)
class Gpu:
    node: str
    uuid: str
    memory_bytes: int | None
    kind: str  # gpu, mig or vfio


def catalogue(slices: Iterable[Object]) -> dict[str, Gpu]:
    """By driver/pool/device. Only a pool's highest generation counts."""
    specs = [piece["spec"] for piece in slices if _is_for_gpus(piece["spec"]["driver"])]
    newest: dict[tuple[str, str], int] = {}
    for spec in specs:
        pool = (spec["driver"], spec["pool"]["name"])
        newest[pool] = max(newest.get(pool, 0), spec["pool"]["generation"])
    return {
        f"{spec['driver']}/{spec['pool']['name']}/{device['name']}": _gpu(spec, device)
        for spec in specs
        if spec["pool"]["generation"] == newest[spec["driver"], spec["pool"]["name"]]
        for device in each(spec, "devices")
    }


def claims_of(pod: Object, claims: Mapping[str, Object]) -> dict[str, Object | None]:
    """By the Pod's own name for each. None for one that does not exist yet."""
    statuses = each(pod, "status", "resourceClaimStatuses")
    made = {status["name"]: status.get("resourceClaimName") for status in statuses}
    extended = at(pod, "status", "extendedResourceClaimStatus", "resourceClaimName")
    return ({names.GPU: claims.get(extended)} if extended else {}) | {
        entry["name"]: claims.get(entry.get("resourceClaimName") or made.get(entry["name"]) or "")
        for entry in each(pod, "spec", "resourceClaims")
    }


def keys(claims: Iterable[Object | None]) -> list[str]:
    results = (
        r for claim in claims for r in each(claim, "status", "allocation", "devices", "results")
    )
    return [
        f"{r['driver']}/{r['pool']}/{r['device']}" for r in results if _is_for_gpus(r["driver"])
    ]


def charge(pod: Object, claims: Iterable[Object | None]) -> int:
    """How many GPUs KAI counts the Pod for. One that only reserves a GPU for others has none."""
    if objects.labels(pod).get("app") in _RESERVATION_APPS:
        return 0
    limits = (at(c, "resources", "limits", names.GPU) or 0 for c in pod["spec"]["containers"])
    total = int(quantities.total(limits))
    for claim in filter(None, claims):
        if objects.annotations(claim).get(_EXTENDED) == "true":  # Its limits have counted that.
            continue
        for exactly in filter(
            None, (r.get("exactly") for r in each(claim, "spec", "devices", "requests"))
        ):
            if _is_for_gpus(exactly["deviceClassName"]):
                total += 1 if exactly.get("allocationMode") == "All" else exactly.get("count", 1)
    return total


def gpus_of(pod: Object, claims: Mapping[str, Object], known: Mapping[str, Gpu]) -> list[Gpu]:
    """Raise ValueError while they are not known, or if no engine could use them."""
    own = claims_of(pod, claims)
    for name, claim in own.items():
        if not at(claim, "status", "allocation"):
            raise ValueError(f"its ResourceClaim for {name!r} is not allocated yet")
    gpus = []
    for key in dict.fromkeys(keys(own.values())):
        if not (gpu := known.get(key)) or not gpu.uuid:
            raise ValueError(f"no ResourceSlice gives the UUID of {key}")
        if gpu.kind != "gpu":
            raise ValueError(f"{key} is a {gpu.kind} device, and an engine needs a plain GPU")
        gpus.append(gpu)
    return gpus


def _gpu(spec: Object, device: Object) -> Gpu:
    capacity = device.get("capacity") or {}
    memory = at(capacity, "memory", "value") or at(capacity, "addressableMemory", "value")
    return Gpu(
        node=spec.get("nodeName", ""),
        uuid=at(device, "attributes", "uuid", "string") or "",
        memory_bytes=int(quantities.total([memory])) or None,
        kind=at(device, "attributes", "type", "string") or "gpu",
    )


def _is_for_gpus(name: str) -> bool:
    return "gpu" in name.lower()
