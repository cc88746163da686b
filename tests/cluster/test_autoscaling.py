"""Ray's real autoscaler, on its provider of local nodes. The GPUs are a double for NVML."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from fma_ray import Client
from fma_ray.capacity.gateway_plan import PORT_LABEL
from testkit.processes import title_of, unused_port, wait_for
from testkit.ray_cluster import WITH_NVML, Ray
from testkit.stack import instant

pytestmark = pytest.mark.slow

HEAD_ID = "f" * 51 + "00000"


def autoscaling_config(address):
    worker = {
        "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 10**8},
        "labels": {PORT_LABEL: str(unused_port())},
        "min_workers": 0,
        "max_workers": 2,
    }
    provider = {
        "type": "external",  # By its own name it needs a file that Ray's wheel lacks.
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": address,
        "head_node_id": HEAD_ID,
        "launch_multiple": True,
    }
    provider |= dict.fromkeys(
        ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True
    )
    kinds = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}, "gpu": worker}
    lists = [
        "initialization_commands",
        "setup_commands",
        "head_setup_commands",
        "worker_setup_commands",
    ]
    return dict.fromkeys([*lists, "head_start_ray_commands", "worker_start_ray_commands"], ()) | {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.02,
        "provider": provider,
        "available_node_types": {name: kind | {"node_config": {}} for name, kind in kinds.items()},
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }


def test_demand_adds_a_node_with_a_launcher_and_a_gateway_and_idleness_removes_it(tmp_path):
    with tempfile.TemporaryDirectory() as directory:
        ray = Ray(Path(directory))
        (tmp_path / "ray.json").write_text(json.dumps(autoscaling_config(ray.address)))
        env = {
            **WITH_NVML,
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            **dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], HEAD_ID),
        }
        config = {
            "models": dict.fromkeys("ab", instant(gpu=0.5, idle_sleep="1s")),
            "launchers": {"cpu_devices": 0},
            "autoscaling": {"enabled": True, "idle_time": "1s", "cooldown": "5s"},
        }
        with (
            ray.head(f"--autoscaling-config={tmp_path / 'ray.json'}", **env) as head,
            ray.serving(tmp_path, config) as server,
            Client(server.url) as admin,
            ThreadPoolExecutor() as pool,
        ):

            def ask(model, url=server.url, **fields):
                body = {"model": model, **fields}
                return httpx.post(f"{url}/v1/completions", json=body, timeout=180)

            def waits_for_autoscaler():
                reasons = [model.why_waiting or "" for model in admin.status().models]
                return all("autoscaler is to bring" in reason for reason in reasons)

            def raylets():
                return [p for p in head.tree() if title_of(p).partition(" ")[0].endswith("/raylet")]

            assert admin.status().launchers == []
            autoscaler = head.find(r".*/monitor\.py ")
            autoscaler.suspend()
            # The node is not idle, and so it stays, until these requests may finish.
            held = [pool.submit(ask, model, hold=str(tmp_path / "finish")) for model in "ab"]
            wait_for(waits_for_autoscaler)
            autoscaler.resume()
            [gateway] = wait_for(lambda: admin.status().gateways, 180)
            assert ask("a", f"http://127.0.0.1:{gateway.port}").json()["model"] == "a"
            assert len(raylets()) == 2
            (tmp_path / "finish").touch()
            assert [each.result().json()["model"] for each in held] == ["a", "b"]
            wait_for(lambda: not admin.status().launchers)
            wait_for(lambda: len(raylets()) == 1)
            log = Path(directory, "session_latest/logs/monitor.log").read_text()
            assert log.count("Launched 1 nodes") == 1  # Two halves took one GPU.
