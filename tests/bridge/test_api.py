"""How the API client finds and renews its credentials, against a mock API server."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import config

from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiClient, ApiError
from testkit.control_plane import ControlPlane


@asynccontextmanager
async def server_that_accepts(tokens):
    async def answer(request):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in tokens:
            return web.json_response(
                {"kind": "PodList", "metadata": {"resourceVersion": "1"}, "items": []}
            )
        return web.json_response({"message": "Unauthorized"}, status=401)

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/n/pods", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


# A credential plugin whose nth run gives token-n. It counts its runs in a file.
PLUGIN = """
import json, sys
with open(sys.argv[1], "a") as runs:
    runs.write(".")
    status = {"token": f"token-{runs.tell()}"}
print(json.dumps({"apiVersion": "v1", "kind": "ExecCredential", "status": status}))
"""


async def test_a_plugin_is_run_again_once_its_token_has_expired(tmp_path, monkeypatch):
    monkeypatch.setattr("k8s_bridge.kube.api._MIN_TOKEN_RENEWAL_GAP_S", 3600)
    tokens = ["token-1"]
    runs = tmp_path / "runs"
    async with server_that_accepts(tokens) as url:
        path = ControlPlane(tmp_path, url).write_kubeconfig("u", "")
        written = json.loads(path.read_text())
        plugin = {"apiVersion": "v1", "command": sys.executable, "args": ["-c", PLUGIN, str(runs)]}
        written["users"][0]["user"] = {"exec": plugin}
        path.write_text(json.dumps(written))
        api = await ApiClient.connect("n", path)
        await api.list(kinds.POD)
        tokens[:] = ["token-2"]
        assert await asyncio.gather(*(api.list(kinds.POD) for _ in range(5))) == [([], "1")] * 5
        tokens.clear()
        with pytest.raises(ApiError, match="Unauthorized"):
            await api.list(kinds.POD)
        await api.close()
    assert runs.read_text() == ".."


async def test_a_token_for_another_cluster_is_not_used(tmp_path):
    async with server_that_accepts(["new"]) as url:
        kubeconfig = ControlPlane(tmp_path, url).write_kubeconfig("u", "old")
        api = await ApiClient.connect("n", kubeconfig)
        ControlPlane(tmp_path, f"{url}/another").write_kubeconfig("u", "new")
        with pytest.raises(ApiError, match="Unauthorized"):
            await api.list(kinds.POD)
        await api.close()


@pytest.mark.parametrize("text", ["", "users: [", "just words"])
async def test_a_bad_kubeconfig_is_an_error_that_the_bridge_waits_out(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ApiError, match="no credentials for Kubernetes"):
        await ApiClient.connect("n", tmp_path / "config")


async def test_in_a_pod_the_api_server_is_reached_without_the_proxy(monkeypatch):
    async with server_that_accepts([""]) as url, server_that_accepts([]) as proxy:
        monkeypatch.setattr(config, "load_incluster_config", lambda to: setattr(to, "host", url))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "127.0.0.0/8")
        api = await ApiClient.connect("n")
        assert await api.list(kinds.POD) == ([], "1")
        await api.close()
