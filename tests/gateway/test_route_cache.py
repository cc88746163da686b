"""How a gateway chooses among a model's awake replicas."""

from fma_ray.gateway.inflight import InFlightTracker
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.protocol.routing import Route


def choice_of_a_new_gateway(in_flight):
    cache = RouteCache(None, {})
    for engine in "abcd":
        cache.add("model", Route(engine=engine, url="", secret=""))
    return cache.least_loaded("model", in_flight).engine


async def test_idle_gateways_spread_over_replicas_and_avoid_a_busy_one():
    in_flight = InFlightTracker()
    assert {choice_of_a_new_gateway(in_flight) for _ in range(200)} == set("abcd")
    async with in_flight.track("a"):
        assert {choice_of_a_new_gateway(in_flight) for _ in range(200)} == set("bcd")
