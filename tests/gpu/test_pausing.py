"""The torch engine's pauses behind a real launcher, controller and gateway, on a real GPU.

These also need pydantic, uvicorn, starlette, msgspec and python-multipart, but not Ray. The model
has random weights, so nothing is downloaded. Add `-s` to see the measurements.
"""

import asyncio
import json
import time

import pytest

from fma_ray import devices

pytestmark = pytest.mark.slow


async def stream(server, model, tokens, started=None, **fields):
    """Return the text of a streamed completion, and the seconds to its first token."""
    request = {"prompt": "w1 w2 w3", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body = {"model": model} | request | fields
    began_s, first_s, text = time.monotonic(), None, ""
    async with server.http.stream("POST", "/v1/completions", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                text += json.loads(line[6:])["choices"][0]["text"]
                first_s = first_s or time.monotonic() - began_s
                if started:
                    started.set()
    assert len(text.split()) == tokens
    return text, first_s


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_paused_streams_end_as_unbroken_ones_do_and_hold_no_gpu_memory(
    request, tmp_path, save_model, device
):
    """This also runs on a CPU, so that the test itself is tested where there is no GPU."""
    pytest.importorskip("pydantic")
    from testkit.stack import stack

    on_gpu = device == "cuda"
    held = [request.getfixturevalue("gpu")] if on_gpu else devices.cpu_slots(1, "test")
    model = {"model": save_model(on_gpu), "engine": "torch", "args": "--dtype float32"}
    model |= {"gpu": 1, "max_wait": 0, "share_engine": False}
    samplings = [{"temperature": 0}, {"temperature": 1, "seed": 7}]
    tokens = 400 if on_gpu else 100

    async def main():
        async with stack(tmp_path, {"a": model, "b": model}, held=held) as server:
            unbroken = await asyncio.gather(*(stream(server, "a", tokens, **s) for s in samplings))
            await stream(server, "b", 1)
            idle_residue = (await server.engines())["a"].residue_bytes

            # With this, `a` has a request to pause however late the first one for `b` is.
            longest = asyncio.create_task(stream(server, "a", 2000, temperature=0))
            started = asyncio.Event()
            streams = asyncio.gather(
                *(stream(server, "a", tokens, started, **s) for s in samplings)
            )
            await started.wait()
            first_tokens_s, residues = [], []
            for _ in range(5):
                _, first_s = await stream(server, "b", 1)
                first_tokens_s.append(round(first_s, 3))
                residues.append((await server.engines())["a"].residue_bytes)
                awake = asyncio.ensure_future(server.until("a", state="awake"))
                await asyncio.wait([longest, awake], return_when=asyncio.FIRST_COMPLETED)
                awake.cancel()
            longest.cancel()

            print(f"First tokens of b: {first_tokens_s}. Residue of a: {idle_residue}, {residues}")
            print(await server.reasons("a", "resume"))
            assert await server.reasons("a", "pause")
            assert [text for text, _ in await streams] == [text for text, _ in unbroken]
            if on_gpu:
                assert max(filter(None, residues)) <= idle_residue + 2**26

    asyncio.run(main())
