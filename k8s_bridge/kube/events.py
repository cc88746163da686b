"""Records Kubernetes Events, for `kubectl describe`.

Events with the same object and reason are counted in one object, which is written at most once a
second. So a model that switches many times a second does not flood the API server.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Protocol

from k8s_bridge.kube import kinds, objects
from k8s_bridge.kube.api import MERGE_PATCH, ApiError
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object

logger = logging.getLogger(__name__)

_FLUSH_INTERVAL_S = 1.0
_RETRY_REFUSED_AFTER_S = 5.0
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
    involved: Object | None = None  # A reference. A Pod may be gone by the time of the flush.
    message: str = ""  # The latest one.
    count: int = 0


class EventRecorder:
    """Collects Events and writes them in the background.

    An Event is about a subject, for which `find_pod` returns the Pod. If the subject has no Pod
    either when the Event happens or when it is to be written, the Event is dropped.
    """

    def __init__(
        self, write: _Write, namespace: str, find_pod: Callable[[str], Object | None]
    ) -> None:
        self.problem: str | None = None  # Why the API server refuses Events, if it does.
        self._write = write
        self._namespace = namespace
        self._find_pod = find_pod
        self._pending: dict[tuple[str, str], _PendingEvent] = {}  # By subject and reason.
        self._counts: OrderedDict[str, int] = OrderedDict()  # By Event name, least recent first.

    def record(self, subject: str, reason: str, message: str, *, warning: bool = False) -> None:
        """Queue an Event about a subject's Pod for the next flush."""
        self._queue(subject, self._pod_of(subject), reason, message, warning=warning)

    def warn(self, involved: Object, reason: str, message: str) -> None:
        """Queue a warning about the object that a reference names, which need not exist."""
        subject = f"{involved['kind']}/{involved['name']}"
        self._queue(subject, involved, reason, message, warning=True)

    async def run(self) -> None:
        """Flush the queued Events every second."""
        while True:
            await asyncio.sleep(_RETRY_REFUSED_AFTER_S if self.problem else _FLUSH_INTERVAL_S)
            self.problem = await self._flush()

    async def _flush(self) -> str | None:
        """Write the queued Events, and return the problem if any is refused.

        One refused Event is kept and tried again, so that the problem clears when its cause does.
        If the API server does not answer, the rest are dropped.
        """
        batch = self._pending
        self._pending = {}
        problem = None
        for key, event in batch.items():
            try:
                if involved := event.involved or self._pod_of(key[0]):
                    await self._write_event(involved, event)
            except ApiError as error:
                logger.warning("The bridge could not record a Kubernetes Event: %s", error)
                if not error.is_refusal:
                    break
                if not problem:
                    problem = f"cannot record Events: {error}"
                    self._pending.setdefault(key, replace(event, count=0))
        return problem

    def _pod_of(self, subject: str) -> Object | None:
        pod = self._find_pod(subject)
        return objects.reference(pod) if pod else None

    def _queue(
        self, subject: str, involved: Object | None, reason: str, message: str, *, warning: bool
    ) -> None:
        if len(self._pending) >= _MAX_EVENTS:
            return
        event = self._pending.setdefault(
            (subject, reason), _PendingEvent(reason=reason, warning=warning)
        )
        event.involved = involved or event.involved
        event.message = message
        event.count += 1

    async def _write_event(self, involved: Object, event: _PendingEvent) -> None:
        suffix = objects.digest([involved.get("uid"), event.reason], 10)
        name = f"{involved['name'][:200].rstrip('.-')}.{suffix}"
        earlier_count = self._counts.pop(name, 0)
        count = self._counts[name] = earlier_count + event.count
        if len(self._counts) > _MAX_EVENTS:
            self._counts.popitem(last=False)

        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        message = event.message[:_MAX_MESSAGE_CHARACTERS]
        changes = {"message": message, "count": count, "lastTimestamp": now}
        whole = changes | {
            "metadata": {"name": name},
            "involvedObject": involved | {"namespace": self._namespace},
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
