"""Lists and watches, against a server that gives faults that a real one will not on demand."""

import asyncio
import json

from aiohttp import web
from aiohttp.test_utils import TestServer

from k8s_bridge import kinds
from k8s_bridge.api import Api
from k8s_bridge.cache import Cache
from tests.support.control_plane import ControlPlane
from tests.support.stack import eventually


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
