"""The plan for scaling Pods: how many there are, what they request, and when they are deleted."""

import pytest

from fma_ray.config.schema import ScalingPods
from k8s_bridge import names
from k8s_bridge.kube import objects
from k8s_bridge.sharing import scaling_pods
from k8s_bridge.sharing.scaling_pods import UNSCHEDULABLE

MEMORY_REQUEST = "nvidia.com/container.c.gpu-memory.request"
TIMESTAMP = "2026-01-01T00:00:00Z"


def source(name="s", annotations=None, namespace="ns", status=None, metadata=None, **spec):
    metadata = {
        "name": name,
        "namespace": namespace,
        "uid": f"{namespace}/{name}"[:60],
        **(metadata or {}),
    }
    metadata["annotations"] = {"gpu-fraction": "0.5"} if annotations is None else annotations
    spec = {"schedulerName": "kai-scheduler", "containers": [{"name": "c"}], **spec}
    return {
        "metadata": metadata,
        "spec": spec,
        "status": {"conditions": [UNSCHEDULABLE], **(status or {})},
    }


def plan(sources, pods=(), **options):
    options = {"gpu_bytes": None, "last_deletion_s": None, "now_s": 1000.0} | options
    return scaling_pods.plan(sources, pods, ScalingPods(), image="image", **options)


def gpus(pods):
    return [int(pod["spec"]["containers"][0]["resources"]["limits"][names.GPU]) for pod in pods]


def scaling_pod_for(pod, **status):
    status = {"conditions": [UNSCHEDULABLE], **status}
    return scaling_pods.new_pod(pod, 1, "image") | {"status": status}


@pytest.mark.parametrize(
    ("annotations", "count", "gpu_gib", "expected"),
    [
        ({"gpu-fraction": "0.5"}, 3, None, [1, 1]),
        ({"gpu-fraction": "0.6"}, 3, None, [1, 1, 1]),
        ({"gpu-fraction": "0.1"}, 20, None, [1, 1]),
        ({"gpu-fraction": "0.004"}, 1, None, [1]),
        ({"gpu-fraction": "0.125"}, 8, None, [1, 1]),  # It counts as 0.13.
        ({"gpu-fraction": "0.334"}, 3, None, [1]),
        ({"gpu-fraction": "0.1", "gpu-fraction-num-devices": "2"}, 3, None, [2]),
        ({"gpu-memory": "40960"}, 11, None, [1, 1]),
        ({MEMORY_REQUEST: "40Gi"}, 11, None, [1, 1]),
        ({MEMORY_REQUEST: "40Gi"}, 5, 80, [1, 1, 1]),
        ({"gpu-fraction": "NaN"}, 3, None, []),
    ],
)
def test_scaling_pods_cover_the_packed_fractions(annotations, count, gpu_gib, expected):
    sources = [source(str(number), annotations) for number in range(count)]
    assert gpus(plan(sources, gpu_bytes=gpu_gib and gpu_gib * 2**30).create) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"nodeName": "n"},
        {"schedulerName": "default-scheduler"},
        {"annotations": {}},
        {"status": {"phase": "Succeeded"}},
        {"status": {"phase": "Failed"}},
        {"status": {"conditions": []}},
        {"status": {"conditions": [UNSCHEDULABLE | {"reason": "SchedulingGated"}]}},
        {"metadata": {"deletionTimestamp": TIMESTAMP}},
    ],
)
def test_only_a_fractional_pod_that_kai_cannot_schedule_gets_a_scaling_pod(change):
    assert plan([source(**change)]).create == []


def test_existing_scaling_pods_count_but_a_wider_source_gets_its_own():
    sources = [source(name) for name in "abc"]
    existing = [scaling_pod_for(pod) for pod in sources[:2]]
    assert plan(sources, existing).create == []
    wide = source("wide", {"gpu-fraction": "0.1", "gpu-fraction-num-devices": "2"})
    assert gpus(plan([*sources[:2], wide], existing).create) == [2]


