"""The rules by which `fma resize` changes a running RayCluster."""

import pytest

from k8s_bridge import names
from k8s_bridge.rules.group_sizes import cluster_to_resize, resizes


def group(least, most, replicas=None, name="gpu", labels=None):
    sizes = {"minReplicas": least, "maxReplicas": most, "replicas": replicas or least}
    return {"groupName": name, "template": {"metadata": {"labels": labels or {}}}, **sizes}


def worker(name, day, *, ready=True, cluster="live", group="gpu", **metadata):
    labels = {names.RAY_CLUSTER: cluster, names.RAY_GROUP: group}
    metadata |= {"name": name, "labels": labels, "creationTimestamp": f"2026-01-0{day}T00:00:00Z"}
    status = {"podIP": "192.0.2.1", "conditions": [{"type": "Ready", "status": str(ready)}]}
    return {"metadata": metadata, "status": status}


def changes(live, wanted, pods=(), **spec):
    service = {"spec": {"rayClusterConfig": {"workerGroupSpecs": wanted}}}
    cluster = {"metadata": {"name": "live"}, "spec": {"workerGroupSpecs": live, **spec}}
    return {change.group: change.fields for change in resizes(service, cluster, pods)}


@pytest.mark.parametrize(
    ("replicas", "deleted"),
    [
        (5, ["leaving"]),
        (2, ["leaving", "unready"]),
        (1, ["leaving", "new", "unready"]),
        (0, ["leaving", "new", "old", "unready"]),
    ],
)
def test_a_fixed_group_keeps_its_oldest_ready_workers(replicas, deleted):
    pods = [
        worker("leaving", 1, deletionTimestamp="2026-01-09T00:00:00Z"),
        worker("unready", 2, ready=False),
        worker("new", 4),
        worker("old", 3),
        worker("of-another-group", 5, group="other"),
        worker("of-another-cluster", 5, cluster="old"),
    ]
    fields = changes([group(4, 4)], [group(replicas, replicas)], pods)["gpu"]
    assert fields.pop("scaleStrategy") == {"workersToDelete": deleted}
    assert fields == dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], replicas)


def test_the_autoscaler_gets_new_bounds_and_chooses_the_workers_itself():
    found = changes([group(1, 8, 5)], [group(2, 3)], [worker("a", 1)], enableInTreeAutoscaling=True)
    assert found == {"gpu": {"minReplicas": 2, "maxReplicas": 3}}


def test_a_borrowed_group_keeps_the_size_that_the_bridge_gave_it_within_its_maximum():
    def borrowed(least, most):
        return [group(least, most, labels={"fma-ray/borrowed": "true"})]

    assert changes(borrowed(3, 10), borrowed(0, 10)) == {}
    assert changes(borrowed(3, 10), borrowed(0, 5)) == {"gpu": {"minReplicas": 3, "maxReplicas": 5}}
    assert changes(borrowed(3, 10), borrowed(0, 2)) == {"gpu": {"minReplicas": 2, "maxReplicas": 2}}


def test_groups_are_matched_by_name_and_only_those_with_new_bounds_change():
    live = [group(1, 1, name="gone"), group(1, 4, 3), group(1, 1, name="grown")]
    wanted = [group(2, 2, name="grown"), group(1, 4), group(1, 1, name="added")]
    assert list(changes(live, wanted)) == ["grown"]


@pytest.mark.parametrize(
    ("observed", "pending", "chosen"), [(1, "", None), (2, "", "old"), (2, "new", "new")]
)
def test_the_cluster_to_resize_is_the_one_that_stays(observed, pending, chosen):
    status = {
        "observedGeneration": observed,
        "activeServiceStatus": {"rayClusterName": "old"},
        "pendingServiceStatus": {"rayClusterName": pending},
    }
    assert cluster_to_resize({"metadata": {"generation": 2}, "status": status}) == chosen
