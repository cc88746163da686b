"""A Pod's GPUs are found from its ResourceClaims and the ResourceSlices."""

import pytest

from k8s_bridge.sharing import dra

NVIDIA = "gpu.nvidia.com"


def claim(*devices, requests=(), driver=NVIDIA, annotations=None):
    results = [
        {"driver": driver, "pool": "n", "device": d, "shareID": "s", "adminAccess": True}
        for d in devices
    ]
    status = {"allocation": {"devices": {"results": results}}} if devices else {}
    return {
        "metadata": {"annotations": annotations},
        "spec": {"devices": {"requests": list(requests)}},
        "status": status,
    }


def pod(*entries, labels=None, limits=None, **status):
    spec = {"resourceClaims": list(entries), "containers": [{"resources": {"limits": limits}}]}
    return {"metadata": {"labels": labels}, "spec": spec, "status": status}


def exactly(kind=NVIDIA, **fields):
    return {"exactly": {"deviceClassName": kind, **fields}}


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([exactly()], 1),
        ([exactly(allocationMode="ExactCount", count=2), exactly()], 3),
        ([exactly(allocationMode="All")], 1),
        ([{"firstAvailable": [{"deviceClassName": NVIDIA}]}], 0),
        ([exactly("mig.nvidia.com")], 0),
    ],
)
def test_how_many_gpus_a_claim_requests(requests, expected):
    assert dra.requested_gpus(pod(), [claim(requests=requests), None]) == expected


def test_a_claim_for_an_extended_resource_counts_once_and_a_reservation_pod_not_at_all():
    annotations = {"resource.kubernetes.io/extended-resource-claim": "true"}
    extended = claim(requests=[exactly()], annotations=annotations)
    assert dra.requested_gpus(pod(limits={"nvidia.com/gpu": "1"}), [extended]) == 1
    reservation_pod = pod(labels={"app": "kai-resource-reservation"})
    assert dra.requested_gpus(reservation_pod, [claim(requests=[exactly()])]) == 0


def test_keys_are_the_allocated_devices_of_gpu_drivers():
    claims = [
        claim("a", "a"),
        claim("b", driver="compute-domain.nvidia.com"),
        claim("c", driver="GPU.x"),
        claim(),
    ]
    assert dra.allocated_device_keys(claims) == [f"{NVIDIA}/n/a", f"{NVIDIA}/n/a", "GPU.x/n/c"]


def resource_slice(generation, **devices):
    listed = [
        {
            "name": name,
            "attributes": {"uuid": {"string": uuid}, "type": {"string": kind}},
            "capacity": capacity,
        }
        for name, (uuid, kind, capacity) in devices.items()
    ]
    return {
        "spec": {
            "driver": NVIDIA,
            "nodeName": "n",
            "pool": {"name": "n", "generation": generation},
            "devices": listed,
        }
    }


GPUS = dra.gpus_in_slices(
    [
        resource_slice(1, a=("GPU-old", "gpu", {}), gone=("GPU-gone", "gpu", {})),
        resource_slice(
            2, a=("GPU-a", "gpu", {"memory": {"value": "40Gi"}}), b=("GPU-b", "gpu", None)
        ),
        resource_slice(
            2, m=("MIG-m", "mig", {}), v=("GPU-v", "vfio", {"addressableMemory": {"value": "1Gi"}})
        ),
    ]
)


def test_uuids_and_memory_come_from_a_pools_newest_slices_by_claim_or_by_template():
    requester = pod(
        {"name": "x", "resourceClaimName": "mine"},
        {"name": "y", "resourceClaimTemplateName": "t"},
        resourceClaimStatuses=[{"name": "y", "resourceClaimName": "made"}],
    )
    gpus = dra.gpus_of(requester, {"mine": claim("a", "a"), "made": claim("b")}, GPUS)
    assert [(gpu.uuid, gpu.memory_bytes) for gpu in gpus] == [
        ("GPU-a", 40 * 2**30),
        ("GPU-b", None),
    ]
    assert GPUS[f"{NVIDIA}/n/v"].memory_bytes == 2**30


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({}, "not allocated yet"),
        ({"c": claim()}, "not allocated yet"),
        ({"c": claim("gone")}, "no ResourceSlice gives the UUID of gpu.nvidia.com/n/gone"),
        ({"c": claim("m")}, "is a mig device"),
        ({"c": claim("v")}, "is a vfio device"),
    ],
)
def test_gpus_that_are_unknown_or_unusable_are_refused(claims, message):
    with pytest.raises(ValueError, match=message):
        dra.gpus_of(pod({"name": "x", "resourceClaimName": "c"}), claims, GPUS)
