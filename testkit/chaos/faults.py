"""The faults: how each is injected, what must hold meanwhile, and when it is over."""

import asyncio
import random
import signal
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from fma_ray.processes import watchdog
from testkit.chaos.accounts import GatewayDeath
from testkit.chaos.cluster import ADAPTERS, PINNED, SWITCHING, ChaosCluster, eventually
from testkit.chaos.traffic import SERVED, Traffic
from testkit.processes import LAUNCHER_TITLE, alive

_HEAD_STALL_S = 8
_BOTH_FREEZE = "The controller freezes, and then the gateway freezes too"
_LIVE = ("awake", "asleep", "draining", "waking")


class GuaranteeError(Exception):
    """Something that docs/faults.md promises did not hold."""


class Faults:
    """Injects faults by name, under traffic."""

    def __init__(self, cluster: ChaosCluster, traffic: Traffic, seed: int) -> None:
        self._cluster, self._traffic, self._random = cluster, traffic, random.Random(seed)
        self.gateway_deaths: list[GatewayDeath] = []
        self.kinds: dict[str, Callable[[], Awaitable[float]]] = {
            "An engine is killed": partial(self._engine, 0, signal.SIGKILL),
            "An engine's child is killed": partial(self._engine, 1, signal.SIGKILL),
            "An engine hangs": partial(self._engine, 0, signal.SIGSTOP),
            "An engine's child hangs": partial(self._engine, 1, signal.SIGSTOP),
            "An engine floods its log": self._flood,
            "A request crashes every engine that it reaches": self._crashing_request,
            "A zygote is killed": self._zygote,
            "The gateway is killed": partial(self._gateway, signal.SIGKILL),
            "The gateway freezes": partial(self._gateway, signal.SIGSTOP),
            "The controller is killed": self._controller,
            "A launcher is killed": self._launcher,
            f"Ray's head stalls for {_HEAD_STALL_S} s": self._head,
            "The controller freezes": self._frozen_controller,
            _BOTH_FREEZE: self._frozen_controller_and_gateway,
            "A node freezes, and later comes back": self._frozen_node,
            "A node is lost": self._lost_node,
        }

    @property
    def shortest_run(self) -> list[str]:
        """Every kind of fault once. Two that each wait 20 s for a watchdog come only together."""
        apart = ("The controller freezes", "The gateway freezes")
        return [kind for kind in self.kinds if kind not in apart]

    async def inject(self, kind: str) -> float:
        """Inject one fault. Return the seconds until every model has served a later request."""
        await self._cluster.wait_healthy()
        if not self._traffic.served_from_s:
            await self._recovered(time.monotonic())
        return await self.kinds[kind]()

    async def _engine(self, index: int, how: signal.Signals) -> float:
        """Signal a random engine (`index` 0) or its child (1), whatever state it is in."""
        engine = self._random.choice(await self._cluster.engines(*_LIVE))
        tree = [root := psutil.Process(engine.pid), *root.children()]
        began_s = _signal([tree[index]], how)
        await _ended(tree)
        return await self._recovered(began_s)

    async def _flood(self) -> float:
        began_s = time.monotonic()
        outcome = await self._traffic.ask(PINNED, print="x" * 10**5, times=500)
        _require(outcome == SERVED, "an engine that floods its log goes on serving")
        return await self._recovered(began_s)

    async def _crashing_request(self) -> float:
        """Send a request that crashes any engine, with a client that retries."""
        calm_s = await self._calm()
        model, began_s, since = self._random.choice(SWITCHING), time.monotonic(), time.time()
        await self._cluster.ask_with_retries(model, die=True)
        await self._recovered(time.monotonic())
        # The second is for when a newer request was in flight, and was blamed in its place.
        lost = await self._cluster.failures(model, since)
        _require(lost in (1, 2), f"a request costs one engine, or two at most, and not {lost}")
        _require(self._traffic.missed_since(calm_s) <= {model}, "no other model misses a request")
        return time.monotonic() - began_s

    async def _zygote(self) -> float:
        """Kill a node's zygotes, and one of its engines, so that a start needs a new zygote."""
        launcher = self._random.choice(self._cluster.processes(LAUNCHER_TITLE))
        zygotes = launcher.children()
        engines = [
            engine
            for z in zygotes
            for supervisor in z.children()
            for engine in supervisor.children()
        ]
        self._cluster.processes()
        began_s = _signal([*zygotes, *engines[:1]], signal.SIGKILL)
        await _ended(engines[:1])
        return await self._recovered(began_s)

    async def _controller(self) -> float:
        calm_s = await self._calm()
        before = {e.pid for e in await self._cluster.engines(*_LIVE)}
        began_s = _signal(self._cluster.processes("ray::ControllerActor"), signal.SIGKILL)
        took_s = await self._recovered(began_s)
        _require(not self._traffic.missed_since(calm_s), "no request is missed")
        _require(all(psutil.pid_exists(pid or 0) for pid in before), "no engine is restarted")
        return took_s

    async def _frozen_controller(self) -> float:
        calm_s = await self._calm()
        frozen = self._cluster.processes("ray::ControllerActor")
        began_s = _signal(frozen, signal.SIGSTOP)
        served = await asyncio.wait_for(self._traffic.ask(PINNED), watchdog.TIMEOUT_S / 2)
        await _ended(frozen)
        await self._recovered(time.monotonic())
        kept = served == SERVED and PINNED not in self._traffic.missed_since(calm_s)
        _require(kept, "an awake model misses no request")
        return time.monotonic() - began_s

    async def _gateway(self, how: signal.Signals) -> float:
        cut_off = await asyncio.to_thread(self._cluster.wait_for_delivery)
        began_s = await self._end_gateway(how, cut_off)
        return await self._recovered(began_s)

    async def _frozen_controller_and_gateway(self) -> float:
        frozen = self._cluster.processes("ray::ControllerActor")
        cut_off = await asyncio.to_thread(self._cluster.wait_for_delivery)
        began_s = _signal(frozen, signal.SIGSTOP)
        served = await asyncio.wait_for(self._traffic.ask(PINNED), watchdog.TIMEOUT_S / 2)
        _require(served == SERVED, "an awake model is served")
        await self._end_gateway(signal.SIGSTOP, cut_off)
        await _ended(frozen)
        await self._recovered(time.monotonic())
        return time.monotonic() - began_s

    async def _end_gateway(self, how: signal.Signals, cut_off: float) -> float:
        """Signal the gateway, and wait until it is gone. Return when it was signalled."""
        gateway = self._cluster.processes("ray::ServeRep")
        began_s = _signal(gateway, how)
        await _ended(gateway)
        self.gateway_deaths.append(GatewayDeath(cut_off=cut_off, ended=time.time()))
        return began_s

    async def _launcher(self) -> float:
        launcher = self._random.choice(self._cluster.processes(LAUNCHER_TITLE))
        tree = launcher.children(recursive=True)
        began_s = _signal([launcher], signal.SIGKILL)
        await _ended(tree)
        return await self._recovered(began_s)

    async def _head(self) -> float:
        calm_s = await self._calm()
        with _frozen(self._cluster.processes("/gcs_server ")) as began_s:
            took_s = await self._recovered(began_s)
            await asyncio.sleep(began_s + _HEAD_STALL_S - time.monotonic())
        await self._recovered(time.monotonic())
        _require(not self._traffic.missed_since(calm_s), "no request is missed")
        return took_s

    async def _frozen_node(self) -> float:
        """Freeze the worker node until its models are served on the head."""
        await self._use_both_nodes()
        engines = self._cluster.processes("boot.py", self._cluster.worker)
        with _frozen(self._cluster.processes(node=self._cluster.worker)) as began_s:
            # The first will do: all but one of them may just have been sent to the frozen node.
            asked = [asyncio.create_task(self._traffic.ask(model)) for model in SWITCHING]
            served = await next(asyncio.as_completed(asked)) == SERVED
            _require(served and not await self._one_launcher(), "the other node does not wait")
            await eventually(self._one_launcher)
            await asyncio.gather(*asked)
            took_s = await self._recovered(began_s)
        await _ended(engines)
        return took_s

    async def _lost_node(self) -> float:
        await self._use_both_nodes()
        began_s = _signal(self._cluster.processes(node=self._cluster.worker), signal.SIGKILL)
        took_s = await self._recovered(began_s)
        await asyncio.to_thread(self._cluster.replace_worker)
        return took_s

    async def _use_both_nodes(self) -> None:
        """Stop engines until both nodes have some."""

        async def both_have_some() -> bool:
            pids = {process.pid for process in self._cluster.processes(node=self._cluster.worker)}
            engines = await self._cluster.engines(*_LIVE)
            if len({engine.pid in pids for engine in engines if engine.model != PINNED}) == 2:
                return True
            await self._cluster.stop(self._random.choice(SWITCHING))
            return False

        await eventually(both_have_some)

    async def _one_launcher(self) -> bool:
        status = await self._cluster.status()
        return status is not None and len(status.launchers) == 1

    async def _calm(self) -> float:
        """Return a time after which no request can have been hit by an earlier fault.

        It first waits for a round of later requests, so that those in flight are such requests.
        """
        await self._recovered(calm_s := time.monotonic())
        return calm_s

    async def _recovered(self, began_s: float) -> float:
        """Wait until every model has served a request sent after `began_s`. Return the seconds."""

        async def all_served() -> bool:
            served = self._traffic.served_from_s
            return all(served.get(model, 0) > began_s for model in (PINNED, *SWITCHING, *ADAPTERS))

        self._traffic.recovering_since_s = began_s
        await eventually(all_served)
        return time.monotonic() - began_s


def _signal(processes: list[psutil.Process], how: signal.Signals) -> float:
    _require(bool(processes), "there is a process to signal")
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)
    return time.monotonic()


@contextmanager
def _frozen(processes: list[psutil.Process]) -> Iterator[float]:
    try:
        yield _signal(processes, signal.SIGSTOP)
    finally:
        _signal(processes, signal.SIGCONT)


async def _ended(processes: Iterable[psutil.Process]) -> None:
    async def none_alive() -> bool:
        return not any(map(alive, processes))

    await eventually(none_alive)


def _require(kept: bool, what: str) -> None:
    if not kept:
        raise GuaranteeError(f"It did not hold that {what}.")
