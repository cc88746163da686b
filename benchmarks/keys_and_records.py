"""Measure what 1,000 keys and the request log cost, against a server that has neither.

The engine answers at once, so nothing hides the gateway's own time. Every key has a list of models
and both rate limits, which is the most work that a key can cause, and requests use them in turn.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, Target, median_ratio
from fma_ray import Client
from testkit.load import Connection, post, requests_per_second
from testkit.processes import INSTANT, serving

_KEYS = 1000
_NEVER_REACHED = 10**9
_ROUTE = "/v1/completions"
_REQUEST = {"model": "a", "prompt": "Hello"}
_CONNECTIONS = 64
_LATENCY_ROUNDS, _REQUESTS_EACH_ROUND = 60, 200
_RATE_ROUNDS = 15
# Records are delivered once a second. A round is timed only after a lead-in of that length, so that
# it includes the writing of as many records as it makes.
_LEAD_IN_S, _ROUND_S = 1, 2


class _Side:
    """One of the two servers, and the requests that it is sent."""

    def __init__(self, url: str, requests: Sequence[bytes]) -> None:
        self.url = url
        self.requests: Iterator[bytes] = cycle(requests)
        self.latencies_s: list[float] = []  # The median of each round.
        self.rates: list[float] = []


async def measure(directory: Path) -> AsyncIterator[Figure]:
    with ExitStack() as stack:
        off = _Side(_serve(stack, directory / "off", False), [post(_ROUTE, _REQUEST)])
        url = _serve(stack, directory / "on", True)
        client = stack.enter_context(Client(url))
        on = _Side(url, [_request_with_new_key(client, f"key-{n}") for n in range(_KEYS)])
        yield await _latency(on, off)
        yield await _throughput(on, off, client)
        totals = client.usage(by="key")
        if sum(bool(total.prompt_tokens) for total in totals) != _KEYS:
            raise RuntimeError("The request log lacks the tokens of some keys.")


def _serve(stack: ExitStack, directory: Path, has_log: bool) -> str:
    directory.mkdir()
    models = {"a": {"model": "a", "engine": INSTANT, "replicas": {"min": 1}}}
    config = {"models": models, "request_log": {"enabled": has_log}}
    return stack.enter_context(serving(directory, config, "--cpu-devices", "1")).url


def _request_with_new_key(client: Client, name: str) -> bytes:
    key = client.create_key(name, models=["a"], rpm=_NEVER_REACHED, tpm=_NEVER_REACHED).key
    return post(_ROUTE, _REQUEST, {"authorization": f"Bearer {key}"})


def _in_turns(on: _Side, off: _Side, rounds: int) -> Iterator[_Side]:
    """Yield both sides in each round. They take turns at going first."""
    for number in range(rounds):
        yield from (on, off) if number % 2 else (off, on)


async def _latency(on: _Side, off: _Side) -> Figure:
    connections = {side: await Connection.open(side.url) for side in (on, off)}
    for side in _in_turns(on, off, _LATENCY_ROUNDS):
        requests = islice(side.requests, _REQUESTS_EACH_ROUND)
        side.latencies_s.append(median([await connections[side].send(each) for each in requests]))
    for connection in connections.values():
        connection.close()
    return Figure(
        measure=f"Latency for an awake model that {_KEYS:,} keys and records add, p50",
        ours=f"{median(on.latencies_s) * 1000:.3f} ms",
        baseline=f"{median(off.latencies_s) * 1000:.3f} ms",
        value=100 * (median_ratio(on.latencies_s, off.latencies_s) - 1),
        target=Target.at_most(10, "%"),
    )


async def _throughput(on: _Side, off: _Side, client: Client) -> Figure:
    for side in _in_turns(on, off, _RATE_ROUNDS):
        await requests_per_second(side.url, side.requests, _CONNECTIONS, _LEAD_IN_S)
        side.rates.append(
            await requests_per_second(side.url, side.requests, _CONNECTIONS, _ROUND_S)
        )
        # A query has the last records written, which would otherwise slow the other side down.
        await asyncio.to_thread(client.usage, by="model")
    return Figure(
        measure=f"Requests per second that {_KEYS:,} keys and records take away",
        ours=f"{median(on.rates):.0f}",
        baseline=f"{median(off.rates):.0f}",
        value=100 * (1 - median_ratio(on.rates, off.rates)),
        target=Target.at_most(10, "%"),
    )
