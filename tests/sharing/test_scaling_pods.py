"""How many placeholders there are, and when they go."""

import pytest

from fma_ray.config.schema import ScalingPods
from k8s_bridge import names, objects
from k8s_bridge.sharing import scaling_pods
from k8s_bridge.sharing.scaling_pods import UNSCHEDULABLE

REQ = "nvidia.com/container.c.gpu-memory.request"
STAMP = "2026-01-01T00:00:00Z"


def source(name="s", notes=None, namespace="ns", status=None, metadata=None, **spec):
    metadata = {
        "name": name,
        "namespace": namespace,
        "uid": f"{namespace}/{name}"[:60],
        **(metadata or {}),
    }
    metadata["annotations"] = {"gpu-fraction": "0.5"} if notes is None else notes
    spec = {"schedulerName": "kai-scheduler", "containers": [{"name": "c"}], **spec}
    return {
        "metadata": metadata,
        "spec": spec,
        "status": {"conditions": [UNSCHEDULABLE], **(status or {})},
    }


def run(sources, pods=(), **options):
    options = {"card_bytes": None, "deleted_at_s": None, "now_s": 1000.0} | options
    return scaling_pods.one_pass(sources, pods, ScalingPods(), "image", **options)


def gpus(pods):
    return [int(pod["spec"]["containers"][0]["resources"]["limits"][names.GPU]) for pod in pods]


def made_for(pod, **status):
    return scaling_pods.placeholder(pod, 1, "image") | {
        "status": {"conditions": [UNSCHEDULABLE], **status}
    }


@pytest.mark.parametrize(
    ("notes", "count", "card_gib", "expected"),
    [
        ({"gpu-fraction": "0.5"}, 3, None, [1, 1]),
        ({"gpu-fraction": "0.6"}, 3, None, [1, 1, 1]),
        ({"gpu-fraction": "0.1"}, 20, None, [1, 1]),
        ({"gpu-fraction": "0.004"}, 1, None, [1]),
        ({"gpu-fraction": "0.125"}, 8, None, [1, 1]),  # It counts as 0.13.
        ({"gpu-fraction": "0.334"}, 3, None, [1]),
        ({"gpu-fraction": "0.1", "gpu-fraction-num-devices": "2"}, 3, None, [2]),
        ({"gpu-memory": "40960"}, 11, None, [1, 1]),
        ({REQ: "40Gi"}, 11, None, [1, 1]),
        ({REQ: "40Gi"}, 5, 80, [1, 1, 1]),
        ({"gpu-fraction": "NaN"}, 3, None, []),
    ],
)
def test_they_are_counted_by_real_packing(notes, count, card_gib, expected):
    sources = [source(str(number), notes) for number in range(count)]
    assert gpus(run(sources, card_bytes=card_gib and card_gib * 2**30).create) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"nodeName": "n"},
        {"schedulerName": "default-scheduler"},
        {"notes": {}},
        {"status": {"phase": "Succeeded"}},
        {"status": {"phase": "Failed"}},
        {"status": {"conditions": []}},
        {"status": {"conditions": [UNSCHEDULABLE | {"reason": "SchedulingGated"}]}},
        {"metadata": {"deletionTimestamp": STAMP}},
    ],
)
def test_a_pod_that_does_not_count(change):
    assert run([source(**change)]).create == []


def test_those_that_exist_are_not_made_again_but_a_wider_pod_gets_its_own():
    sources = [source(name) for name in "abc"]
    existing = [made_for(pod) for pod in sources[:2]]
    assert run(sources, existing).create == []
    wide = source("wide", {"gpu-fraction": "0.1", "gpu-fraction-num-devices": "2"})
    assert gpus(run([*sources[:2], wide], existing).create) == [2]


@pytest.mark.parametrize(
    ("sources", "status", "needed"),
    [
        ([source()], {}, True),
        ([source(status={"conditions": []})], {}, True),
        ([source()], {"phase": "Succeeded"}, False),
        ([source()], {"phase": "Failed"}, False),
        ([], {}, False),
        ([source(metadata={"uid": "a namesake"})], {}, False),
        ([source(metadata={"deletionTimestamp": STAMP})], {}, False),
        ([source(status={"conditions": [{"type": "PodScheduled", "status": "True"}]})], {}, False),
    ],
)
def test_whether_one_is_still_needed_even_in_a_cool_down(sources, status, needed):
    assert len(run(sources, [made_for(source(), **status)], deleted_at_s=999).delete) == (
        not needed
    )


def test_a_source_whose_placeholder_is_refused_is_passed_over():
    [made] = run([source("a"), source("b")], refused=["ns/a"]).create
    assert objects.labels(made)["shared-gpu-pod-name"] == "b"


def test_others_pods_and_those_already_ending_are_left_alone():
    theirs, ending = made_for(source("x")), made_for(source("y"))
    del theirs["metadata"]["labels"][names.SCALING_FOR]
    ending["metadata"]["deletionTimestamp"] = STAMP
    todo = run([source()], [theirs, ending])
    assert (todo.delete, len(todo.create)) == ([], 1)


@pytest.mark.parametrize(("now_s", "cooling_s"), [(1000.9, 60), (1059.99, 1), (1060.0, 0)])
def test_nothing_is_made_for_sixty_whole_seconds_after_a_deletion(now_s, cooling_s):
    todo = run([source()], deleted_at_s=1000.9, now_s=now_s)
    assert (todo.cooling_s, len(todo.create)) == (cooling_s, not cooling_s)


def test_what_a_placeholder_holds():
    copied = {
        "affinity": {"nodeAffinity": {}},
        "tolerations": [{"key": "k"}],
        "nodeSelector": {"a": "b"},
    }
    asks = [{"cpu": "500m", "memory": "1Gi"}, {"cpu": "1", "memory": "1Gi"}]
    containers = [{"name": "c", "resources": {"requests": each}} for each in asks]
    [pod] = run([source("x" * 100, containers=containers, priority=5, **copied)]).create
    [container] = pod["spec"].pop("containers")
    assert pod["spec"] == copied | {
        "restartPolicy": "OnFailure",
        "serviceAccountName": "scaling-pod",
    }
    assert container["resources"]["requests"] == {
        names.GPU: "1",
        "cpu": "1500m",
        "memory": str(2**31),
    }
    assert (container["name"], container["imagePullPolicy"]) == ("scaling-pod", "IfNotPresent")
    assert (pod["metadata"].keys(), objects.labels(pod)["app"]) == (
        {"name", "labels"},
        "scaling-pod",
    )
    assert max(map(len, objects.labels(pod).values())) == 63


def test_a_new_one_is_marked_unschedulable_and_similar_sources_get_different_names():
    made = run([source("c", namespace="a-b"), source("b-c", {"gpu-fraction": "0.9"}, "a")]).create
    assert len(set(map(objects.name, made))) == 2
    assert run([source("c", namespace="a-b")], made[:1]).mark == made[:1]