@pytest.mark.parametrize(
    ("sources", "status", "needed"),
    [
        ([source()], {}, True),
        ([source(status={"conditions": []})], {}, True),
        ([source()], {"phase": "Succeeded"}, False),
        ([source()], {"phase": "Failed"}, False),
        ([], {}, False),
        ([source(metadata={"uid": "a namesake"})], {}, False),
        ([source(metadata={"deletionTimestamp": TIMESTAMP})], {}, False),
        ([source(status={"conditions": [{"type": "PodScheduled", "status": "True"}]})], {}, False),
    ],
)
def test_a_scaling_pod_that_is_not_needed_is_deleted_even_during_a_cooldown(
    sources, status, needed
):
    result = plan(sources, [scaling_pod_for(source(), **status)], last_deletion_s=999)
    assert len(result.delete) == (0 if needed else 1)


def with_node(pod):
    return pod | {"spec": pod["spec"] | {"nodeName": "new"}}


def test_a_scaling_pod_that_has_a_node_is_deleted_though_it_has_not_run():
    placed = with_node(scaling_pod_for(source(), phase="Pending"))
    assert plan([source()], [placed]).delete == [placed]


def test_sources_that_leave_a_node_unused_let_it_be_empty_for_ever_longer():
    sources = [source("a"), source("b")]  # One scaling Pod stands for both.
    back_offs, minutes = {}, []
    for minute in range(1, 180):
        now_s = minute * 60
        ignored = [uid for uid, each in back_offs.items() if each.until_s > now_s]
        if made := plan(sources, now_s=now_s, ignored_sources=ignored).create:
            minutes.append(minute)
            for _ in range(2):  # The plan is made again before the Pod is gone.
                back_offs = scaling_pods.update_back_offs(
                    back_offs, sources, map(with_node, made), now_s
                )
    assert minutes == [1, 2, 6, 22, 82, 142]
    newcomer = source("c")
    [made] = plan([*sources, newcomer], ignored_sources=back_offs).create
    assert objects.labels(made)[names.SCALING_FOR] == objects.uid(newcomer)
    assert scaling_pods.update_back_offs(back_offs, [newcomer], [], now_s) == {}


def test_a_source_whose_own_scaling_pod_still_waits_does_not_back_off():
    sources = [source("a"), source("b")]
    pods = [with_node(scaling_pod_for(sources[0])), scaling_pod_for(sources[1])]
    assert scaling_pods.update_back_offs({}, sources, pods, 0).keys() == {"ns/a"}


def test_a_source_whose_scaling_pod_was_rejected_is_skipped():
    [made] = plan([source("a"), source("b")], rejected_sources=["ns/a"]).create
    assert objects.labels(made)["shared-gpu-pod-name"] == "b"


def test_others_pods_and_those_already_ending_are_left_alone():
    theirs = scaling_pod_for(source("x"))
    ending = scaling_pod_for(source("y"))
    del theirs["metadata"]["labels"][names.SCALING_FOR]
    ending["metadata"]["deletionTimestamp"] = TIMESTAMP
    result = plan([source()], [theirs, ending])
    assert (result.delete, len(result.create)) == ([], 1)


@pytest.mark.parametrize(("now_s", "cooldown_left_s"), [(1000.9, 60), (1059.99, 1), (1060.0, 0)])
def test_nothing_is_made_for_sixty_whole_seconds_after_a_deletion(now_s, cooldown_left_s):
    result = plan([source()], last_deletion_s=1000.9, now_s=now_s)
    assert result.cooldown_left_s == cooldown_left_s
    assert len(result.create) == (0 if cooldown_left_s else 1)


def test_a_scaling_pod_copies_its_sources_placement_and_requests():
    copied = {
        "affinity": {"nodeAffinity": {}},
        "tolerations": [{"key": "k"}],
        "nodeSelector": {"a": "b"},
    }
    requests = [{"cpu": "500m", "memory": "1Gi"}, {"cpu": "1", "memory": "1Gi"}]
    containers = [{"name": "c", "resources": {"requests": each}} for each in requests]
    [pod] = plan([source("x" * 100, containers=containers, priority=5, **copied)]).create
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
    assert pod["metadata"].keys() == {"name", "labels"}
    assert objects.labels(pod)["app"] == "scaling-pod"
    assert max(map(len, objects.labels(pod).values())) == 63


def test_a_new_scaling_pod_is_marked_unschedulable_and_similar_sources_get_different_names():
    made = plan([source("c", namespace="a-b"), source("b-c", {"gpu-fraction": "0.9"}, "a")]).create
    assert len(set(map(objects.name, made))) == 2
    assert plan([source("c", namespace="a-b")], made[:1]).mark_unschedulable == made[:1]
