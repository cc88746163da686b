"""What a gateway's cache of routes does with one that has failed."""

import asyncio

from fma_ray.gateway import route_cache
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.routing import Route, RouteUpdate
from fma_ray.tasks import Tasks
from testkit.stack import eventually

A, B, UNLISTED = (Route(engine=engine, url="", secret="") for engine in "abc")


class OneTable:
    """A controller whose route table never changes."""

    async def routes(self, after):
        if after is not None:
            await asyncio.Future()
        return RouteUpdate(version=1, routes={"model": [A, B]}, names=None)


async def test_a_dropped_route_returns_if_the_route_table_still_has_it(monkeypatch):
    monkeypatch.setattr(route_cache, "_DROPPED_FOR_S", 0)
    cache, tasks = RouteCache(OneTable(), {}), Tasks()
    tasks.spawn(cache.follow_controller())

    async def has_a():
        return A in cache.routes.get("model", ())

    await eventually(has_a)
    cache.add("model", UNLISTED)
    cache.drop("model", UNLISTED)
    cache.drop("model", A)
    assert cache.routes["model"] == [B]
    await eventually(has_a)
    assert cache.routes["model"] == [B, A]
    await tasks.cancel()
