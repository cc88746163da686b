"""Time the bridge on a real Kubernetes control plane.

The kubelet is a double, which runs Pods in this process.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.figure import Figure, Target, median_ratio
from fma_ray import Client
from k8s_bridge import names
from k8s_bridge.kube import objects
from testkit.control_plane import ControlPlane, control_plane
from testkit.doubles.launcher import FakeLauncher
from testkit.dual_pods.namespace import namespace
from testkit.dual_pods.servers import in_process_server, ray_server
from testkit.processes import FMA, INSTANT, environment, running, unused_port

_GPUS_PER_NODE = 8


async def measure(directory: Path) -> AsyncIterator[Figure]:
    for figure in _programs(directory):
        yield figure
    with control_plane(directory) as plane:
        yield await _readiness(plane, directory)
        large, small, writes = [], [], []
        for _ in range(3):
            took_s, settled_writes = await _converge(plane, directory, nodes=25)
            large.append(took_s)
            writes.append(settled_writes)
            took_s, _ = await _converge(plane, directory, nodes=5)
            small.append(took_s)
    title = "200 requesters on 25 nodes converge, against 40 on 5"
    yield Figure(
        measure=title,
        ours=f"{median(large):.1f} s",
        baseline=f"{median(small):.1f} s",
        value=median_ratio(large, small),
        target=Target.at_most(6, "x"),
    )
    title = "Writes in 10 s once they have settled, but for the Lease's"
    yield Figure(measure=title, ours=str(sum(writes)), value=sum(writes), target=Target.at_most(0))


async def _readiness(plane: ControlPlane, directory: Path) -> Figure:
    """Time a wake on a real Ray, from a requester Pod's start until it is told that it is ready."""
    total_s, wake_s = [], []
    async with (
        namespace(plane, directory, inline=True, probe_s=0.5) as k,
        ray_server(k, directory, await k.add_node(), engine=INSTANT) as server,
    ):
        await k.create_config("a")
        for number in range(31):
            pod = await k.create_requester(name := f"r{number}", {names.CONFIG: "a"})
            while name not in k.kubelet.stubs or k.kubelet.stubs[name].unready.is_set():
                await asyncio.sleep(0.001)
            total_s.append(time.perf_counter() - k.kubelet.running_at[name])
            with Client(server.url) as client:
                [engine] = (await asyncio.to_thread(client.status)).launchers[0].engines
            wake_s.append(engine.start_s or 0)
            await k.delete(pod)
            await k.wait_until_gone(pod)
    ours, own = (1000 * median(times[1:]) for times in (total_s, wake_s))  # The first was a start.
    title = "Time added to a wake, from a running requester to its readiness, p50"
    return Figure(
        measure=title,
        ours=f"{ours:.0f} ms",
        baseline=f"{own:.0f} ms",
        value=ours - own,
        target=Target.at_most(100, " ms"),
    )


async def _converge(plane: ControlPlane, directory: Path, nodes: int) -> tuple[float, int]:
    """Return the seconds until all are ready, and the bridge's writes after that."""
    async with (
        namespace(plane, directory, inline=True, probe_s=0.25) as k,
        in_process_server(k, directory) as fma,
    ):
        await k.create_config("a")
        places = [await k.add_node(_GPUS_PER_NODE) for _ in range(nodes)]
        for node in places:
            fma.add_launcher(node, launcher=FakeLauncher(node, _GPUS_PER_NODE))
        await fma.controller.launchers.wait_for_all()
        began = time.perf_counter()
        for number, node in enumerate(places * _GPUS_PER_NODE):
            await k.create_requester(f"r{number}", {names.CONFIG: "a"}, nodeName=node)
        async with asyncio.timeout(300):
            while sum(map(objects.is_ready, k.pods.values())) < 2 * _GPUS_PER_NODE * nodes:
                await asyncio.sleep(0.05)
        took_s = time.perf_counter() - began
        await asyncio.sleep(8)  # For the last Events.
        before = _writes(plane)
        await asyncio.sleep(10)
        return took_s, _writes(plane) - before


def _writes(plane: ControlPlane) -> int:
    """Return the API server's own count of writes, for every kind that the bridge writes."""
    kinds = ("pods", "secrets", "events", "podtemplates", "inferenceserverconfigs")
    return sum(
        int(float(line.rpartition(" ")[2]))
        for line in plane.kubectl("get", "--raw", "/metrics").splitlines()
        if line.startswith("apiserver_request_total{")
        and any(f'resource="{kind}"' in line for kind in kinds)
        and any(f'verb="{verb}"' in line for verb in ("POST", "PUT", "PATCH", "DELETE"))
    )


def _programs(directory: Path) -> list[Figure]:
    """Measure the start-up time and the memory of the two Pod programs."""
    seconds, mib = [], []
    for program in ("requester", "provider"):
        runs = [_start(program, directory) for _ in range(5)]
        seconds.append(median(took_s for took_s, _ in runs))
        mib.append(median(resident_mib for _, resident_mib in runs))
    title = "`fma requester` and `fma provider`"
    times = " and ".join(f"{each:.2f} s" for each in seconds)
    sizes = " and ".join(f"{each:.0f} MiB" for each in mib)
    return [
        Figure(
            measure=f"{title}, until they answer",
            ours=times,
            value=max(seconds),
            target=Target.at_most(1, " s"),
        ),
        Figure(
            measure=f"{title}, resident memory",
            ours=sizes,
            value=max(mib),
            target=Target.at_most(60, " MiB"),
        ),
    ]


def _start(program: str, directory: Path) -> tuple[float, float]:
    """Start a Pod program. Return the seconds until it answers, and its resident MiB."""
    port, other = (str(unused_port()) for _ in range(2))
    env = {"POD_IP": "127.0.0.1", "PROBES_PORT": port, "SPI_PORT": other}
    env |= {"PROVIDER_PORT": port, "PROVIDER_SECRET": str(directory)}
    with httpx.Client() as http:
        began = time.perf_counter()
        with running([FMA, program], directory / "program.log", environment(**env)) as started:
            while started.process.poll() is None:
                with suppress(httpx.ConnectError):
                    http.get(f"http://127.0.0.1:{port}/")
                    resident = psutil.Process(started.process.pid).memory_info().rss
                    return time.perf_counter() - began, resident / 2**20
                time.sleep(0.01)
            raise RuntimeError(started.output)
