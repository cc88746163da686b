"""Automatic shares against the memory that engines really take on a GPU.

These need what test_pausing.py does, and vLLM's cases also need a GPU build of vLLM. The weights
are random, so nothing is downloaded. Add `-s` to see the estimates beside the measurements.
"""

import asyncio
from dataclasses import replace

import pytest

from fma_ray import devices
from tests.gpu.forked_code import save_encoder

pytestmark = pytest.mark.slow

CONTEXT = 2048  # That of the chat models.
# These also run on a CPU, so that the tests themselves are tested where there is no GPU.
ENGINES = [("torch", "cpu"), ("torch", "cuda"), ("vllm", "cuda")]


@pytest.fixture
def serve(request, tmp_path, save_model):
    """Return a function that opens a stack of an embedder, and chat models with these names."""
    pytest.importorskip("pydantic")
    from testkit.stack import stack

    def open_stack(names, engine, device):
        on_gpu = device == "cuda"
        held = [request.getfixturevalue("gpu")] if on_gpu else devices.cpu_slots(1, "test")
        if engine == "vllm":
            pytest.importorskip("vllm")
        save_encoder(encoder := tmp_path / "encoder")
        model = {"model": save_model(on_gpu), "engine": engine, "share_engine": False}
        embedder = {"embed": model | {"model": str(encoder)}}
        return stack(tmp_path, dict.fromkeys(names, model) | embedder, held=held)

    return open_stack


async def fill_context(server, model):
    """Send a request that takes nearly all of the model's context."""
    prompt = " ".join(["w1"] * (CONTEXT - 16))
    response = await server.ask(model, prompt=prompt, max_tokens=8)
    assert response.status_code == 200, response.text


async def embed_a_batch(server):
    body = {"model": "embed", "input": [" ".join(["w1"] * 500)] * 32}
    response = await server.http.post("/v1/embeddings", json=body)
    assert response.status_code == 200, response.text


def gpu_bytes_of(engine, gpu):
    """Return what NVML lists for the engine's processes, or None if it lists them as others."""
    import psutil

    process = psutil.Process(engine.pid)
    pids = [each.pid for each in (process, *process.children(recursive=True))]
    return devices.read_memory(gpu).held_by(pids)


@pytest.mark.parametrize(("engine", "device"), ENGINES)
def test_two_chat_models_and_an_embedder_stay_awake_together_under_load(serve, engine, device):
    async def main():
        async with serve("ab", engine, device) as server:
            for model in "ab":
                await fill_context(server, model)
            await embed_a_batch(server)  # It starts in what the chat models have left of the GPU.
            chats = (fill_context(server, model) for model in "ab" * 4)
            await asyncio.gather(embed_a_batch(server), *chats)
            assert await server.states() == dict.fromkeys(("a", "b", "embed"), "awake")
            for model in ("a", "b", "embed"):
                assert not await server.reasons(model, "sleep")
                assert not await server.reasons(model, "fail")
            inventory = await server.launcher.inventory()
            contexts = [each.max_model_len for each in inventory.measurements.values()]
            assert sorted(contexts) == [512, CONTEXT, CONTEXT]
            if device == "cuda":
                await assert_estimates_hold(server, inventory)

    asyncio.run(main())


async def assert_estimates_hold(server, inventory):
    """Check that each engine is within its share, and needs no more than was estimated."""
    profiles, statuses = await server.launcher.profile(server.config.models), await server.engines()
    for _, engine in inventory.engines:
        profile = profiles[engine.model]
        estimate = profile.weight_bytes + profile.overhead_bytes
        measured = inventory.measurements[engine.engine].fixed_bytes
        held = gpu_bytes_of(statuses[engine.model], inventory.devices[0])
        print(f"{engine.model}: estimated {estimate}, measured {measured}, holds {held}")
        assert measured <= 1.1 * estimate
        assert (held or 0) <= engine.share.size_bytes


@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_a_share_that_is_too_small_grows_while_the_request_waits(serve, monkeypatch, engine, gpu):
    from fma_ray.engines.driver_registry import BUILT_IN
    from fma_ray.protocol.profile import ModelKind

    driver = BUILT_IN[engine]
    true_profile = driver.profile

    def profile(summary, args, hardware):
        # Unlike a chat model, one of this kind is not given the GPU's spare memory.
        found = true_profile(summary, args, hardware)
        small = replace(found, weight_bytes=found.weight_bytes // 4, overhead_bytes=0)
        return replace(small, kind=ModelKind.TRANSCRIBE)

    monkeypatch.setattr(driver, "profile", profile)

    async def main():
        async with serve("ab", engine, "cuda") as server:
            await server.controller.admin.wake("a")
            print(starts := await server.reasons("a", "start"))
            assert len(starts) > 1
            assert (await server.states())["a"] == "awake"

    asyncio.run(main())
