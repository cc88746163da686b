"""How gateways spread requests over replicas, in simulated time and with a fixed seed.

The balancers and the controller's table are the real ones. Gates report nothing here, so each
gateway knows the others' load only from the controller, up to two seconds late.
"""

import heapq
import json
from collections import Counter
from itertools import count, pairwise
from random import Random
from types import SimpleNamespace

import pytest

from fma_ray.controller.gateways.load_table import POPULAR_FOR_S, LoadTable
from fma_ray.gateway.balancing import balancer
from fma_ray.gateway.balancing.balancer import Balancer
from fma_ray.gateway.balancing.prefixes import prefix_hashes
from fma_ray.protocol.routing import LOAD_LIFETIME_S, ModelLoad, Route

SYSTEM = "You are the assistant of a bank. Be brief. " * 30
EVEN, UNEVEN, ONE = (1, 1, 1, 1), (7, 1, 1, 1), (1, 0, 0, 0)  # Each gateway's part of the entry.


def route(number):
    return Route(engine=f"engine-{number}", url="", secret="", node=f"node-{number}")


def chat(system, *texts):
    messages = [{"role": "user", "content": text} for text in texts]
    body = json.dumps({"system": system, "messages": messages}).encode()
    return prefix_hashes("/v1/messages", body, "m")


class Cluster:
    """Four nodes, each with a gateway and a replica of the model "m"."""

    def __init__(self, monkeypatch):
        self.now_s = 0.0
        self.random = Random(0)
        monkeypatch.setattr(balancer, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        monkeypatch.setattr(balancer, "Random", lambda: self.random)
        self.routes = [route(number) for number in range(4)]
        self.table = LoadTable()
        self.in_flight = [Counter() for _ in self.routes]
        cache = SimpleNamespace(routes={"m": self.routes})
        self.gateways = [
            Balancer(cache, SimpleNamespace(count=counts.__getitem__), f"node-{number}")
            for number, counts in enumerate(self.in_flight)
        ]
        self._ids = map(str, count())

    async def share_load(self, gateway, report):
        return self.table.exchange(gateway, report, self.now_s)

    async def exchange(self):
        for number, gateway in enumerate(self.gateways):
            await gateway.exchange(self, str(number))

    def choose(self, gateway, prefixes=(), holder=None):
        return self.gateways[gateway].choose("m", self.routes, prefixes, holder).engine

    async def hold(self, gateway, **requests):
        """Give a gateway so many requests for each of e0, e1..., and tell all the others."""
        self.in_flight[gateway].update({f"engine-{key[1]}": n for key, n in requests.items()})
        await self.exchange()
        await self.exchange()

    async def run(self, client, *, entry=EVEN, clients=64, seconds=60):
        """Run clients that each send one request at a time, which takes one to five seconds.

        `client` yields a request's conversation and prefixes. Return each conversation with the
        gateway and the engine of each of its requests, from the tenth second on.
        """
        served, order = [], count()
        due = [(self.random.random(), next(order), client(), None) for _ in range(clients)]
        heapq.heapify(due)
        for second in range(1, seconds):
            while due[0][0] < second:
                self.now_s, _, requests, ended = heapq.heappop(due)
                if ended:
                    self.in_flight[ended[0]][ended[1]] -= 1
                    self.gateways[ended[0]].remove_request("m", ended[2])
                conversation, prefixes = next(requests)
                [gateway] = self.random.choices(range(4), entry)
                begun = gateway, self.choose(gateway, prefixes), next(self._ids)
                self.in_flight[gateway][begun[1]] += 1
                self.gateways[gateway].add_request("m", begun[2], prefixes)
                end_s = self.now_s + self.random.uniform(1, 5)
                heapq.heappush(due, (end_s, next(order), requests, begun))
                if second > 10:
                    served.append((conversation, gateway, begun[1]))
            await self.exchange()
        return served


@pytest.fixture
def cluster(monkeypatch):
    return Cluster(monkeypatch)


def unevenness(served):
    counts = Counter(engine for _, _, engine in served)
    return max(abs(counts[f"engine-{n}"] * 4 / len(served) - 1) for n in range(4))


def affinity(served):
    """Return the part of the later requests that reach the engine of the one before."""
    ordered = sorted(served, key=lambda each: each[0])
    same = [a[2] == b[2] for a, b in pairwise(ordered) if a[0] == b[0]]
    return sum(same) / len(same)


def locality(served):
    return sum(engine == f"engine-{gateway}" for _, gateway, engine in served) / len(served)


def conversations(system):
    numbers = count()

    def client():
        for number in numbers:
            texts = [f"This is customer {number}, and I have a question about my account."] * 2
            for turn in range(5):
                yield number, chat(system, "".join(texts), *["Go on."] * turn)

    return client


def repeating(prefixes):
    return lambda: ((0, prefixes) for _ in count())


@pytest.mark.parametrize(
    ("system", "entry"), [("", EVEN), (SYSTEM, UNEVEN), (SYSTEM, ONE)], ids=lambda v: str(v)[:12]
)
async def test_conversations_spread_and_each_keeps_its_replica(cluster, system, entry):
    served = await cluster.run(conversations(system), entry=entry, seconds=200)
    assert unevenness(served) < 0.15
    assert affinity(served) > 0.9


async def test_different_questions_about_a_document_reach_one_replica(cluster):
    def client():
        for question in count():
            document = cluster.random.randrange(100)
            yield document, chat(f"Document {document}. {SYSTEM}", f"Question {question}?")

    assert affinity(await cluster.run(client)) > 0.9


@pytest.mark.parametrize("clients", [8, 64])
@pytest.mark.parametrize("entry", [EVEN, UNEVEN, ONE])
@pytest.mark.parametrize("prefixes", [[], chat(SYSTEM, "Hi")], ids=["no prefix", "one hot prompt"])
async def test_other_requests_spread_wherever_they_enter(cluster, prefixes, entry, clients):
    served = await cluster.run(
        repeating(prefixes), entry=entry, clients=clients, seconds=10 + 2000 // clients
    )
    assert unevenness(served) < 0.15


async def test_most_requests_without_a_prefix_stay_on_their_node(cluster):
    assert [cluster.choose(gateway) for gateway in range(4)] == [f"engine-{n}" for n in range(4)]
    assert locality(await cluster.run(repeating([]))) > 0.6


async def test_a_gateway_avoids_a_replica_that_others_keep_busy_until_their_report_is_old(cluster):
    await cluster.hold(1, e0=3)
    assert {cluster.choose(0) for _ in range(100)} == {"engine-1", "engine-2", "engine-3"}
    cluster.now_s += LOAD_LIFETIME_S
    assert cluster.choose(0) == "engine-0"


async def test_a_gates_report_outweighs_the_controllers_for_a_second(cluster):
    await cluster.hold(1, e0=3)
    cluster.gateways[0].on_gate_report("engine-0", 0)
    cluster.now_s += 0.5
    await cluster.exchange()
    assert cluster.choose(0) == "engine-0"
    cluster.now_s += 1
    await cluster.exchange()
    assert cluster.choose(0) != "engine-0"


async def test_gateways_with_the_same_old_report_do_not_all_take_the_idle_replica(cluster):
    await cluster.hold(3, e0=30, e1=30, e2=30)
    chosen = Counter(cluster.choose(gateway) for gateway in range(3) for _ in range(200))
    assert 0.4 < chosen["engine-3"] / chosen.total() < 0.6


@pytest.mark.parametrize("by", ["prefix", "holder"])
async def test_a_conversation_leaves_a_replica_only_while_that_is_much_busier(cluster, by):
    prefixes, holder = ([7], None) if by == "prefix" else ([], cluster.routes[2])
    home = cluster.choose(0, prefixes, holder)
    await cluster.hold(1, e0=10, e1=10, e2=10, e3=10)
    await cluster.hold(1, **{f"e{home[-1]}": 7})
    assert {cluster.choose(gateway, prefixes, holder) for gateway in range(4)} == {home}
    await cluster.hold(1, **{f"e{home[-1]}": 1})
    instead = {cluster.choose(gateway, prefixes, holder) for gateway in range(4)}
    assert home not in instead
    assert len(instead) == 1 or by == "holder"


def test_a_replica_that_comes_or_goes_moves_only_its_own_conversations(cluster):
    before = [cluster.choose(0, [prefix]) for prefix in range(1000)]
    cluster.routes.insert(0, route(4))
    after = [cluster.choose(0, [prefix]) for prefix in range(1000)]
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved) == {"engine-4"}
    assert 150 < len(moved) < 250


