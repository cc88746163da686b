"""Lists and watches, against a server that gives faults that a real one will not on demand."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from kubernetes.aio import config

from k8s_bridge import kinds
from k8s_bridge.api import Api, ApiError
from k8s_bridge.cache import Cache
from testkit.control_plane import ControlPlane
from testkit.stack import eventually


def pod(name, version):
    return {"metadata": {"name": name, "uid": name, "resourceVersion": str(version)}}


def page(version, *items, **metadata):
    return web.json_response(
        {"metadata": {"resourceVersion": str(version), **metadata}, "items": items}
    )


def events(*pairs):
    return web.Response(text="".join(json.dumps({"type": t, "object": o}) + "\n" for t, o in pairs))


async def test_it_pages_honours_429_resumes_from_a_bookmark_and_lists_again_after_410(tmp_path):
    replies = [
        web.Response(status=429, headers={"Retry-After": "1"}),
        page(5, pod("a", 1), **{"continue": "more"}),
        page(5, pod("b", 2)),
        events(("MODIFIED", pod("a", 6)), ("BOOKMARK", pod("", 7))),
        events(("ERROR", {"code": 410})),
        page(20, pod("a", 6), pod("c", 9)),
    ]
    asked, seen = [], []

    async def answer(request):
        asked.append((asyncio.get_running_loop().time(), request.query))
        return replies.pop(0) if replies else await asyncio.Future()

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/n/pods", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        kubeconfig = ControlPlane(tmp_path, f"http://127.0.0.1:{server.port}").write_kubeconfig(
            "u", "t"
        )
        api = await Api.connect("n", kubeconfig)
        cache = Cache(
            api,
            kinds.POD,
            lambda old, new: seen.append((bool(old), (new or old)["metadata"]["name"], bool(new))),
        )
        running = asyncio.create_task(cache.run())

        async def watching_again():
            return len(asked) == 7

        await eventually(watching_again)
        running.cancel()
        await api.close()
    assert asked[1][0] - asked[0][0] >= 0.99
    assert [query.get("resourceVersion") for _, query in asked] == [
        None,
        None,
        None,
        "5",
        "7",
        None,
        "20",
    ]
    assert seen == [
        (False, "a", True),
        (False, "b", True),
        (True, "a", True),
        (True, "b", False),
        (False, "c", True),
    ]


def test_the_reply_to_a_write_is_not_undone_by_older_news_nor_revives_the_dead():
    cache = Cache(None, kinds.POD, lambda old, new: None)
    cache.put(pod("a", 10))
    cache.put(pod("a", 9))
    assert cache.items == {"a": pod("a", 10)}
    cache.remove(pod("a", 12))
    cache.put(pod("a", 11))
    assert cache.items == {}


@asynccontextmanager
async def server_that_accepts(tokens):
    async def answer(request):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") in tokens:
            return page(1)
        return web.json_response({"message": "Unauthorized"}, status=401)

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/n/pods", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


PLUGIN = """
import json, sys
with open(sys.argv[1], "a") as runs:
    runs.write(".")
    status = {"token": f"token-{runs.tell()}"}
print(json.dumps({"apiVersion": "v1", "kind": "ExecCredential", "status": status}))
"""


async def test_a_plugin_is_run_again_once_its_token_has_expired(tmp_path):
    tokens, runs = ["token-1"], tmp_path / "runs"
    async with server_that_accepts(tokens) as url:
        path = ControlPlane(tmp_path, url).write_kubeconfig("u", "")
        written = json.loads(path.read_text())
        plugin = {"apiVersion": "v1", "command": sys.executable, "args": ["-c", PLUGIN, str(runs)]}
        written["users"][0]["user"] = {"exec": plugin}
        path.write_text(json.dumps(written))
        api = await Api.connect("n", path)
        await api.list(kinds.POD)
        tokens[:] = ["token-2"]
        assert await asyncio.gather(*(api.list(kinds.POD) for _ in range(5))) == [([], "1")] * 5
        tokens.clear()
        with pytest.raises(ApiError, match="Unauthorized"):
            await api.list(kinds.POD)
        await api.close()
    assert runs.read_text() == ".."


async def test_another_clusters_token_is_not_taken_up(tmp_path):
    async with server_that_accepts(["new"]) as url:
        api = await Api.connect("n", ControlPlane(tmp_path, url).write_kubeconfig("u", "old"))
        ControlPlane(tmp_path, f"{url}/another").write_kubeconfig("u", "new")
        with pytest.raises(ApiError, match="Unauthorized"):
            await api.list(kinds.POD)
        await api.close()


@pytest.mark.parametrize("text", ["", "users: [", "just words"])
async def test_a_bad_kubeconfig_is_an_error_that_the_bridge_waits_out(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ApiError, match="no credentials for Kubernetes"):
        await Api.connect("n", tmp_path / "config")


async def test_in_a_pod_the_api_server_is_reached_without_the_proxy(monkeypatch):
    async with server_that_accepts([""]) as url, server_that_accepts([]) as proxy:
        monkeypatch.setattr(config, "load_incluster_config", lambda to: setattr(to, "host", url))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "127.0.0.0/8")
        api = await Api.connect("n")
        assert await api.list(kinds.POD) == ([], "1")
        await api.close()
