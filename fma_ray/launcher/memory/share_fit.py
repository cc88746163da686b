"""This module judges how a model fits its share: before a start, and from what the start shows.

An automatic share rests on an estimate. If a start shows that the estimate was too low, the
controller hears of it as `ShareTooSmall`, and has the start repeated in a larger share. These
functions do no I/O.
"""

from dataclasses import dataclass

from fma_ray.capacity import needs
from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.engines.driver import CacheRoom
from fma_ray.launcher.memory.footprint import NOTICEABLE_BYTES
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.shares import Share
from fma_ray.units import format_bytes

# A start is repeated for a context that is less than this fraction of a workable one.
_SHORT_CONTEXT_FRACTION = 0.5


@dataclass(frozen=True, kw_only=True)
class ShareFit:
    """A model's profile, and the share with which one of its engines starts."""

    estimate: ModelProfile  # From the model's files.
    profile: ModelProfile  # The same, with the sizes that earlier starts have corrected.
    share: Share
    is_automatic: bool
    pool: DevicePool  # The launcher's devices of the kind on which the engine starts.
    cache_factor: int = 1  # On a CPU, it is raised if the planned cache proves too small.

    @property
    def room(self) -> CacheRoom | None:
        """The KV cache that the share is planned to hold, or None if the model has no size."""
        if not self.profile.weight_bytes:
            return None
        devices = self.share.devices
        context = needs.context_in(self.profile, self._cache_bytes, devices)
        fixed_bytes = needs.fixed_bytes(self.profile, self.pool.memory, devices)
        return CacheRoom(
            profile=self.profile,
            devices=devices,
            size_bytes=self._cache_bytes * self.cache_factor,
            spare_bytes=self._share_bytes - fixed_bytes,
            max_model_len=context,
            is_lowered=context != self.profile.max_model_len,
            is_automatic=self.is_automatic,
            on_gpu=self.pool.memory.on_gpu,
        )

    def could_use_more(self, free_bytes: int) -> bool:
        """Return whether a larger share could help a start that had this much GPU memory free.

        It could not if another program held a part of the share. A CPU slot limits nothing.
        """
        if not (self.is_automatic and self.pool.memory.on_gpu):
            return False
        if free_bytes < self._share_bytes - NOTICEABLE_BYTES:
            return False
        further = range(self.share.devices + 1, self.pool.most_together + 1)
        return self._is_part or any(count in further for count in self.profile.device_counts)

    def fixed_bytes_shown_by(self, held_bytes: int) -> int:
        """Return `Measurement.fixed_bytes` for an idle engine that holds this much of its device.

        It has no activations, and may not have touched its cache. So it can show only that the
        estimate is too low, and otherwise the result is 0.
        """
        if not self.estimate.weight_bytes:
            return 0
        estimate = needs.fixed_bytes(self.estimate, self.pool.memory, self.share.devices)
        added_cache = self._cache_bytes * (self.cache_factor - 1)  # The plan has to count it too.
        least = max(held_bytes - self._cache_bytes, estimate + added_cache)
        context_bytes = self.share.context_bytes if self.pool.memory.on_gpu else 0
        return least - context_bytes if least > estimate + NOTICEABLE_BYTES else 0

    def why_too_small(
        self, *, max_model_len: int | None, cache_bytes: int | None, held_bytes: int
    ) -> str | None:
        """Return, as a clause, why an engine that has started needs a larger share, or None.

        It has reported the context that it serves and the room for its cache, unless they are None.
        """
        if not (room := self.room):
            return None
        # vLLM keeps to its limit only by sizing the cache, so nothing stops a model that has none.
        is_exceeded = held_bytes > self._share_bytes + NOTICEABLE_BYTES
        if self._is_part and not self._has_cache and is_exceeded:
            return f"it took {format_bytes(held_bytes)} of GPU memory, which exceeds its share"
        # An engine that serves a workable context is kept, and its measurement corrects the plan.
        enough = int(min(room.max_model_len or 0, needs.WORKABLE_TOKENS) * _SHORT_CONTEXT_FRACTION)
        if max_model_len is None or max_model_len >= enough or cache_bytes is None:
            return None
        # With room for more, the model's own context is shorter than its profile says.
        if cache_bytes >= self.profile.cache.sequence_bytes(enough, self.share.devices):
            return None
        return f"its share had room for a context of only {max_model_len} tokens"

    @property
    def _share_bytes(self) -> int:
        return self.pool.bytes_of(self.share)

    @property
    def _is_part(self) -> bool:
        return self._share_bytes < self.pool.memory.usable_bytes

    @property
    def _has_cache(self) -> bool:
        return self.profile.cache.sequence_bytes(1) > 0

    @property
    def _cache_bytes(self) -> int:
        """The planned cache on each device."""
        if not self._has_cache:
            return 0
        memory, devices = self.pool.memory, self.share.devices
        return needs.cache_bytes_in(self.profile, memory, self._share_bytes, devices)
