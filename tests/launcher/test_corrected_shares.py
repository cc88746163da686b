"""A real launcher and controller correct an estimate that is too low, while a request waits."""

import pytest

from fma_ray import devices
from fma_ray.engines import driver_registry
from testkit.doubles import misjudged
from testkit.stack import stack

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(nvml, tmp_path, monkeypatch):
    """Return a function that opens a stack on one GPU, from each model's flags."""
    monkeypatch.setitem(driver_registry.BUILT_IN, misjudged.PATH, misjudged.DRIVER)
    (weights := tmp_path / "weights").mkdir()

    def open_stack(**args):
        each = {"model": str(weights), "engine": misjudged.PATH}
        models = {name: each | {"args": flags} for name, flags in args.items()}
        return stack(tmp_path, models, held=devices.find_gpus(["0"]))

    return open_stack


async def test_an_embedder_that_outgrows_its_share_still_ends_up_beside_the_chat_model(serve):
    async with serve(
        chat="--estimate 6 --takes 6", embed="--estimate 1 --takes 4 --no-cache"
    ) as server:
        assert (await server.ask("chat")).is_success
        await server.controller.admin.wake("embed")
        [reason] = await server.reasons("embed", "stop")
        assert "2.0 GiB" in reason
        assert (await server.ask("chat")).is_success
        assert await server.states() == {"chat": "awake", "embed": "awake"}
        assert await server.reasons("embed", "fail") == []


async def test_a_model_that_outgrows_the_gpu_fails_with_the_cause(serve):
    async with serve(
        chat="--estimate 6 --takes 30", embed="--estimate 1 --takes 1 --no-cache"
    ) as server:
        response = await server.ask("chat")
        assert "ran out of memory" in response.json()["error"]["message"]
        assert len(await server.reasons("chat", "start")) == 2
