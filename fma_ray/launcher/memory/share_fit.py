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
from fma_ray.protocol.profile import CacheShape, ModelProfile
from fma_ray.protocol.shares import Share
from fma_ray.units import format_bytes

# A context that is less than this fraction of the planned one is worth another start.
_SHORT_CONTEXT_FRACTION = 0.5


@dataclass(frozen=True, kw_only=True)
class ShareFit:
    """A model's profile, and the share with which one of its engines starts."""

    profile: ModelProfile
    share: Share
    is_automatic: bool
    pool: DevicePool  # The launcher's devices of the kind on which the engine starts.

    @property
    def room(self) -> CacheRoom | None:
        """The KV cache that the share is planned to hold, or None if the model has no size."""
        if not self.profile.weight_bytes:
            return None
        memory, devices = self.pool.memory, self.share.devices
        size_bytes = needs.cache_bytes_in(self.profile, memory, self._share_bytes, devices)
        context = needs.context_in(self.profile, size_bytes, devices)
        return CacheRoom(
            size_bytes=size_bytes,
            shape=self.profile.cache,
            max_model_len=context,
            is_lowered=context != self.profile.max_model_len,
            is_automatic=self.is_automatic,
            on_gpu=memory.on_gpu,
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

    def fixed_bytes(self, *, allowed_bytes: int, cache_bytes: int | None, held_bytes: int) -> int:
        """Return `Measurement.fixed_bytes` for an engine on a GPU.

        It was allowed to allocate `allowed_bytes`, has reported `cache_bytes` of those as left for
        its cache, and holds `held_bytes` with its CUDA context.
        """
        if cache_bytes is not None:
            return max(0, allowed_bytes - cache_bytes)
        # What an idle engine holds lacks its activations, so it can only raise an estimate.
        return held_bytes - self.share.context_bytes if self._is_exceeded_by(held_bytes) else 0

    def why_too_small(self, *, max_model_len: int | None, held_bytes: int) -> str | None:
        """Return, as a clause, why an engine that has started needs a larger share, or None."""
        if self._is_part and self._is_exceeded_by(held_bytes):
            return f"it took {format_bytes(held_bytes)} of GPU memory, which exceeds its share"
        planned = self.room.max_model_len if self.room else None
        if not (planned and max_model_len):
            return None
        # A model does not get a further GPU only to make a workable context longer.
        wanted = planned if self._is_part else min(planned, needs.WORKABLE_TOKENS)
        if max_model_len < wanted * _SHORT_CONTEXT_FRACTION:
            return f"its share had room for a context of only {max_model_len} of {planned} tokens"
        return None

    @property
    def _share_bytes(self) -> int:
        return self.pool.bytes_of(self.share)

    @property
    def _is_part(self) -> bool:
        return self._share_bytes < self.pool.memory.usable_bytes

    def _is_exceeded_by(self, held_bytes: int) -> bool:
        """Return whether a model with no KV cache holds more than its share.

        vLLM keeps to its limit only by sizing the cache, so nothing stops such a model.
        """
        has_no_cache = bool(self.profile.weight_bytes) and self.profile.cache == CacheShape()
        return has_no_cache and held_bytes > self._share_bytes + NOTICEABLE_BYTES
