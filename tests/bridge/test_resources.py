"""The statuses of the three custom resources, and the size of a borrowed worker group."""

import pytest

from k8s_bridge import kinds, names
from testkit.dual_pods import platform
from testkit.stack import instant

pytestmark = pytest.mark.slow


async def until_errors(k, kind, name, expected):
    async def reached():
        return await k.status_errors(kind, name) == expected

    await k.until(reached)


async def test_a_configs_status_follows_its_generation(k, tmp_path):
    async with platform(k, tmp_path, models={"taken": instant()}):
        await k.config("taken")
        await k.config("a", env_vars={"CUDA_VISIBLE_DEVICES": "3"})
        clash = "fma-ray's own config already has a model called taken"
        await until_errors(k, kinds.SERVER_CONFIG, "taken", [clash])
        await until_errors(
            k, kinds.SERVER_CONFIG, "a", ["env_vars.CUDA_VISIBLE_DEVICES: is set by fma-ray"]
        )
        await k.patch(kinds.SERVER_CONFIG, "a", spec={"modelServerConfig": {"env_vars": None}})
        await until_errors(k, kinds.SERVER_CONFIG, "a", ["none"])


async def test_a_population_policy_names_the_nodes_that_lack_a_launcher(k, fma):
    bare, _ = await k.add_node(4), await k.add_node(0)
    selector = {
        "labelSelector": {
            "matchExpressions": [{"key": "test", "operator": "In", "values": [k.name]}]
        },
        "allocatableResources": {names.GPU: {"min": 1, "max": "8"}, "memory": {"min": "32Gi"}},
    }
    spec = {
        "enhancedNodeSelector": selector,
        "countForLauncher": [{"launcherConfigName": "c", "launcherCount": 2}],
    }
    await k.create(kinds.POPULATION_POLICY, "p", "LauncherPopulationPolicy", spec=spec)
    expected = ["There is no LauncherConfig 'c'.", f"These nodes have no launcher: {bare}."]
    await until_errors(k, kinds.POPULATION_POLICY, "p", expected)
    await k.create(kinds.LAUNCHER_CONFIG, "c", "LauncherConfig", spec={})
    fma.add_launcher(bare, gpus=4)
    await until_errors(k, kinds.POPULATION_POLICY, "p", ["none"])


async def test_the_borrowed_group_has_a_worker_for_each_eligible_node(k, kuberay, tmp_path):
    def group(name, env):
        spec = {
            "containers": [{"name": "ray", "image": "ray", "env": env}],
            "nodeSelector": {"test": k.name},
        }
        return {"groupName": name, "replicas": 0, "maxReplicas": 9, "template": {"spec": spec}}

    groups = [group("owned", []), group("lent", [{"name": "FMA_BORROWED_GPUS", "value": "true"}])]
    spec = {"headGroupSpec": {"template": groups[0]["template"]}, "workerGroupSpecs": groups}
    await k.create(kinds.RAY_CLUSTER, "ray", "RayCluster", spec=spec)

    async def sized(replicas, engines_to_stop):
        async def reached():
            owned, lent = (await k.api.call("GET", kinds.RAY_CLUSTER, "ray"))["spec"][
                "workerGroupSpecs"
            ]
            listed = lent.get("scaleStrategy", {}).get("workersToDelete", [])
            found = (owned["replicas"], lent["replicas"], lent.get("minReplicas"), listed)
            return found == (0, replicas, replicas, engines_to_stop)

        await k.until(reached)

    async with platform(k, tmp_path, cluster="ray"):
        first, second, third = [await k.add_node() for _ in range(3)]
        await sized(3, [])
        worker = {
            "nodeName": first,
            "containers": [{"name": "ray", "image": "ray", "command": ["ray"]}],
        }
        metadata = {"labels": {"ray.io/cluster": "ray", "ray.io/group": "lent"}}
        pod = await k.create(kinds.POD, "worker", metadata=metadata, spec=worker)
        for node in (first, second):  # Only the one that has no worker yet stops counting.
            await k.patch(kinds.NODE, node, spec={"unschedulable": True})
        await sized(2, [])
        await k.patch(kinds.NODE, first, metadata={"labels": {"test": None}})
        await sized(1, ["worker"])
        await k.delete(pod)  # As the operator would.
        await sized(1, [])
        await k.patch(kinds.NODE, third, spec={"taints": [{"key": "mine", "effect": "NoSchedule"}]})
        await sized(0, [])
