"""Measure how the gateways of four Ray nodes spread requests, and what the death of one costs.

Each node has a gateway and one replica of a model on the instant engine, whose answers name its
process. The baseline is a gateway that always takes its own node's replica. Its figures follow from
where the same requests entered.
"""

import asyncio
import re
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from random import Random

import httpx

from benchmarks.figure import Figure, Target, table
from fma_ray import Client, ports
from testkit.load import Connection, StatusError, post
from testkit.processes import INSTANT, Program, title_of, unused_port, wait_for
from testkit.ray_cluster import Ray

_NODES = 4
_CLIENTS = 64
_ANSWER_S = (0.1, 0.4)  # An answer takes a random time in this range. Half of them are streams.
_LEAD_IN_S = 3  # In this time the gateways learn that a prefix is popular.
_TURNS = 4
_DOCUMENTS = 200
_LONG_TEXT = "You are the assistant of a bank, and answer its customers briefly. " * 60
_PID = re.compile(rb'"pid": ?(\d+)')
_GATEWAY_TITLE = r"ray::(ServeReplica|Gateway)"

# The parts of the requests that enter at each gateway. The first is the head's.
_EVEN, _UNEVEN, _ONE = (1, 1, 1, 1), (1, 7, 1, 1), (1, 0, 0, 0)

# One client's requests. Each has a number, which those that repeat a prefix share, and messages.
_Requests = Iterator[tuple[int, list[dict[str, str]]]]


@dataclass(frozen=True, kw_only=True)
class _Node:
    ray: Program
    url: str  # Its gateway's.


@dataclass(frozen=True, kw_only=True)
class _Served:
    """One request, with the numbers of the nodes at which it entered and that served it."""

    group: int
    entered: int
    served: int


@dataclass(frozen=True, kw_only=True)
class _Workload:
    title: str
    client: Callable[[Random], _Requests]
    entry: Sequence[int]
    seconds: float = 8
    judges_prefixes: bool = False


def _short_prompts(random: Random) -> _Requests:
    return ((number, [_user(f"Hello {number}")]) for number in iter(_numbers(random), None))


def _hot_prompt(_: Random) -> _Requests:
    return ((0, [_user(_LONG_TEXT)]) for _ in count())


def _chats(random: Random) -> _Requests:
    for number in iter(_numbers(random), None):
        messages = [{"role": "system", "content": _LONG_TEXT}, _user(f"I am customer {number}.")]
        for _ in range(_TURNS):
            yield number, messages
            messages = [*messages, {"role": "assistant", "content": "I see."}, _user("And then?")]


def _documents(random: Random) -> _Requests:
    for question in iter(_numbers(random), None):
        number = random.randrange(_DOCUMENTS)
        yield number, [_user(f"Document {number}: {_LONG_TEXT} Question {question}?")]


def _numbers(random: Random) -> Callable[[], int]:
    return lambda: random.getrandbits(48)


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


_WORKLOADS = (
    _Workload(title="short prompts", client=_short_prompts, entry=_EVEN),
    _Workload(title="short prompts, 70% through one gateway", client=_short_prompts, entry=_UNEVEN),
    _Workload(title="short prompts, all through one gateway", client=_short_prompts, entry=_ONE),
    _Workload(title="one long prompt, 70% through one gateway", client=_hot_prompt, entry=_UNEVEN),
    _Workload(
        title="chats with one long system prompt, 70% through one gateway",
        client=_chats,
        entry=_UNEVEN,
        seconds=25,
        judges_prefixes=True,
    ),
    _Workload(
        title=f"new questions about {_DOCUMENTS} documents",
        client=_documents,
        entry=_EVEN,
        judges_prefixes=True,
    ),
)


async def measure(directory: Path) -> AsyncIterator[Figure | str]:
    with _cluster(directory) as (nodes, node_of_pid):
        rows = []
        for workload in _WORKLOADS:
            served = await _run(workload, nodes, node_of_pid)
            for figure in _figures(workload, served):
                yield figure
            local = sum(each.entered == each.served for each in served) / len(served)
            uneven = _unevenness([each.served for each in served])
            rows.append([workload.title, f"{len(served):,}", f"{uneven:.1f}%", f"{local:.0%}"])
        yield table(("Traffic", "Requests", "From an even load", "Stayed on their node"), rows)
        for number in range(_NODES):
            yield await _kill_gateway(number, nodes)