def report(requests, prefixes):
    return {"m": ModelLoad(requests={"a": requests, "b": 0}, prefixes=prefixes)}


def test_a_prefix_is_popular_by_the_requests_of_all_gateways_and_stays_so_for_a_while():
    table = LoadTable()
    assert table.exchange("one", report(3, {7: 3}), 0).popular == {"m": set()}
    assert table.exchange("other", report(4, {7: 3, 8: 1}), 0).popular == {"m": {7}}
    assert table.exchange("one", report(0, {}), POPULAR_FOR_S - 1).popular == {"m": {7}}
    assert table.exchange("one", report(0, {}), POPULAR_FOR_S).popular == {"m": set()}


def test_the_table_keeps_few_popular_prefixes_and_none_of_a_model_that_has_gone():
    table = LoadTable()
    assert len(table.exchange("one", report(9, dict.fromkeys(range(999), 9)), 0).popular["m"]) < 999
    table.exchange("one", {}, 1)
    table.exchange("one", {}, POPULAR_FOR_S)
    assert not table._totals


def test_a_prefix_that_is_a_small_part_of_the_load_is_not_popular():
    shared = LoadTable().exchange("one", report(100, {7: 29, 8: 30}), 0)
    assert shared.popular == {"m": {8}}


def test_a_report_replaces_the_last_one_and_a_dead_gateways_is_forgotten():
    table = LoadTable()
    table.exchange("dead", report(9, {}), 0)
    table.exchange("dead", report(5, {}), 0)
    assert table.exchange("one", report(1, {}), 1).others == {"a": 5, "b": 0}
    assert table.exchange("one", report(1, {}), LOAD_LIFETIME_S).others == {"a": 0, "b": 0}
