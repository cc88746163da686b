"""Compare the time per request on one device when there are ten times the models and waiters."""

import asyncio
import resource
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, Target, median_ratio
from testkit.load import Connection, post
from testkit.processes import INSTANT, serving

_FEW, _MANY = 10, 100
_WAITERS_EACH = 10


async def measure(directory: Path) -> AsyncIterator[Figure]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _platform(directory, _FEW) as few, _platform(directory, _MANY) as many:
        # Each side serves as many requests in a round. The first round is a warm-up.
        rounds = [(await _ms_each(many, _MANY), await _ms_each(few, _FEW)) for _ in range(8)]
    large, small = zip(*rounds[1:], strict=True)
    title = f"Time per request with {_MANY} models and {_MANY * _WAITERS_EACH:,} waiters"
    more = 100 * (median_ratio(large, small) - 1)
    yield Figure(
        measure=f"{title}, above that with a tenth",
        ours=f"{median(large):.2f} ms",
        baseline=f"{median(small):.2f} ms",
        value=more,
        target=Target.at_most(40, "%"),
    )


@contextmanager
def _platform(directory: Path, models: int) -> Iterator[str]:
    model = {"model": "none", "engine": INSTANT, "preload": True}
    config = {
        "models": {f"m{number}": model for number in range(models)},
        "budgets": {"sleepers_per_gpu": models},
    }
    (directory := directory / str(models)).mkdir()
    with serving(directory, config, "--cpu-devices", "1") as platform:
        yield platform.url


async def _ms_each(url: str, models: int) -> float:
    """Send bursts in which all waiters come at once, and return the milliseconds per request."""
    requests = [post("/v1/completions", {"model": f"m{number}"}) for number in range(models)]
    clients = [(await Connection.open(url), each) for each in requests * _WAITERS_EACH]
    bursts, began_s = _MANY // models, time.perf_counter()
    for _ in range(bursts):
        await asyncio.gather(*(connection.send(request) for connection, request in clients))
    took_s = time.perf_counter() - began_s
    for connection, _request in clients:
        connection.close()
    return 1000 * took_s / (bursts * len(clients))
