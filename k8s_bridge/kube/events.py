"""Records Kubernetes Events on Pods, for `kubectl describe`.

Events with the same Pod and reason are counted in one object, which is written at most once a
second. So a model that switches many times a second does not flood the API server.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import MERGE_PATCH, ApiError
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object

logger = logging.getLogger(__name__)

_FLUSH_INTERVAL_S = 1.0
_MAX_EVENTS = 2000  # It bounds both the Events that wait and those whose counts are remembered.
_MAX_MESSAGE_CHARACTERS = 1000


class _Write(Protocol):
    async def __call__(
        self, method: str, kind: Kind, name: str, body: object, *, content_type: str = ...
    ) -> Object: ...


@dataclass(kw_only=True)
class _PendingEvent:
    reason: str
    warning: bool
    pod: Object | None = None  # It is looked up early, since the Pod may be gone by the flush.
    message: str = ""  # The latest one.
    count: int = 0


class EventRecorder:
    """Collects Events and writes them in the background.

    An Event is about a subject, for which `find_pod` returns the Pod. If the subject has no Pod
    either when the Event happens or when it is to be written, the Event is dropped.
    """

    def __init__(self, write: _Write, find_pod: Callable[[str], Object | None]) -> None:
        self._write = write
        self._find_pod = find_pod
        self._pending: dict[tuple[str, str], _PendingEvent] = {}  # By subject and reason.
        self._counts: OrderedDict[str, int] = OrderedDict()  # By Event name, least recent first.

    def record(self, subject: str, reason: str, message: str, *, warning: bool = False) -> None:
        """Queue an Event for the next flush, unless too many are waiting already."""
        if len(self._pending) >= _MAX_EVENTS:
            return
        event = self._pending.setdefault(
            (subject, reason), _PendingEvent(reason=reason, warning=warning)
        )
        event.pod = self._find_pod(subject) or event.pod
        event.message = message
        event.count += 1

    async def run(self) -> None:
        """Flush the queued Events every second. After an error, the rest of a batch is dropped."""
        while True:
            await asyncio.sleep(_FLUSH_INTERVAL_S)
            batch = self._pending
            self._pending = {}
            try:
                for (subject, _), event in batch.items():
                    if pod := event.pod or self._find_pod(subject):
                        await self._write_event(pod, event)
            except ApiError as error:
                logger.warning("The bridge could not record Kubernetes Events: %s", error)

    async def _write_event(self, pod: Object, event: _PendingEvent) -> None:
        suffix = objects.digest([objects.uid(pod), event.reason], 10)
        name = f"{objects.name(pod)[:200].rstrip('.-')}.{suffix}"
        earlier_count = self._counts.pop(name, 0)
        count = self._counts[name] = earlier_count + event.count
        if len(self._counts) > _MAX_EVENTS:
            self._counts.popitem(last=False)

        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        message = event.message[:_MAX_MESSAGE_CHARACTERS]
        changes = {"message": message, "count": count, "lastTimestamp": now}
        namespace = pod["metadata"]["namespace"]
        whole = changes | {
            "metadata": {"name": name},
            "involvedObject": objects.reference(pod) | {"namespace": namespace},
            "reason": event.reason,
            "type": "Warning" if event.warning else "Normal",
            "firstTimestamp": now,
            "source": {"component": "fma-ray"},
        }
        create = partial(self._write, "POST", kinds.EVENT, "", whole)
        update = partial(self._write, "PATCH", kinds.EVENT, name, changes, content_type=MERGE_PATCH)
        first_try, second_try = (update, create) if earlier_count else (create, update)
        try:
            await first_try()
        except ApiError as error:
            if not error.is_stale:
                raise
            # Either our Event has expired, or an earlier bridge has already created it.
            await second_try()