@contextmanager
def _cluster(directory: Path) -> Iterator[tuple[list[_Node], dict[int, int]]]:
    """Yield the nodes, the head first, and the number of the node of each replica's process."""
    with ExitStack() as stack:
        ray = Ray(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fma-"))))
        head = stack.enter_context(ray.head())
        workers = [
            _Node(
                ray=stack.enter_context(ray.worker(gateway_port=port)),
                url=ports.http_url("127.0.0.1", port),
            )
            for port in [unused_port() for _ in range(_NODES - 1)]
        ]
        model = {"model": "none", "engine": INSTANT, "replicas": {"min": _NODES}}
        url = stack.enter_context(ray.serving(directory, {"models": {"a": model}})).url
        nodes = [_Node(ray=head, url=url), *workers]
        client = stack.enter_context(Client(url))

        def node_of_pid() -> dict[int, int]:
            engines = [engine for each in client.status().launchers for engine in each.engines]
            awake = {engine.pid for engine in engines if engine.state == "awake"}
            trees = enumerate(node.ray.tree() for node in nodes)
            found = {each.pid: n for n, tree in trees for each in tree if each.pid in awake}
            return found if len(set(found.values())) == _NODES else {}

        wait_for(lambda: all(map(_is_healthy, nodes)), 180)
        yield nodes, wait_for(node_of_pid, 180)


def _is_healthy(node: _Node) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{node.url}/-/healthz", verify=False).is_success
    return False


def _request(messages: object, random: Random) -> bytes:
    answer = {"chunks": 2, "interval_s": random.uniform(*_ANSWER_S)}
    fields = {"model": "a", "messages": messages, "stream": random.random() < 0.5, **answer}
    return post("/v1/chat/completions", fields)


async def _run(
    workload: _Workload, nodes: Sequence[_Node], node_of_pid: dict[int, int]
) -> list[_Served]:
    """Have each client send one request at a time, each through a gateway drawn anew."""
    served: list[_Served] = []
    counts_from_s = time.monotonic() + _LEAD_IN_S

    async def send_all(random: Random) -> None:
        connections = [await Connection.open(node.url) for node in nodes]
        for group, messages in workload.client(random):
            if (began_s := time.monotonic()) > counts_from_s + workload.seconds:
                break
            [entered] = random.choices(range(_NODES), workload.entry)
            await connections[entered].send(_request(messages, random))
            if began_s > counts_from_s:
                node = node_of_pid[int(_PID.findall(connections[entered].body)[0])]
                served.append(_Served(group=group, entered=entered, served=node))
        for connection in connections:
            connection.close()

    await asyncio.gather(*(send_all(Random(f"{workload.title}{n}")) for n in range(_CLIENTS)))
    return served


def _figures(workload: _Workload, served: Sequence[_Served]) -> Iterator[Figure]:
    by_group = sorted(served, key=lambda each: each.group)
    ours, baseline = [each.served for each in by_group], [each.entered for each in by_group]
    yield Figure(
        measure=f"The furthest of {_NODES} replicas from an even load: {workload.title}",
        ours=f"{_unevenness(ours):.1f}%",
        baseline=f"{_unevenness(baseline):.1f}%",
        value=_unevenness(ours),
        target=Target.at_most(15, "%"),
    )
    if workload.judges_prefixes:
        groups = [each.group for each in by_group]
        yield Figure(
            measure=f"Repeated prefixes that reach the same replica again: {workload.title}",
            ours=f"{_affinity(groups, ours):.1f}%",
            baseline=f"{_affinity(groups, baseline):.1f}%",
            value=_affinity(groups, ours),
            target=Target.at_least(90, "%"),
        )


def _unevenness(nodes: Sequence[int]) -> float:
    """Return by how many percent the node with the most or fewest requests differs from even."""
    counts = Counter(nodes)
    return 100 * max(abs(counts[node] * _NODES / len(nodes) - 1) for node in range(_NODES))


def _affinity(groups: Sequence[int], nodes: Sequence[int]) -> float:
    """Return the percentage of the requests that reach the node of their group's previous one."""
    pairs = pairwise(zip(groups, nodes, strict=True))
    same = [before == after for before, after in pairs if before[0] == after[0]]
    return 100 * sum(same) / len(same)


async def _kill_gateway(victim: int, nodes: Sequence[_Node]) -> Figure:
    """Send chats to every gateway, from before one is killed until after it is back."""
    sent, failed = Counter[int](), Counter[int]()
    is_over = asyncio.Event()

    async def send_all(entered: int, random: Random) -> None:
        chats = _chats(random)
        while not is_over.is_set():
            sent[entered] += 1
            if not await _is_served(nodes[entered], _request(next(chats)[1], random)):
                failed[entered] += 1
                await asyncio.sleep(_ANSWER_S[1])

    async with asyncio.TaskGroup() as clients:
        for number in range(_CLIENTS):
            clients.create_task(send_all(number % _NODES, Random(f"{victim} {number}")))
        await asyncio.sleep(1)
        down_s = await asyncio.to_thread(_kill_and_await_return, nodes[victim])
        await asyncio.sleep(2)
        is_over.set()
    own_sent, own_failed = sent.pop(victim), failed.pop(victim, 0)
    if not own_failed:
        raise RuntimeError("The process that was killed had no request, so it was no gateway.")
    whose = f"worker {victim}'s" if victim else "the head's"
    return Figure(
        measure=f"Requests to the other gateways that fail when {whose} is killed",
        ours=f"{failed.total()} of {sent.total():,}",
        baseline=f"{own_failed} of {own_sent:,} to that one, which is back in {down_s:.1f} s",
        value=failed.total(),
        target=Target.at_most(0),
    )


async def _is_served(node: _Node, request: bytes) -> bool:
    """Send a request on a new connection, and return whether its whole answer came."""
    with suppress(OSError, StatusError, RuntimeError):
        connection = await Connection.open(node.url)
        try:
            await connection.send(request)
        finally:
            connection.close()
        return b'"error"' not in connection.body
    return False


def _kill_and_await_return(node: _Node) -> float:
    """Kill the node's gateway with SIGKILL, and return the seconds until another one answers."""
    gateway = node.ray.find(_GATEWAY_TITLE)
    began_s = time.monotonic()
    gateway.kill()
    wait_for(lambda: not title_of(gateway))
    wait_for(lambda: _is_healthy(node), 120)
    return time.monotonic() - began_s
