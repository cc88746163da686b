"""ResourceClaims, ResourceSlices, and the books of devices that Pods share."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k8s_bridge.sharing import dra
from k8s_bridge.sharing.ledger import Holding, Ledger

NVIDIA = "gpu.nvidia.com"


def holding(keys, charge=None):
    return Holding("pod", frozenset(keys), len(keys) if charge is None else charge)


EXAMPLES = {
    "two Pods on one device": [
        ("A", holding("0"), 1),
        ("B", holding("0"), 1),
        ("A", None, 1),
        ("B", None, 0),
    ],
    "overlapping": [
        ("A", holding("0"), 1),
        ("C", holding("01"), 2),
        ("A", None, 2),
        ("C", None, 0),
    ],
    "a reservation Pod": [("R", holding("0", 0), 0), ("A", holding("0"), 1), ("R", None, 1)],
    "no leak when the charge is below the devices": [
        ("C", holding("01"), 2),
        ("E", holding("01", 1), 2),
        ("C", None, 2),
        ("E", None, 0),
    ],
    "replayed": [("A", holding("0"), 1), ("A", holding("0"), 1), ("A", None, 0), ("A", None, 0)],
    "a device plugin's GPUs beside a claim's": [
        ("A", holding("0", 3), 3),
        ("B", holding("", 1), 4),
    ],
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_gpus_in_use_after_each_step(example):
    ledger = Ledger()
    for pod, held, used in EXAMPLES[example]:
        ledger.add(pod, "n", held) if held else ledger.remove(pod)
        assert ledger.used("n") == used


def test_joining_a_device_costs_nothing_more():
    ledger = Ledger()
    ledger.add("R", "n", holding("0", 0))
    assert ledger.holders("n") == {}
    ledger.add("A", "n", holding("0"))
    assert (ledger.fits("n", 1, holding("0")), ledger.fits("n", 1, holding("", 1))) == (True, False)


HOLDINGS = st.builds(holding, st.sets(st.sampled_from("0123")), st.integers(0, 5))
STEPS = st.tuples(st.sampled_from("ABCDE"), st.sampled_from("mn"), st.none() | HOLDINGS)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(STEPS, max_size=30), st.permutations("ABCDE"))
def test_the_books_depend_only_on_who_is_there_and_return_to_zero(steps, leaving):
    ledger, fresh, present = Ledger(), Ledger(), {}
    for pod, node, held in steps:
        ledger.add(pod, node, held) if held else ledger.remove(pod)
        present[pod] = (node, held)
    for pod, (node, held) in sorted(present.items()):
        if held:
            fresh.add(pod, node, held)
    assert [ledger.used(node) for node in "mn"] == [fresh.used(node) for node in "mn"]
    for pod in leaving:
        ledger.remove(pod)
    assert [(ledger.used(node), ledger.holders(node)) for node in "mn"] == [(0, {})] * 2


def claim(*devices, requests=(), driver=NVIDIA, notes=None):
    results = [
        {"driver": driver, "pool": "n", "device": d, "shareID": "s", "adminAccess": True}
        for d in devices
    ]
    status = {"allocation": {"devices": {"results": results}}} if devices else {}
    return {
        "metadata": {"annotations": notes},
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
def test_a_pods_charge(requests, expected):
    assert dra.charge(pod(), [claim(requests=requests), None]) == expected


def test_a_claim_for_an_extended_resource_counts_once_and_a_reservation_pod_not_at_all():
    extended = claim(
        requests=[exactly()], notes={"resource.kubernetes.io/extended-resource-claim": "true"}
    )
    assert dra.charge(pod(limits={"nvidia.com/gpu": "1"}), [extended]) == 1
    assert (
        dra.charge(pod(labels={"app": "kai-resource-reservation"}), [claim(requests=[exactly()])])
        == 0
    )


def test_keys_are_the_allocated_devices_of_gpu_drivers():
    claims = [
        claim("a", "a"),
        claim("b", driver="compute-domain.nvidia.com"),
        claim("c", driver="GPU.x"),
        claim(),
    ]
    assert dra.keys(claims) == [f"{NVIDIA}/n/a", f"{NVIDIA}/n/a", "GPU.x/n/c"]


def piece(generation, **devices):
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


KNOWN = dra.catalogue(
    [
        piece(1, a=("GPU-old", "gpu", {}), gone=("GPU-gone", "gpu", {})),
        piece(2, a=("GPU-a", "gpu", {"memory": {"value": "40Gi"}}), b=("GPU-b", "gpu", None)),
        piece(
            2, m=("MIG-m", "mig", {}), v=("GPU-v", "vfio", {"addressableMemory": {"value": "1Gi"}})
        ),
    ]
)


def test_uuids_and_memory_come_from_a_pools_newest_slices_by_claim_or_by_template():
    asker = pod(
        {"name": "x", "resourceClaimName": "mine"},
        {"name": "y", "resourceClaimTemplateName": "t"},
        resourceClaimStatuses=[{"name": "y", "resourceClaimName": "made"}],
    )
    gpus = dra.gpus_of(asker, {"mine": claim("a", "a"), "made": claim("b")}, KNOWN)
    assert [(gpu.uuid, gpu.memory_bytes) for gpu in gpus] == [
        ("GPU-a", 40 * 2**30),
        ("GPU-b", None),
    ]
    assert KNOWN[f"{NVIDIA}/n/v"].memory_bytes == 2**30


@pytest.mark.parametrize(
    ("claims", "said"),
    [
        ({}, "not allocated yet"),
        ({"c": claim()}, "not allocated yet"),
        ({"c": claim("gone")}, "no ResourceSlice gives the UUID of gpu.nvidia.com/n/gone"),
        ({"c": claim("m")}, "is a mig device"),
        ({"c": claim("v")}, "is a vfio device"),
    ],
)
def test_gpus_that_are_not_known_or_not_usable(claims, said):
    with pytest.raises(ValueError, match=said):
        dra.gpus_of(pod({"name": "x", "resourceClaimName": "c"}), claims, KNOWN)
