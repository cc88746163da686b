"""The bridge writes the status of llm-d's custom resources, and sizes borrowed worker groups."""

import pytest

from k8s_bridge import names
from k8s_bridge.kube import kinds
from testkit.dual_pods.servers import in_process_server
from testkit.stack import instant

pytestmark = pytest.mark.slow


async def wait_for_errors(kube, kind, name, expected):
    async def reached():
        return await kube.status_errors(kind, name) == expected

    await kube.until(reached)


async def test_a_configs_status_follows_its_generation(kube, tmp_path):
    async with in_process_server(kube, tmp_path, models={"taken": instant()}):
        await kube.create_config("taken")
        await kube.create_config("a", env_vars={"CUDA_VISIBLE_DEVICES": "3"})
        clash = "fma-ray's own config already has a model called taken; rename one of them"
        await wait_for_errors(kube, kinds.SERVER_CONFIG, "taken", [clash])
        owned = "env_vars.CUDA_VISIBLE_DEVICES: is set by fma-ray, so remove it"
        await wait_for_errors(kube, kinds.SERVER_CONFIG, "a", [owned])
        await kube.patch(kinds.SERVER_CONFIG, "a", spec={"modelServerConfig": {"env_vars": None}})
        await wait_for_errors(kube, kinds.SERVER_CONFIG, "a", [])


async def test_a_population_policy_names_the_nodes_that_lack_a_launcher(kube, fma):
    bare = await kube.add_node(gpus=4)
    await kube.add_node(gpus=0)  # The policy does not select this one.
    selector = {
        "labelSelector": {
            "matchExpressions": [{"key": "test", "operator": "In", "values": [kube.name]}]
        },
        "allocatableResources": {names.GPU: {"min": 1, "max": "8"}, "memory": {"min": "32Gi"}},
    }
    spec = {
        "enhancedNodeSelector": selector,
        "countForLauncher": [{"launcherConfigName": "c", "launcherCount": 2}],
    }
    await kube.create(kinds.POPULATION_POLICY, "p", "LauncherPopulationPolicy", spec=spec)
    expected = ["There is no LauncherConfig 'c'.", f"These nodes have no launcher: {bare}."]
    await wait_for_errors(kube, kinds.POPULATION_POLICY, "p", expected)
    await kube.create(kinds.LAUNCHER_CONFIG, "c", "LauncherConfig", spec={})
    fma.add_launcher(bare, gpus=4)
    await wait_for_errors(kube, kinds.POPULATION_POLICY, "p", [])


async def test_the_borrowed_group_has_a_worker_for_each_eligible_node(kube, kuberay, tmp_path):
    def group(name, env):
        spec = {
            "containers": [{"name": "ray", "image": "ray", "env": env}],
            "nodeSelector": {"test": kube.name},
        }
        return {"groupName": name, "replicas": 0, "maxReplicas": 9, "template": {"spec": spec}}

    groups = [
        group("owned", []),
        group("borrowed", [{"name": "FMA_BORROWED_GPUS", "value": "true"}]),
    ]
    spec = {"headGroupSpec": {"template": groups[0]["template"]}, "workerGroupSpecs": groups}
    await kube.create(kinds.RAY_CLUSTER, "ray", "RayCluster", spec=spec)

    async def wait_for_size(replicas, workers_to_delete):
        async def reached():
            cluster = await kube.api.call("GET", kinds.RAY_CLUSTER, "ray")
            owned, borrowed = cluster["spec"]["workerGroupSpecs"]
            listed = borrowed.get("scaleStrategy", {}).get("workersToDelete", [])
            found = (owned["replicas"], borrowed["replicas"], borrowed.get("minReplicas"), listed)
            return found == (0, replicas, replicas, workers_to_delete)

        await kube.until(reached)

    async with in_process_server(kube, tmp_path, cluster="ray"):
        first, second, third = [await kube.add_node() for _ in range(3)]
        await wait_for_size(3, [])
        worker = {
            "nodeName": first,
            "containers": [{"name": "ray", "image": "ray", "command": ["ray"]}],
        }
        metadata = {"labels": {"ray.io/cluster": "ray", "ray.io/group": "borrowed"}}
        pod = await kube.create(kinds.POD, "worker", metadata=metadata, spec=worker)
        for node in (first, second):  # Only the node without a worker stops being eligible.
            await kube.patch(kinds.NODE, node, spec={"unschedulable": True})
        await wait_for_size(2, [])
        await kube.patch(kinds.NODE, first, metadata={"labels": {"test": None}})
        await wait_for_size(1, ["worker"])
        await kube.delete(pod)  # KubeRay's operator would do this.
        await wait_for_size(1, [])
        await kube.patch(
            kinds.NODE, third, spec={"taints": [{"key": "mine", "effect": "NoSchedule"}]}
        )
        await wait_for_size(0, [])
