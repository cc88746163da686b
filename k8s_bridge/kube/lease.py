"""Leader election on a Lease, so that only one bridge writes while two Ray clusters overlap.

It does not use `kubernetes.aio.leaderelection`, because the hand-over has to follow an order. A
bridge competes only while its cluster is the active one. The outgoing bridge goes on renewing until
its engines have left the borrowed GPUs, and only then releases the Lease. So the caller drives each
step.
"""

import math
import time
from datetime import UTC, datetime
from functools import partial

from k8s_bridge.kube import kinds
from k8s_bridge.kube.api import ApiClient, ApiError
from k8s_bridge.kube.objects import Object, at

RENEW_EVERY_S = 3.0  # At most. A short Lease is renewed ten times in its duration.
# The holder stops acting once this part of the duration has passed since its last renewal began,
# well before another bridge may take over.
HELD_FRACTION = 0.75
_CALL_TIMEOUT_S = 5.0  # So that a call which hangs leaves time for further tries.


class Lease:
    """One candidate's view of a Lease.

    The Lease counts as expired once this process has seen it unchanged for its duration. Its
    timestamps are never compared, so the candidates' clocks need not agree.
    """

    def __init__(self, api: ApiClient, *, name: str, identity: str, duration_s: float) -> None:
        self.duration_s = duration_s
        self.last_seen: Object | None = None
        self.renewed_at_s = -math.inf  # When the last renewal began, on `time.monotonic`.
        self._call = partial(api.call, timeout_s=_CALL_TIMEOUT_S)
        self._name = name
        self._identity = identity
        self._changed_at_s = 0.0

    @property
    def holder(self) -> str:
        """The identity in the Lease when it was last read, or "" if there was none."""
        return at(self.last_seen, "spec", "holderIdentity") or ""

    @property
    def names_us(self) -> bool:
        """Whether we were the holder when it was last read. An API outage does not change this."""
        return self.holder == self._identity

    @property
    def held(self) -> bool:
        """Whether we have renewed the Lease recently enough to write safely."""
        return time.monotonic() < self.renewed_at_s + HELD_FRACTION * self.duration_s

    async def refresh(self, *, acquire: bool) -> None:
        """Renew the Lease if it is ours. Otherwise read it and, with `acquire`, take it if free."""
        began_s = time.monotonic()
        interval_s = min(RENEW_EVERY_S, self.duration_s / 10)
        if self.names_us and began_s < self.renewed_at_s + interval_s:
            return
        if not (self.names_us and self.held):
            await self._read()
        should_write = self.names_us or (acquire and self._is_free())
        if should_write and await self._write(self._identity):
            self.renewed_at_s = began_s

    async def release(self) -> None:
        """Give the Lease up, so that the next holder need not wait for it to expire."""
        self.renewed_at_s = -math.inf
        if self.names_us:
            await self._write(holder="")

    def _is_free(self) -> bool:
        duration_s = at(self.last_seen, "spec", "leaseDurationSeconds") or self.duration_s
        return not self.holder or time.monotonic() > self._changed_at_s + duration_s

    async def _read(self) -> None:
        try:
            lease = await self._call("GET", kinds.LEASE, self._name)
        except ApiError as error:
            if error.status != 404:
                raise
            lease = None
        if lease != self.last_seen:
            self.last_seen = lease
            self._changed_at_s = time.monotonic()

    async def _write(self, holder: str) -> bool:
        """Set the holder. Return False if somebody else has changed the Lease since it was read."""
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": math.ceil(self.duration_s),
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        try:
            if self.last_seen:
                lease = self.last_seen | {"spec": spec}
                self.last_seen = await self._call("PUT", kinds.LEASE, self._name, lease)
            else:
                lease = {"metadata": {"name": self._name}, "spec": spec}
                self.last_seen = await self._call("POST", kinds.LEASE, body=lease)
        except ApiError as error:
            if not error.is_stale:
                raise
            self.renewed_at_s = -math.inf
            await self._read()
            return False
        return True
