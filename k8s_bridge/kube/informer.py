"""An informer: a local copy of the objects of one kind, kept current by a list and a watch.

The official client's watch is only a stream of events, and the bridge needs a cache that also takes
the responses to its own writes. Without that, a rule could see an object as it was before the
write, and repeat the write.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable

from k8s_bridge.kube import objects
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.kinds import Kind
from k8s_bridge.kube.objects import Object

logger = logging.getLogger(__name__)

_MIN_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 20.0
_MAX_DELETED_UIDS = 2000
# After these, the watch cannot resume from its resource version, so the informer lists again.
_RELIST_STATUSES = (404, 410, 504)

# It is called with the object before and after a change. None means that it does not exist.
ChangeHandler = Callable[[Object | None, Object | None], None]


class Informer:
    """Holds the objects of one kind in `items`, and calls `on_change` for each change.

    `key` gives an object's key in `items`. If the kind is `optional`, a cluster that does not serve
    it is not reported as a problem.
    """

    def __init__(
        self,
        api: ApiClient,
        kind: Kind,
        on_change: ChangeHandler,
        *,
        field_selector: str = "",
        key: Callable[[Object], str] = objects.name,
        optional: bool = False,
    ) -> None:
        self.items: dict[str, Object] = {}
        self.synced = asyncio.Event()  # It is set once the first list has arrived.
        self.problem: str | None = None  # Why the list or the watch is failing, if it is.
        self._api = api
        self._kind = kind
        self._on_change = on_change
        self._query = {"fieldSelector": field_selector} if field_selector else {}
        self._key = key
        self._optional = optional
        # A late response to a write must not bring one of these objects back.
        self._deleted_uids: OrderedDict[str, None] = OrderedDict()

    def put(self, obj: Object) -> None:
        """Store an object from the watch or from a write's response, unless it is out of date."""
        key = self._key(obj)
        old = self.items.get(key)
        if objects.uid(obj) in self._deleted_uids or (old and _version(old) >= _version(obj)):
            return
        obj["metadata"].pop("managedFields", None)
        self.items[key] = obj
        self._notify(old, obj)

    def remove(self, obj: Object) -> None:
        """Drop a deleted object. A newer object with the same name stays."""
        self._deleted_uids[objects.uid(obj)] = None
        if len(self._deleted_uids) > _MAX_DELETED_UIDS:
            self._deleted_uids.popitem(last=False)
        key = self._key(obj)
        old = self.items.get(key)
        if old and objects.uid(old) == objects.uid(obj):
            del self.items[key]
            self._notify(old, None)

    async def run(self) -> None:
        """List and watch until cancelled, and retry any failure with backoff."""
        version = None
        backoff_s = 0.0
        while True:
            await asyncio.sleep(backoff_s)
            try:
                version = version or await self._list()
                self.problem = None
                self.synced.set()
                async for event_type, obj in self._api.watch(self._kind, version, self._query):
                    version = obj["metadata"]["resourceVersion"]
                    backoff_s = 0.0
                    if event_type == "DELETED":
                        self.remove(obj)
                    elif event_type != "BOOKMARK":
                        self.put(obj)
                backoff_s = _MIN_BACKOFF_S
            except ApiError as error:
                backoff_s = min(_MAX_BACKOFF_S, 2 * backoff_s + _MIN_BACKOFF_S)
                if error.status in _RELIST_STATUSES:
                    version = None
                self._record_failure(error)

    async def _list(self) -> str:
        """Bring `items` in line with a full list, and return the list's resource version."""
        listed, version = await self._api.list(self._kind, self._query)
        listed_uids = set(map(objects.uid, listed))
        for old in list(self.items.values()):
            # An object that is newer than the list is missing only because we have just created it.
            if _version(old) <= int(version) and objects.uid(old) not in listed_uids:
                self.remove(old)
        for obj in listed:
            self.put(obj)
        return version

    def _notify(self, old: Object | None, new: Object | None) -> None:
        try:
            self._on_change(old, new)
        except Exception:  # One malformed object must not stop the watch on all the others.
            logger.exception("The bridge failed to handle a change to %s.", self._kind.plural)

    def _record_failure(self, error: ApiError) -> None:
        if error.status == 410:  # The resource version has expired, which is routine.
            return
        if error.status == 404:  # The kind's CRD is not installed, so there are no objects.
            self.synced.set()
            if self._optional:
                return
        problem = f"cannot watch {self._kind.plural}: {error}"
        if problem != self.problem:
            logger.warning("The bridge %s", problem)
        self.problem = problem


def _version(obj: Object) -> int:
    """Return the resource version as a number. Within one kind, a later one is greater."""
    return int(obj["metadata"]["resourceVersion"])
