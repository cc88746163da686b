"""Kubernetes Events. Those that repeat are counted, and written at most once a second."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from datetime import UTC, datetime

from k8s_bridge import kinds, objects
from k8s_bridge.api import MERGE, ApiError
from k8s_bridge.executor import Executor
from k8s_bridge.objects import Object

logger = logging.getLogger(__name__)

# By the controller's kind of event, and our own `bind`.
REASONS = {
    "bind": "Bound",
    "start": "Starting",
    "wake": "Waking",
    "sleep": "Sleeping",
    "evict": "Evicted",
    "stop": "Stopping",
    "fail": "Failed",
}
_INTERVAL_S = 1.0
_KEPT = 2000


class Recorder:
    """`provider_of` gives an engine's Pod, if it has one."""

    def __init__(self, executor: Executor, provider_of: Callable[[str], Object | None]) -> None:
        self._executor, self._provider_of = executor, provider_of
        # By engine and reason: its Pod when it happened, the last message, and how many times.
        self._pending: dict[tuple[str, str], tuple[Object | None, str, int]] = {}
        self._counts: OrderedDict[str, int] = OrderedDict()

    def add(self, engine: str, kind: str, message: str) -> None:
        if (reason := REASONS.get(kind)) and len(self._pending) < _KEPT:
            pod, _, count = self._pending.get((engine, reason), (None, "", 0))
            self._pending[engine, reason] = (self._provider_of(engine) or pod, message, count + 1)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            pending, self._pending = self._pending, {}
            for (engine, reason), (pod, message, count) in pending.items():
                try:
                    if pod := pod or self._provider_of(engine):
                        await self._write(pod, reason, message, count)
                except ApiError as error:
                    logger.warning("Events were not recorded: %s", error)
                    break

    async def _write(self, pod: Object, reason: str, message: str, count: int) -> None:
        suffix = objects.digest([objects.uid(pod), reason], 10)
        name = f"{objects.name(pod)[:200].rstrip('.-')}.{suffix}"
        before = self._counts.pop(name, 0)
        self._counts[name] = before + count
        if len(self._counts) > _KEPT:
            self._counts.popitem(last=False)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        latest = {"message": message[:1000], "count": before + count, "lastTimestamp": now}
        about = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
        event = latest | {
            "metadata": {"name": name},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **about},
            "reason": reason,
            "type": "Warning" if reason == "Failed" else "Normal",
            "firstTimestamp": now,
            "source": {"component": "fma-ray"},
        }
        ways = [("POST", "", event, "application/json"), ("PATCH", name, latest, MERGE)]
        first, second = ways[::-1] if before else ways
        try:
            await self._executor.write(first[0], kinds.EVENT, *first[1:])
        except ApiError as error:  # It has expired, or the last bridge made it.
            if error.status not in (404, 409):
                raise
            await self._executor.write(second[0], kinds.EVENT, *second[1:])
