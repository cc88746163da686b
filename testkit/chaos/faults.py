"""Each fault: how it is injected, what must hold meanwhile, and when it is over."""

import asyncio
import random
import signal
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from fma_ray.processes import watchdog
from testkit.chaos.rig import PINNED, TAKING_TURNS, Rig, eventually
from testkit.chaos.traffic import SERVED, Traffic
from testkit.processes import LAUNCHER_TITLE, alive

_HEAD_STALL_S = 8
_LIVE = ("awake", "asleep", "draining", "waking")


class BrokenPromiseError(Exception):
    pass


class Faults:
    """Each returns the seconds from the fault until every model has served a later request."""

    def __init__(self, rig: Rig, traffic: Traffic, seed: int) -> None:
        self._rig, self._traffic, self._random = rig, traffic, random.Random(seed)
        self.kinds: dict[str, Callable[[], Awaitable[float]]] = {
            "An engine is killed": partial(self._engine, 0, signal.SIGKILL),
            "An engine's child is killed": partial(self._engine, 1, signal.SIGKILL),
            "An engine hangs": partial(self._engine, 0, signal.SIGSTOP),
            "An engine's child hangs": partial(self._engine, 1, signal.SIGSTOP),
            "An engine floods its log": self._flood,
            "A request crashes every engine that it reaches": self._crashing_request,
            "A zygote is killed": self._zygote,
            "The controller is killed": self._controller,
            "The controller freezes": self._frozen_controller,
            "The gateway is killed": partial(self._gateway, signal.SIGKILL),
            "The gateway freezes": partial(self._gateway, signal.SIGSTOP),
            "A launcher is killed": self._launcher,
            f"Ray's head stalls for {_HEAD_STALL_S} s": self._head,
            "A node freezes, and later comes back": self._frozen_node,
            "A node is lost": self._lost_node,
        }

    async def inject(self, kind: str) -> float:
        await self._recovered(time.monotonic())
        await self._rig.whole()
        return await self.kinds[kind]()

    async def _engine(self, index: int, how: signal.Signals) -> float:
        """In whichever state it has reached by now."""
        engine = self._random.choice(await self._rig.engines(*_LIVE))
        tree = [root := psutil.Process(engine.pid), *root.children()]
        began_s = _signal([tree[index]], how)
        await _ended(tree)
        return await self._recovered(began_s)

    async def _flood(self) -> float:
        began_s = time.monotonic()
        outcome = await self._traffic.ask(PINNED, print="x" * 10**5, times=500)
        _promise(outcome == SERVED, "an engine that floods its log goes on serving")
        return await self._recovered(began_s)

    async def _crashing_request(self) -> float:
        """Its client tries again, as OpenAI's does, unless it is told not to."""
        model, began_s = self._random.choice(TAKING_TURNS), time.monotonic()
        since, missed = time.time(), self._traffic.missed.copy()
        await self._rig.ask_with_retries(model, die=True)
        await self._recovered(time.monotonic())
        # The second is for when a newer request was in flight, and was blamed in its place.
        lost = await self._rig.failures(model, since)
        _promise(lost in (1, 2), f"a request costs one engine, or two at most, and not {lost}")
        _promise(set(self._traffic.missed - missed) <= {model}, "no other model misses a request")
        return time.monotonic() - began_s

    async def _zygote(self) -> float:
        """An engine on its node goes too, so that a start needs it."""
        launcher = self._random.choice(self._rig.processes(LAUNCHER_TITLE))
        zygotes = launcher.children()
        engines = [
            engine for z in zygotes for keeper in z.children() for engine in keeper.children()
        ]
        self._rig.processes()
        began_s = _signal([*zygotes, *engines[:1]], signal.SIGKILL)
        await _ended(engines[:1])
        return await self._recovered(began_s)

    async def _controller(self) -> float:
        before = {e.pid for e in await self._rig.engines(*_LIVE)}
        missed = self._traffic.missed.total()
        began_s = _signal(self._rig.processes("ray::ControllerActor"), signal.SIGKILL)
        took_s = await self._recovered(began_s)
        _promise(self._traffic.missed.total() == missed, "no request is missed")
        _promise(all(psutil.pid_exists(pid or 0) for pid in before), "no engine is restarted")
        return took_s

    async def _frozen_controller(self) -> float:
        missed = self._traffic.missed[PINNED]
        frozen = self._rig.processes("ray::ControllerActor")
        began_s = _signal(frozen, signal.SIGSTOP)
        served = await asyncio.wait_for(self._traffic.ask(PINNED), watchdog.TIMEOUT_S / 2)
        await _ended(frozen)
        await self._recovered(time.monotonic())
        kept = served == SERVED and self._traffic.missed[PINNED] == missed
        _promise(kept, "an awake model misses no request")
        return time.monotonic() - began_s

    async def _gateway(self, how: signal.Signals) -> float:
        gateway = self._rig.processes("ray::ServeRep")
        began_s = _signal(gateway, how)
        await _ended(gateway)
        return await self._recovered(began_s)

    async def _launcher(self) -> float:
        launcher = self._random.choice(self._rig.processes(LAUNCHER_TITLE))
        tree = launcher.children(recursive=True)
        began_s = _signal([launcher], signal.SIGKILL)
        await _ended(tree)
        return await self._recovered(began_s)

    async def _head(self) -> float:
        missed = self._traffic.missed.total()
        with _frozen(self._rig.processes("/gcs_server ")) as began_s:
            took_s = await self._recovered(began_s)
            await asyncio.sleep(began_s + _HEAD_STALL_S - time.monotonic())
        await self._recovered(time.monotonic())
        _promise(self._traffic.missed.total() == missed, "no request is missed")
        return took_s

    async def _frozen_node(self) -> float:
        """It stays frozen until its models are served elsewhere."""
        elsewhere = await self._use_both_nodes()
        engines = self._rig.processes("boot.py", self._rig.worker)
        with _frozen(self._rig.processes(node=self._rig.worker)) as began_s:
            # The first will do: any one of them may just have been sent to the frozen node.
            asked = [asyncio.create_task(self._traffic.ask(model)) for model in elsewhere]
            served = await next(asyncio.as_completed(asked)) == SERVED
            _promise(served and not await self._one_launcher(), "the other node does not wait")
            await eventually(self._one_launcher)
            await asyncio.gather(*asked)
            took_s = await self._recovered(began_s)
        await _ended(engines)
        return took_s

    async def _lost_node(self) -> float:
        await self._use_both_nodes()
        began_s = _signal(self._rig.processes(node=self._rig.worker), signal.SIGKILL)
        took_s = await self._recovered(began_s)
        await asyncio.to_thread(self._rig.replace_worker)
        return took_s

    async def _use_both_nodes(self) -> set[str]:
        """A node that has just come has no engines. Return the models that are only on the head."""

        async def on_head() -> set[str] | None:
            pids = {process.pid for process in self._rig.processes(node=self._rig.worker)}
            engines = await self._rig.engines(*_LIVE)
            on_worker = {engine.model for engine in engines if engine.pid in pids}
            others = {engine.model for engine in engines} - on_worker - {PINNED}
            if on_worker - {PINNED} and others:
                return others
            await self._rig.stop(self._random.choice(TAKING_TURNS))
            return None

        return await eventually(on_head)

    async def _one_launcher(self) -> bool:
        status = await self._rig.status()
        return status is not None and len(status.launchers) == 1

    async def _recovered(self, began_s: float) -> float:
        async def all_served() -> bool:
            served = self._traffic.served_from_s
            return all(served.get(model, 0) > began_s for model in (PINNED, *TAKING_TURNS))

        await eventually(all_served)
        return time.monotonic() - began_s


def _signal(processes: list[psutil.Process], how: signal.Signals) -> float:
    _promise(bool(processes), "there is a process to strike")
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


def _promise(kept: bool, what: str) -> None:
    if not kept:
        raise BrokenPromiseError(f"It did not hold that {what}.")
