"""The key policy decides which names a principal may see and ask for, and how often."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from fma_ray.errors import FmaError
from fma_ray.gateway.keys import token_estimate
from fma_ray.gateway.keys.rate_limits import RateLimits
from fma_ray.gateway.route_cache import RouteCache
from fma_ray.keys import KeySet, Principal
from fma_ray.protocol.gateway import RoutingApi
from fma_ray.protocol.routing import ModelTraits, Target
from fma_ray.records.record import RequestRecord

_SHARE_INTERVAL_S = 0.5


class Reservation(msgspec.Struct, frozen=True, kw_only=True):
    """The estimate that an unfinished request holds of its key's tokens a minute."""

    limits: RateLimits
    name: str
    estimate: token_estimate.TokenEstimate

    def settle(self, record: RequestRecord) -> None:
        """Release the estimate, and charge the key for what the request used. Call this once."""
        self.limits.settle(
            self.name,
            estimated_tokens=self.estimate.total,
            tokens=self.estimate.tokens_to_charge(record),
            now_s=time.monotonic(),
        )


class KeyPolicy:
    """Applies each principal's limits. To it, a name that it may not use does not exist."""

    def __init__(self, route_cache: RouteCache) -> None:
        self._route_cache = route_cache
        self._limits = RateLimits()
        self._has_rate_limits = False

    async def resolve(self, principal: Principal, name: str) -> Target:
        """Return what a name stands for, or raise the same error for forbidden and unknown ones."""
        return await self._route_cache.resolve(name, principal.models)

    def may_see(self, principal: Principal, model: str) -> bool:
        """Return whether a message to the principal may name `model`."""
        return principal.models is None or model in principal.models

    def traits(self, principal: Principal) -> Mapping[str, ModelTraits]:
        """Return the traits of the models that a message to the principal may suggest."""
        traits = self._route_cache.traits
        return {model: each for model, each in traits.items() if self.may_see(principal, model)}

    def admit(self, principal: Principal, path: str, body: bytes) -> Reservation | None:
        """Count a request towards its key's rate limits, or raise `rate_limit_exceeded`.

        If there is a reservation, the caller must settle it, however the request ends.
        """
        if principal.tpm:
            estimate = token_estimate.estimate(path, body)
            self._limits.admit(principal, estimate.total, time.monotonic())
            return Reservation(limits=self._limits, name=principal.name or "", estimate=estimate)
        if principal.rpm:
            self._limits.admit(principal, 0, time.monotonic())
        return None

    def on_keys_changed(self, keys: KeySet) -> None:
        principals = (key.principal for key in keys.by_digest.values())
        limited = {each.name or "" for each in principals if each.rpm or each.tpm}
        self._limits.keep_only(limited)
        self._has_rate_limits = bool(limited)

    async def share_usage(self, routing_api: RoutingApi, gateway_id: str) -> None:
        """Exchange counts with the other gateways by way of the controller, until cancelled."""
        while True:
            if self._has_rate_limits:
                # While the controller is away, each gateway applies the limits to its own counts.
                with suppress(FmaError):
                    own = self._limits.take_unshared()
                    for usage in await routing_api.share_key_usage(gateway_id, own):
                        self._limits.add_shared(usage, time.monotonic())
            await asyncio.sleep(_SHARE_INTERVAL_S)
