"""The objects of one kind, kept current by a list and a watch."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable

from k8s_bridge import kinds, objects
from k8s_bridge.api import Api, ApiError
from k8s_bridge.kinds import Kind
from k8s_bridge.objects import Object

logger = logging.getLogger(__name__)

_MAX_PAUSE_S = 20.0
_DELETIONS_KEPT = 2000

Listener = Callable[[Object | None, Object | None], None]  # Before, and after.


class Cache:
    """By name; or by UID, for Pods of all namespaces. An `optional` kind may not exist."""

    def __init__(
        self, api: Api, kind: Kind, listener: Listener, fields: str = "", *, optional: bool = False
    ) -> None:
        self.items: dict[str, Object] = {}
        self.synced = asyncio.Event()
        self.problem: str | None = None
        self._api, self._kind, self._listener = api, kind, listener
        self._query = {"fieldSelector": fields} if fields else {}
        self._key = objects.uid if kind is kinds.ANY_POD else objects.name
        self._optional = optional
        self._deleted: OrderedDict[str, None] = OrderedDict()

    def put(self, thing: Object) -> None:
        """Also for the replies to our own writes, so that no rule sees what came before them."""
        name, meta = self._key(thing), thing["metadata"]
        old = self.items.get(name)
        if meta["uid"] in self._deleted or (old and _version(old) >= _version(thing)):
            return
        meta.pop("managedFields", None)
        self.items[name] = thing
        self._tell(old, thing)

    def remove(self, thing: Object) -> None:
        self._deleted[objects.uid(thing)] = None
        if len(self._deleted) > _DELETIONS_KEPT:
            self._deleted.popitem(last=False)
        old = self.items.get(self._key(thing))
        if old and objects.uid(old) == objects.uid(thing):
            del self.items[self._key(thing)]
            self._tell(old, None)

    async def run(self) -> None:
        version, pause_s = None, 0.0
        while True:
            await asyncio.sleep(pause_s)
            try:
                version = version or await self._list()
                self.problem = None
                self.synced.set()
                async for change, thing in self._api.watch(self._kind, version, self._query):
                    version, pause_s = thing["metadata"]["resourceVersion"], 0.0
                    if change == "DELETED":
                        self.remove(thing)
                    elif change != "BOOKMARK":
                        self.put(thing)
                pause_s = 0.1
            except ApiError as error:
                pause_s = min(_MAX_PAUSE_S, 2 * pause_s + 0.1)
                version = None if error.status in (404, 410, 504) else version
                self._failed(error)

    async def _list(self) -> str:
        found, version = await self._api.list(self._kind, self._query)
        uids = set(map(objects.uid, found))
        # One that we have created since the list was taken is not gone.
        for old in [o for o in self.items.values() if _version(o) <= int(version)]:
            if objects.uid(old) not in uids:
                self.remove(old)
        for thing in found:
            self.put(thing)
        return version

    def _tell(self, old: Object | None, new: Object | None) -> None:
        try:
            self._listener(old, new)
        except Exception:  # One object, however odd, must not stop the watch on the rest.
            logger.exception("The bridge failed on one of the %s.", self._kind.plural)

    def _failed(self, error: ApiError) -> None:
        if error.status == 410:
            return
        if error.status == 404:  # Its CRD is not installed, so there are none.
            self.synced.set()
            if self._optional:
                return
        problem = f"cannot watch {self._kind.plural}: {error}"
        if problem != self.problem:
            logger.warning("The bridge %s", problem)
        self.problem = problem


def _version(thing: Object) -> int:
    """Within one kind, versions are numbers that rise."""
    return int(thing["metadata"]["resourceVersion"])
