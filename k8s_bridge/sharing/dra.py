"""Finds the GPUs that a Pod has through Dynamic Resource Allocation (DRA).

A ResourceClaim names each device that it was allocated by a key, driver/pool/device. The
ResourceSlices give the UUID and the memory of the device behind each key.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.kube.objects import Object, at, list_at
from k8s_bridge.sharing import quantities

# Kubernetes puts this annotation on a claim that it has made for a limit such as nvidia.com/gpu.
_EXTENDED_RESOURCE_CLAIM = "resource.kubernetes.io/extended-resource-claim"
# KAI's own Pods with these `app` labels only hold a GPU on behalf of the Pods that share it.
_KAI_RESERVATION_APPS = ("kai-resource-reservation", "runai-reservation")


@dataclass(frozen=True, kw_only=True)
class DraGpu:
    """A device in a GPU driver's ResourceSlice."""

    node: str
    uuid: str
    memory_bytes: int | None
    device_type: str  # The driver's own word, such as gpu, mig or vfio.


def gpus_in_slices(slices: Iterable[Object]) -> dict[str, DraGpu]:
    """Return every GPU by its key. Only the slices of a pool's newest generation count."""
    specs = [each["spec"] for each in slices if _is_for_gpus(each["spec"]["driver"])]
    newest: dict[str, int] = {}
    for spec in specs:
        pool = _pool_key(spec)
        newest[pool] = max(newest.get(pool, 0), spec["pool"]["generation"])
    return {
        f"{_pool_key(spec)}/{device['name']}": _describe_gpu(spec, device)
        for spec in specs
        if spec["pool"]["generation"] == newest[_pool_key(spec)]
        for device in list_at(spec, "devices")
    }


def has_claims(pod: Object) -> bool:
    """Return whether the Pod refers to any ResourceClaim."""
    return "resourceClaims" in pod["spec"] or "extendedResourceClaimStatus" in pod.get("status", {})


def claims_of(pod: Object, all_claims: Mapping[str, Object]) -> dict[str, Object | None]:
    """Return a Pod's ResourceClaims by the Pod's name for each. One not yet created is None."""
    claims: dict[str, Object | None] = {}
    if extended := at(pod, "status", "extendedResourceClaimStatus", "resourceClaimName"):
        claims[names.GPU] = all_claims.get(extended)
    made_from_templates = {
        status["name"]: status.get("resourceClaimName")
        for status in list_at(pod, "status", "resourceClaimStatuses")
    }
    for entry in list_at(pod, "spec", "resourceClaims"):
        claim_name = entry.get("resourceClaimName") or made_from_templates.get(entry["name"])
        claims[entry["name"]] = all_claims.get(claim_name or "")
    return claims


def allocated_device_keys(claims: Iterable[Object | None]) -> list[str]:
    """Return the key of each GPU that was allocated to these claims. A key may be repeated."""
    return [
        f"{result['driver']}/{result['pool']}/{result['device']}"
        for claim in claims
        for result in list_at(claim, "status", "allocation", "devices", "results")
        if _is_for_gpus(result["driver"])
    ]


def requested_gpus(pod: Object, claims: Iterable[Object | None]) -> int:
    """Return how many GPUs KAI counts against a Pod, from its limits and its claims."""
    if objects.labels(pod).get("app") in _KAI_RESERVATION_APPS:
        return 0
    limits = (
        at(container, "resources", "limits", names.GPU) or 0
        for container in pod["spec"]["containers"]
    )
    return int(quantities.total(limits)) + sum(map(_gpus_in_claim, filter(None, claims)))


def gpus_of(
    pod: Object, all_claims: Mapping[str, Object], all_gpus: Mapping[str, DraGpu]
) -> list[DraGpu]:
    """Return the GPUs of a Pod's claims. Raise ValueError if any is unknown so far, or unusable."""
    claims = claims_of(pod, all_claims)
    for name, claim in claims.items():
        if not at(claim, "status", "allocation"):
            raise ValueError(f"its ResourceClaim for {name!r} is not allocated yet")
    gpus = []
    for key in dict.fromkeys(allocated_device_keys(claims.values())):
        gpu = all_gpus.get(key)
        if not (gpu and gpu.uuid):
            raise ValueError(f"no ResourceSlice gives the UUID of {key}")
        if gpu.device_type != "gpu":
            raise ValueError(
                f"{key} is a {gpu.device_type} device, but an engine needs a plain GPU"
            )
        gpus.append(gpu)
    return gpus


def _gpus_in_claim(claim: Object) -> int:
    if objects.annotations(claim).get(_EXTENDED_RESOURCE_CLAIM) == "true":
        return 0  # The Pod's limits already count these.
    count = 0
    for request in list_at(claim, "spec", "devices", "requests"):
        # KAI counts a `firstAvailable` request as no GPU, and a request for all GPUs as one.
        exactly = request.get("exactly")
        if exactly and _is_for_gpus(exactly["deviceClassName"]):
            count += 1 if exactly.get("allocationMode") == "All" else exactly.get("count", 1)
    return count


def _pool_key(slice_spec: Object) -> str:
    return f"{slice_spec['driver']}/{slice_spec['pool']['name']}"


def _describe_gpu(slice_spec: Object, device: Object) -> DraGpu:
    capacity = device.get("capacity")
    memory = at(capacity, "memory", "value") or at(capacity, "addressableMemory", "value")
    return DraGpu(
        node=slice_spec.get("nodeName", ""),
        uuid=at(device, "attributes", "uuid", "string") or "",
        memory_bytes=int(quantities.total([memory])) or None,
        device_type=at(device, "attributes", "type", "string") or "gpu",
    )


def _is_for_gpus(driver_or_class: str) -> bool:
    return "gpu" in driver_or_class.lower()
