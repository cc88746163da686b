"""The rule that chooses a replica for a request. It does no I/O, and is given its randomness."""

from collections.abc import Sequence
from hashlib import blake2b
from random import Random

import msgspec

from fma_ray.protocol.routing import Route

# A replica is much busier if it has this many times the average load of the others, plus the slack.
# Hashing spreads requests by chance, and a lower bound would take that for overload.
MUCH_BUSIER_FACTOR = 1.25
MUCH_BUSIER_SLACK = 5
# A replica on the gateway's node is preferred up to this many times the average load.
LOCAL_FACTOR = 1.1


class Replica(msgspec.Struct, kw_only=True):
    """An awake engine and its requests in flight."""

    route: Route
    own: int  # From this gateway. The count is exact.
    others: int  # From all other gateways, as last reported.

    @property
    def load(self) -> int:
        return self.own + self.others


def choose(
    replicas: Sequence[Replica],
    *,
    prefix: int | None,
    holder: Route | None,
    node: str,
    random: Random,
) -> Route:
    """Return the route to one of `replicas`, of which there are at least two.

    `prefix` is the hash that the request is routed by, if it has one. `holder` is a replica that is
    known to have served its conversation last. `node` is the gateway's own.
    """
    total = sum(replica.load for replica in replicas)
    for replica in replicas:
        if replica.route == holder and not _is_much_busier(replica, total, len(replicas)):
            return replica.route
    if prefix is None:
        return _by_load(replicas, total, node, random).route
    return _by_prefix(replicas, total, prefix).route


def _is_much_busier(replica: Replica, total: int, count: int) -> bool:
    average_of_others = (total - replica.load) / (count - 1)
    return replica.load > MUCH_BUSIER_FACTOR * average_of_others + MUCH_BUSIER_SLACK


def _by_prefix(replicas: Sequence[Replica], total: int, prefix: int) -> Replica:
    """Return the replica that the prefix ranks first, or else the next that is not above average.

    This is rendezvous hashing: a replica that comes or goes changes the order of no two others.
    """
    ranked = sorted(replicas, key=lambda replica: _rank(prefix, replica.route.engine))
    if not _is_much_busier(ranked[0], total, len(ranked)):
        return ranked[0]
    return next(replica for replica in ranked if replica.load * len(ranked) <= total)


def _rank(prefix: int, engine: str) -> bytes:
    return blake2b(b"%d %s" % (prefix, engine.encode()), digest_size=8).digest()


def _by_load(replicas: Sequence[Replica], total: int, node: str, random: Random) -> Replica:
    """Return a local replica if that keeps the load even, and otherwise one with little load."""
    shuffled = random.sample(replicas, len(replicas))  # Or all gateways would break ties alike.
    least = min(shuffled, key=_load)
    local = min((each for each in shuffled if each.route.node == node), key=_load, default=None)
    if local and local.load <= max(least.load, LOCAL_FACTOR * (total + 1) / len(replicas) - 1):
        return local
    if any(replica.others for replica in replicas):
        # Other gateways have the same old reports, and would all pick the same replica. With the
        # better of two random ones, none gets more than twice its share until the next report.
        return min((each for each in shuffled[:2] if each is not local), key=_load)
    return least


def _load(replica: Replica) -> int:
    return replica.load
