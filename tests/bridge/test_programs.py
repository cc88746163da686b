"""The programs `fma requester` and `fma provider`."""

import asyncio
import hashlib
import json
import subprocess
import tracemalloc
from contextlib import suppress

import httpx
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, TestClient, TestServer

from k8s_bridge import names
from k8s_bridge.programs.provider import Provider
from testkit.processes import FMA, ROOT, environment, running, unused_port, wait_for


def request(port, path, method="GET", content=None):
    url = f"http://127.0.0.1:{port}{path}"
    return httpx.request(method, url, content=content, verify=False, timeout=60)


def status_of(port, path, method="GET", content=None):
    with suppress(httpx.TransportError):
        return request(port, path, method, content).status_code


def test_the_requester_names_its_gpus_and_is_ready_when_told(tmp_path):
    probes = unused_port()
    admin = unused_port()
    (tmp_path / "1").write_text(str(3 * 2**30))  # The NVML double shows this as in use.
    env = {"POD_IP": "127.0.0.1", "PROBES_PORT": str(probes), "SPI_PORT": str(admin)}
    env |= {"PYTHONPATH": f"{ROOT}:{ROOT}/testkit/doubles/nvml", "GPU_LEDGER": str(tmp_path)}
    with running(
        [FMA, "requester"], tmp_path / "log", environment(**env, NVIDIA_VISIBLE_DEVICES="void")
    ) as stub:
        wait_for(lambda: status_of(admin, "/ready") == 404)
        assert request(admin, "/v1/dual-pods/accelerators").json() == ["GPU-aaaa-0", "GPU-bbbb-1"]
        assert request(admin, "/v1/dual-pods/accelerator-memory-usage").json() == {
            "GPU-aaaa-0": 3072,
            "GPU-bbbb-1": 0,
        }
        seen = [status_of(probes, "/ready")]
        for state in ("ready", "unready"):
            assert status_of(probes, f"/v1/become-{state}", "POST") == 404
            status_of(admin, f"/v1/become-{state}", "POST")
            seen.append(status_of(probes, "/ready"))
        assert seen == [503, 200, 503]
        chunks = [("0", "one "), ("2", "e two"), ("0", "one"), ("8", "gap"), ("-1", "x"), ("", "x")]
        sent = [status_of(admin, f"/v1/set-log?startPos={at}", "POST", text) for at, text in chunks]
        assert sent == [200] * 3 + [400] * 3
        assert (tmp_path / "log").read_text() == "one two"
        assert status_of(admin, "/v1/proxy/config", "PUT") == 501
        libraries = " ".join(m.path for m in psutil.Process(stub.process.pid).memory_maps())
        assert not any(heavy in libraries for heavy in ("/ray/", "/torch/", "/pydantic_core/"))
        status_of(admin, "/v1/become-ready", "POST")
        stub.process.terminate()  # It holds its GPUs until it is told that the engine sleeps.
        assert [status_of(probes, "/ready") for _ in range(5)] == [200] * 5
        status_of(admin, "/v1/become-unready", "POST")
        assert stub.process.wait(30) == 0


async def test_a_provider_with_presets_keeps_no_body_while_its_engine_answers(tmp_path):
    body = json.dumps({"model": "preset", "prompt": "." * 2**20}).encode()
    received, may_answer = asyncio.Queue(), asyncio.Event()

    async def answer(request):
        received.put_nowait(sum([len(chunk) async for chunk in request.content.iter_any()]))
        await may_answer.wait()
        return web.Response()

    async def chunks():
        yield body

    provider = TestClient(TestServer(Provider(tmp_path).app))
    async with RawTestServer(answer) as engine, provider:
        (tmp_path / "url").write_text(str(engine.make_url("")))
        (tmp_path / "secret").write_text("secret")
        token = {"authorization": f"Bearer {hashlib.sha256(b'secret').hexdigest()}"}
        listed = {"preset": {"model": "a", "preset": {}}}
        await provider.put(names.PROVIDER_SERVING, json=listed, headers=token)
        tracemalloc.start()
        asking = asyncio.gather(
            *(provider.post("/v1/completions", data=chunks()) for _ in range(20))
        )
        sent_bytes = sum([await received.get() for _ in range(20)])
        held_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        may_answer.set()
        assert {response.status for response in await asking} == {200}
    assert held_bytes < sent_bytes / 2


@pytest.mark.parametrize(
    ("program", "env", "message"),
    [
        ("requester", {"SPI_PORT": "http"}, "SPI_PORT should be a port number (found 'http').\n"),
        ("provider", {}, "PROVIDER_SECRET is not set. This runs in Pods that the bridge makes.\n"),
    ],
)
def test_a_bad_setting_gives_a_one_line_error(program, env, message):
    done = subprocess.run(
        [FMA, program], env=environment(**env), capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (1, message)
