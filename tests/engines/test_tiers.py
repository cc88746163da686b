"""Real engines with a real model, whose weight images move between host memory and the disk."""

import asyncio
import os
import signal
from pathlib import Path

import psutil
import pytest

from fma_ray import devices
from fma_ray.protocol.memory import HOST_IMAGE_NAME
from testkit.stack import eventually, stack
from testkit.timing import long_timeouts  # noqa: F401
from tests.engines.vllm_engine import ONE_THREAD

pytestmark = pytest.mark.slow

GPT2 = "distilbert/distilgpt2"
MIB = 2**20


@pytest.fixture
def serve(tmp_path, model_directory):
    """Give a function that starts a stack in which every model is GPT-2 on the torch engine."""

    def serve(models, slots=1, **sections):
        defaults = {"model": model_directory(GPT2), "engine": "torch", "gpu": 1}
        models = {name: defaults | overrides for name, overrides in models.items()}
        env = {"XDG_CACHE_HOME": str(tmp_path / "cache")} | ONE_THREAD
        return stack(tmp_path, models, held=devices.cpu_slots(slots, "test"), env=env, **sections)

    return serve


async def complete(s, model):
    """Return how the model's engine became ready, and its greedy text."""
    response = await s.ask(model, prompt="The quick brown fox", temperature=0, max_tokens=3)
    return response.headers["x-fma-start"], response.json()["choices"][0]["text"]


async def launcher_status(s):
    return (await s.controller.admin.status()).launchers[0]


def image_inodes(pid):
    """Return the inode of each weight image that a process has open, in either tier."""
    inodes = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        target = str(link.readlink()) if link.exists() else ""
        if HOST_IMAGE_NAME in target or "cache/fma-ray" in target:
            inodes.add(link.stat().st_ino)
    return inodes


async def test_a_sleeper_goes_to_the_disk_and_back_and_a_crash_leaves_nothing(serve, tmp_path):
    # Beside the processes, the budget has room for a's image (313 MiB) or b's (157 MiB), not both.
    models = {"a": {}, "b": {"args": "--dtype bfloat16"}}
    async with serve(models, budgets={"host_memory": "660MiB"}) as s:
        texts = {model: (await complete(s, model))[1] for model in "ab"}
        await s.controller.admin.sleep("b")
        engines = await s.engines()
        assert (engines["a"].tier, engines["b"].tier) == ("host", "disk")
        assert (await launcher_status(s)).disk_bytes == engines["b"].image_bytes
        for model in "ab":
            assert await complete(s, model) == ("hot", texts[model])

        # Once `b` is used far more than `a`, their images change places.
        for _ in range(12):
            (await s.ask("b", prompt="The", max_tokens=1)).raise_for_status()
        await s.controller.admin.sleep("b")
        await s.until("b", tier="host")
        on_disk = await s.until("a", tier="disk")
        assert "b is used far more" in (await s.reasons("a", "move"))[0]
        assert psutil.Process(on_disk.pid).memory_info().rss < 400 * MIB
        for model in "ba":
            assert await complete(s, model) == ("hot", texts[model])
        assert await s.reasons("a", "evict") + await s.reasons("b", "evict") == []

        os.kill(on_disk.pid, signal.SIGKILL)

        async def disk_is_free():
            return (await launcher_status(s)).disk_bytes == 0

        await eventually(disk_is_free)
        assert list((tmp_path / "cache/fma-ray").iterdir()) == []


async def test_replicas_share_one_image_and_a_disk_that_fails_harms_nothing(serve, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/fma-ray").touch()  # This file is in the way of the images' directory.
    async with serve({"a": {"replicas": {"min": 2}, "sleep_level": 2}}, slots=2) as s:
        await s.ready()
        _, text = await complete(s, "a")
        # Without replicas.min, the model is allowed to sleep.
        unpinned = s.config.models["a"].model_dump() | {"replicas": {"max": 2}}
        assert (await s.apply({"a": unpinned})).status_code == 200
        assert await asyncio.wait_for(s.controller.admin.sleep("a"), 60) == "asleep"
        launcher = await launcher_status(s)
        first, second = launcher.engines
        assert (first.tier, second.tier, launcher.disk_bytes) == ("host", "host", 0)
        assert len(image_inodes(first.pid) | image_inodes(second.pid)) == 1
        assert launcher.host_bytes < 2 * first.image_bytes
        assert "its weights stay where they are" in (await s.reasons("a", "move"))[0]
        assert await complete(s, "a") == ("hot", text)
