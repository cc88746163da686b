"""The informer, against a mock API server, since a real one does not fail on demand."""

import asyncio
import json

from aiohttp import web
from aiohttp.test_utils import TestServer

from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import ApiClient
from k8s_bridge.kube.informer import Informer
from testkit.control_plane import ControlPlane


def pod(name, version):
    return {"metadata": {"name": name, "uid": name, "resourceVersion": str(version)}}


def list_response(version, *items, **metadata):
    metadata["resourceVersion"] = str(version)
    return web.json_response({"kind": "PodList", "metadata": metadata, "items": items})


def watch_response(*events):
    lines = [json.dumps({"type": event_type, "object": obj}) + "\n" for event_type, obj in events]
    return web.Response(text="".join(lines))


async def test_it_pages_honours_429_resumes_from_a_bookmark_and_lists_again_after_410(tmp_path):
    responses = [
        web.Response(status=429, headers={"Retry-After": "1"}),
        list_response(5, pod("a", 1), **{"continue": "more"}),
        list_response(5, pod("b", 2)),
        watch_response(("MODIFIED", pod("a", 6)), ("BOOKMARK", pod("", 7))),
        watch_response(("ERROR", {"code": 410})),
        list_response(20, pod("a", 6), pod("c", 9)),
    ]
    request_times_s = []
    requested_versions = []
    changes = []
    out_of_responses = asyncio.Event()

    async def respond(request):
        request_times_s.append(asyncio.get_running_loop().time())
        requested_versions.append(request.query.get("resourceVersion"))
        if not responses:
            out_of_responses.set()
            await asyncio.Future()
        return responses.pop(0)

    def on_change(old, new):
        if old and new:
            changes.append(f"updated {objects.name(new)}")
        else:
            changes.append(f"added {objects.name(new)}" if new else f"deleted {objects.name(old)}")

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/n/pods", respond)
    async with TestServer(app, host="127.0.0.1") as server:
        plane = ControlPlane(tmp_path, f"http://127.0.0.1:{server.port}")
        api = await ApiClient.connect("n", plane.write_kubeconfig("user", "token"))
        running = asyncio.create_task(Informer(api, kinds.POD, on_change).run())
        await asyncio.wait_for(out_of_responses.wait(), 30)
        running.cancel()
        await api.close()
    assert request_times_s[1] - request_times_s[0] >= 0.99
    assert requested_versions == [None, None, None, "5", "7", None, "20"]
    assert changes == ["added a", "added b", "updated a", "deleted b", "added c"]


def test_an_older_version_neither_replaces_a_newer_one_nor_undoes_a_deletion():
    informer = Informer(None, kinds.POD, lambda old, new: None)
    informer.put(pod("a", 10))
    informer.put(pod("a", 9))
    assert informer.items == {"a": pod("a", 10)}
    informer.remove(pod("a", 12))
    informer.put(pod("a", 11))
    assert informer.items == {}
