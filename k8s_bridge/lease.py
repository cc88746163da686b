"""The Lease, which lets one bridge write even while two Ray clusters overlap."""

import math
import time
from datetime import UTC, datetime

from k8s_bridge import kinds, names
from k8s_bridge.api import Api, ApiError
from k8s_bridge.objects import Object, at

DURATION_S = 15
RENEW_EVERY_S = 3.0
# We stop writing this long after a renewal began, well before anyone may take over.
_TRUSTED_S = 10.0


class Lease:
    """Expiry is judged by how long we have seen it unchanged, so no two clocks need agree."""

    def __init__(self, api: Api, identity: str) -> None:
        self._api, self._identity = api, identity
        self._seen: Object | None = None
        self._seen_at_s = 0.0
        self._renewed_at_s = -math.inf

    @property
    def held(self) -> bool:
        return time.monotonic() < self._renewed_at_s + _TRUSTED_S

    @property
    def holder(self) -> str:
        return at(self._seen, "spec", "holderIdentity") or ""

    @property
    def ours(self) -> bool:
        """As far as we last saw. It stays so while the API server is away."""
        return self.holder == self._identity

    async def step(self, *, wanted: bool) -> None:
        """Renew it; or look at it, and take it if it is `wanted` and free."""
        began_s = time.monotonic()
        if self.ours and began_s < self._renewed_at_s + RENEW_EVERY_S:
            return
        if not (self.ours and self.held):
            await self._look()
        duration_s = at(self._seen, "spec", "leaseDurationSeconds") or DURATION_S
        free = not self.holder or time.monotonic() > self._seen_at_s + duration_s
        if (self.ours or (wanted and free)) and await self._write(self._identity):
            self._renewed_at_s = began_s

    async def release(self) -> None:
        self._renewed_at_s = -math.inf
        if self.ours:
            await self._write("")

    async def _look(self) -> None:
        try:
            found = await self._api.call("GET", kinds.LEASE, names.LEASE)
        except ApiError as error:
            if error.status != 404:
                raise
            found = None
        if found != self._seen:
            self._seen, self._seen_at_s = found, time.monotonic()

    async def _write(self, holder: str) -> bool:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": DURATION_S, "renewTime": now}
        lease = {"metadata": {"name": names.LEASE}} | (self._seen or {}) | {"spec": spec}
        try:
            method, name = ("PUT", names.LEASE) if self._seen else ("POST", "")
            self._seen = await self._api.call(method, kinds.LEASE, name, lease)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            self._renewed_at_s = -math.inf
            await self._look()
            return False
        return True
