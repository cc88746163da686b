"""The Pod template that a direct provider gets from its requester."""

from k8s_bridge import names
from k8s_bridge.rules import direct


def test_a_direct_provider_inherits_nothing_that_the_cluster_added_to_its_requester():
    shared = {"name": "req-abc-shared-gpu-0"}
    container = {
        "name": names.CONTAINER,
        "env": [
            {"name": "A", "value": "1"},
            {"name": names.VISIBLE_GPUS, "value": "GPU-1"},
            {"name": "GPU_PORTION", "valueFrom": {"configMapKeyRef": shared}},
        ],
        "envFrom": [{"configMapRef": shared}],
        "volumeMounts": [{"name": "kube-api-access-x1"}, {"name": "data"}],
        "resources": {"claims": [{"name": "gpu"}]},
    }
    spec = {
        "nodeName": "n",
        "schedulerName": "kai-scheduler",
        "containers": [container],
        "ephemeralContainers": [{"name": "debug"}],
        "resourceClaims": [{"name": "gpu"}],
        "volumes": [
            {"name": "kube-api-access-x1"},
            {"name": "v", "configMap": shared},
            {"name": "data"},
        ],
    }
    labels = {"app": "x", "runai-gpu-group": "g", names.DUAL: "p"}
    annotations = {names.PATCH: "spec: {hostname: {{.NodeName}}}", "gpu-fraction": "0.5"}
    metadata = {"name": "r", "uid": "u", "labels": labels, "annotations": annotations}
    step = direct.dry_run_patch({"metadata": metadata, "spec": spec})
    kept = {"name": names.CONTAINER, "env": container["env"][:1], "envFrom": [], "resources": {}}
    assert step.patch == {"spec": {"hostname": "n"}}
    assert step.template == {
        "metadata": {"labels": {"app": "x"}},
        "spec": {
            "containers": [kept | {"volumeMounts": [{"name": "data"}]}],
            "volumes": [{"name": "data"}],
        },
    }
