"""Forking, sleeping and measuring memory on a real GPU. Without one, most of these are skipped.

They need only pytest, torch, transformers and NVML, and neither Ray, pydantic nor vLLM.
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
from fma_ray.launcher.memory.footprint import Footprint
from fma_ray.processes.log import ProcessLog
from fma_ray.processes.zygote import InterpreterSpec, Job, Zygote, ZygoteError
from fma_ray.protocol.shares import CONTEXT_BYTES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ENV = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
INTERPRETER = InterpreterSpec(sys.executable, tuple((os.environ | ENV).items()), str(ROOT))


@asynccontextmanager
async def forked_model(directory, device, tier="host"):
    """Fork a process that holds a model. Yield it, and a function that sends it a command."""
    log = ProcessLog(directory / "log")
    preload = Job("tests.gpu.forked_code:import_libraries")
    zygote = Zygote(INTERPRETER, log, preload, check_cuda=device == "cuda")
    test_end, child_end = socket.socketpair()
    reader, writer = await asyncio.open_unix_connection(sock=test_end)
    with child_end:
        arguments = {"device": device, "tier": tier, "directory": str(directory)}
        job = Job("tests.gpu.forked_code:run_commands", arguments)
        process = await zygote.fork(job, child_end, log, {"CUDA_VISIBLE_DEVICES": "0"})

    async def command(word):
        writer.write(f"{word}\n".encode())
        response = await reader.readline()
        assert response, log.error_tail()
        result, seconds = json.loads(response)
        print(f"{word} on {device}: {seconds * 1000:.0f} ms")
        return result

    try:
        yield process, command
    finally:
        writer.close()
        process.terminate()
        await process.ended
        await zygote.close()


@pytest.mark.parametrize(("device", "tier"), [("cpu", "host"), ("cuda", "host"), ("cuda", "disk")])
def test_a_forked_process_runs_a_model_whose_output_survives_sleeps(
    request, tmp_path, device, tier
):
    """This also runs on a CPU, so that this file's helpers are tested where there is no GPU."""
    if device == "cuda":
        request.getfixturevalue("gpu")

    async def main():
        async with forked_model(tmp_path, device, tier) as (_, command):
            before = await command("greedy")
            assert "id" in await command("store")
            for moves_image in (False, False, True):
                await command("sleep")
                if moves_image:
                    assert "id" in await command("move")
                await command("wake")
                assert await command("greedy") == before

    asyncio.run(main())


def test_nvml_sees_a_sleep_free_the_weights_and_a_stop_free_the_rest(gpu, tmp_path):
    async def main():
        empty = devices.read_memory(gpu)
        async with forked_model(tmp_path, "cuda") as (process, command):
            weight_bytes = await command("size")
            await command("greedy")
            awake = devices.read_memory(gpu)
            started = Footprint.after_start(empty, awake, process.pids())
            await command("store")
            await command("sleep")
            asleep = devices.read_memory(gpu)
            slept = started.after_sleep(awake, asleep, process.pids())
        print(f"{gpu.name}: weights {weight_bytes}, {slept}")
        assert started.awake_bytes >= weight_bytes
        assert asleep.free_bytes - awake.free_bytes >= 0.99 * weight_bytes
        assert 0 < slept.residue_bytes <= CONTEXT_BYTES
        assert devices.read_memory(gpu).free_bytes >= empty.free_bytes - 2**26

    asyncio.run(main())


def test_the_zygote_notices_an_import_that_initialises_cuda(gpu, tmp_path):
    async def main():
        preload = Job("tests.gpu.forked_code:initialise_cuda")
        zygote = Zygote(INTERPRETER, ProcessLog(tmp_path / "log"), preload, check_cuda=True)
        with pytest.raises(ZygoteError, match="CUDA does not initialise in a fork"):
            await zygote.ready()
        await zygote.close()

    asyncio.run(main())


def test_the_torch_engines_imports_leave_cuda_alone():
    for module in ("pydantic", "uvicorn"):
        pytest.importorskip(module)
    script = "from tests.gpu import forked_code; forked_code.preload_as_if_on_a_gpu()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_these_tests_import_no_server_library():
    script = "import sys, tests.conftest, tests.gpu.test_gpu; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"ray", "vllm", "aiohttp", "pydantic", "uvicorn"} & set(loaded)
