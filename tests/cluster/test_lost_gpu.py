"""One GPU that NVML cannot read does not take its node's other GPUs with it."""

import tempfile
from pathlib import Path

import httpx
import pytest

from fma_ray import Client
from testkit.ray_cluster import WITH_NVML, Ray
from testkit.stack import instant

pytestmark = pytest.mark.slow


def test_the_other_gpu_serves_and_the_status_says_why_this_one_does_not(tmp_path):
    with tempfile.TemporaryDirectory() as directory:  # Short, for the sake of Ray's socket paths.
        ray = Ray(Path(directory))
        with (
            ray.head("--num-gpus=2", **WITH_NVML, LOST_GPU="0"),
            ray.serving(tmp_path, {"models": {"a": instant()}}) as server,
            Client(server.url) as admin,
        ):
            body = {"model": "a", "echo": 1}
            response = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)
            assert response.json()["env"]["CUDA_VISIBLE_DEVICES"] == "1"
            status = admin.status()
            assert [device.id for device in status.launchers[0].devices] == ["GPU-bbbb-1"]
            assert "GPU 0 is not used, because NVML cannot read it: GPU is lost" in str(
                status.notes
            )
