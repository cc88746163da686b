"""The chaos benchmark. It looks for leaks over many switches, and then injects every fault."""

import asyncio
import random
from collections.abc import AsyncIterator
from pathlib import Path
from statistics import median

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.figure import Figure, Target
from testkit.chaos.accounts import Audit, audit
from testkit.chaos.cluster import ChaosCluster, chaos_cluster
from testkit.chaos.faults import Faults
from testkit.chaos.traffic import FORBIDDEN, traffic
from testkit.processes import LAUNCHER_TITLE

_SEED = 0
_SWITCHES = 1000
# Faults with a word of _SLOW wait for a heartbeat timeout or a new node, so they run fewer times.
_ROUNDS, _SLOW_ROUNDS = 5, 2
_SLOW = ("node", "head", "freezes")
_PLATFORM = ("ray::ControllerActor", LAUNCHER_TITLE, "ray::ServeReplica")


async def measure(directory: Path) -> AsyncIterator[Figure]:
    async with chaos_cluster(directory) as cluster:
        async with traffic(cluster.url, _SEED):
            for figure in await _leaks(cluster):
                yield figure
        async with traffic(cluster.url, _SEED) as clients:
            faults = Faults(cluster, clients, _SEED)
            recoveries_s = await _inject(faults)
        log = await asyncio.to_thread(cluster.request_log)
        left = await asyncio.to_thread(cluster.stop_serving)
    ended = "; ".join(f"{outcome}: {count}" for outcome, count in clients.outcomes.most_common())
    yield _count("Requests under faults", ended, clients.outcomes.total(), 10_000)
    yield _count("Switches that they saw", "", clients.switches, _SWITCHES)
    yield _count("Streams that were paused, and ended whole", "", clients.resumed, 20)
    yield _count("Faults", "", sum(map(len, recoveries_s.values())), 50)
    for outcome in FORBIDDEN:
        yield _none(f"Requests: {outcome}", clients.outcomes[outcome])
    for figure in _accounts(audit(clients.receipts, faults.gateway_deaths, *log), faults):
        yield figure
    yield _none("Devices given to two awake engines", cluster.overcommits)
    yield _none("Processes left", len(left))
    for kind, times_s in recoveries_s.items():
        shown = f"{median(times_s):.1f} s, the median of {len(times_s)}"
        yield Figure(
            measure=f"Recovery, at worst. {kind}",
            ours=shown,
            value=max(times_s),
            target=Target.at_most(60, " s"),
        )


async def _inject(faults: Faults) -> dict[str, list[float]]:
    """Inject the faults in a random order, and return the recovery times of each kind."""
    slow = [kind for kind in faults.kinds if any(word in kind for word in _SLOW)]
    order = [k for k in faults.kinds for _ in range(_SLOW_ROUNDS if k in slow else _ROUNDS)]
    random.Random(_SEED).shuffle(order)
    recoveries_s = {kind: list[float]() for kind in faults.kinds}
    for kind in order:
        recoveries_s[kind].append(await faults.inject(kind))
    return recoveries_s


def _accounts(found: Audit, faults: Faults) -> list[Figure]:
    """Compare the recorded tokens with the clients' own count, less what gateways may lose."""
    loss = f"{found.lost_tokens:,} in {found.lost_records:,} records"
    return [
        Figure(
            measure="Recorded tokens that differ from the clients' count, beyond the stated loss",
            ours=f"{found.recorded_tokens:,}; {len(faults.gateway_deaths)} gateways lost {loss}",
            baseline=f"{found.counted_tokens:,}",
            value=abs(found.counted_tokens - found.lost_tokens - found.recorded_tokens),
            target=Target.at_most(0),
        ),
        Figure(
            measure="Records and totals that are wrong, repeated or missing",
            ours=found.problems[0] if found.problems else "0",
            value=len(found.problems),
            target=Target.at_most(0),
        ),
    ]


async def _leaks(cluster: ChaosCluster) -> list[Figure]:
    """Measure how much the actors grow between the 1,000th switch and the 2,000th.

    The first thousand fill the event log and the pools of connections and threads.
    """
    samples = []
    for goal in (_SWITCHES, 2 * _SWITCHES):
        while await asyncio.to_thread(_wakes, cluster.url) < goal:
            await asyncio.sleep(1)
        parts = [process for title in _PLATFORM for process in cluster.processes(title)]
        each = [(p.memory_full_info().uss / 2**20, p.num_threads(), p.num_fds()) for p in parts]
        samples.append([sum(column) for column in zip(*each, strict=True)])
    figures = []
    for what, before, after in zip(
        ("memory in MiB", "threads", "descriptors"), *samples, strict=True
    ):
        title = f"Growth of the platform's {what}, over {_SWITCHES:,} switches"
        growth = 100 * (after / before - 1)
        figures.append(
            Figure(
                measure=title,
                ours=f"{after:.0f}",
                baseline=f"{before:.0f}",
                value=growth,
                target=Target.at_most(5, "%"),
            )
        )
    return figures


def _wakes(url: str) -> float:
    """Return how many wakes and starts the metrics have counted."""
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=30).text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == "fma_actuation_seconds_count")


def _count(title: str, shown: str, count: int, least: int) -> Figure:
    return Figure(
        measure=title, ours=shown or str(count), value=count, target=Target.at_least(least)
    )


def _none(title: str, count: int) -> Figure:
    return Figure(measure=title, ours=str(count), value=count, target=Target.at_most(0))
