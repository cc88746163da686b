"""For a real GPU. Needs pytest, torch, transformers and NVML, but neither Ray nor vLLM.

Run `python -m pytest tests/gpu -s` to see the measurements.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from fma_ray import devices
from fma_ray.errors import FmaError
from fma_ray.launcher.footprint import Footprint
from fma_ray.processes.log import Log
from fma_ray.processes.zygote import Call, Interpreter, Zygote, ZygoteError
from fma_ray.protocol.shares import CONTEXT_BYTES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ENV = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
INTERPRETER = Interpreter(sys.executable, tuple((os.environ | ENV).items()), str(ROOT))


@pytest.fixture
def gpu():
    try:
        return devices.find_gpus(["0"])[0]
    except FmaError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")


@asynccontextmanager
async def forked_model(folder, device, tier="host"):
    """Yield the process, and a function that gives it an order."""
    log = Log(folder / "log")
    preload = Call("tests.gpu.jobs:import_libraries")
    zygote = Zygote(INTERPRETER, log, preload, check_cuda=device == "cuda")
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    with theirs:
        job = Call("tests.gpu.jobs:obey", {"device": device, "tier": tier, "folder": str(folder)})
        process = await zygote.fork(job, theirs, log, {"CUDA_VISIBLE_DEVICES": "0"})

    async def order(word):
        writer.write(f"{word}\n".encode())
        answer = await reader.readline()
        assert answer, log.postmortem()
        result, seconds = json.loads(answer)
        print(f"{word} on {device}: {seconds * 1000:.0f} ms")
        return result

    try:
        yield process, order
    finally:
        writer.close()
        process.terminate()
        await process.ended
        await zygote.close()


@pytest.mark.parametrize(("device", "tier"), [("cpu", "host"), ("cuda", "host"), ("cuda", "disk")])
def test_a_fork_from_before_cuda_runs_a_model_that_a_sleep_does_not_change(
    request, tmp_path, device, tier
):
    """On a CPU too, so that this file's own machinery is tried on every machine."""
    if device == "cuda":
        request.getfixturevalue("gpu")

    async def main():
        async with forked_model(tmp_path, device, tier) as (_, order):
            before = await order("greedy")
            assert "id" in await order("store")
            for moves in (False, False, True):
                await order("sleep")
                assert not moves or "id" in await order("move")
                await order("wake")
                assert await order("greedy") == before

    asyncio.run(main())


def test_nvml_sees_a_sleep_free_the_weights_and_a_stop_free_the_rest(gpu, tmp_path):
    async def main():
        empty = devices.read_memory(gpu)
        async with forked_model(tmp_path, "cuda") as (process, order):
            weight_bytes = await order("size")
            await order("greedy")
            awake = devices.read_memory(gpu)
            started = Footprint.after_start(empty, awake, process.pids())
            await order("store")
            await order("sleep")
            asleep = devices.read_memory(gpu)
            slept = started.after_sleep(awake, asleep, process.pids())
        print(f"{gpu.name}: weights {weight_bytes}, {slept}")
        assert started.awake_bytes >= weight_bytes
        assert asleep.free_bytes - awake.free_bytes >= 0.99 * weight_bytes
        assert 0 < slept.residue_bytes <= CONTEXT_BYTES
        assert devices.read_memory(gpu).free_bytes >= empty.free_bytes - 2**26

    asyncio.run(main())


def test_the_canary_catches_an_import_that_initialises_cuda(gpu, tmp_path):
    async def main():
        preload = Call("tests.gpu.jobs:initialise_cuda")
        zygote = Zygote(INTERPRETER, Log(tmp_path / "log"), preload, check_cuda=True)
        with pytest.raises(ZygoteError, match="CUDA does not initialise in a fork"):
            await zygote.ready()
        await zygote.close()

    asyncio.run(main())


def test_the_torch_engines_imports_leave_cuda_alone():
    for needed in ("pydantic", "uvicorn"):
        pytest.importorskip(needed)
    script = "from tests.gpu import jobs; jobs.preload_as_if_on_a_gpu()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_these_tests_import_no_server_library():
    script = (
        "import sys, tests.conftest, tests.gpu.test_gpu, benchmarks.gpu_switch; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"ray", "vllm", "aiohttp", "pydantic", "uvicorn"} & set(loaded)
