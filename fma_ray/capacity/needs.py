"""Works out how much of a device one model needs, and how long a context a share has room for."""

from bisect import bisect_right
from dataclasses import dataclass

from fma_ray.protocol.profile import ModelKind, ModelProfile
from fma_ray.protocol.shares import DeviceCapacity, Share

# A chat model with a healthy cache holds its whole context, and at least this many tokens of
# ordinary requests, which are this long.
HEALTHY_TOKENS = 32_768
_REQUEST_TOKENS = 4096
# A context is lowered to this in order to stay on fewer GPUs, or to leave room for small models.
WORKABLE_TOKENS = 8192

# A model that can be sized but whose kind is in doubt is one that both chats and hears audio.
CHAT_KINDS = (ModelKind.GENERATE, None)
_DECODING = (*CHAT_KINDS, ModelKind.TRANSCRIBE)  # The kinds whose requests keep a cache.

# The awake engines of a node's CPU slots may take this fraction of its memory between them.
_CPU_MEMORY_FRACTION = 0.7
# A cache on a CPU takes at most this fraction, because sleepers may hold much of the same memory.
_CPU_CACHE_FRACTION = 0.15
_CPU_CACHE_FLOOR_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The memory in which the awake engines of one device run: a GPU's own, or the host's."""

    usable_bytes: int
    max_cache_bytes: int  # For one engine.
    on_gpu: bool

    @classmethod
    def of_gpu(cls, capacity: DeviceCapacity) -> "Memory":
        usable = capacity.usable_bytes
        return cls(usable_bytes=usable, max_cache_bytes=usable, on_gpu=True)

    @classmethod
    def of_cpu_slot(cls, host_memory_bytes: int, slots: int) -> "Memory":
        slot_bytes = host_memory_bytes // slots
        return cls(
            # In whole thousandths, which are the unit of an automatic share there.
            usable_bytes=max(1, int(slot_bytes * _CPU_MEMORY_FRACTION) // 1000) * 1000,
            max_cache_bytes=max(_CPU_CACHE_FLOOR_BYTES, int(slot_bytes * _CPU_CACHE_FRACTION)),
            on_gpu=False,
        )


def fixed_bytes(profile: ModelProfile, memory: Memory, devices: int = 1) -> int:
    """Return what the model takes on each device before it has any cache."""
    context = Share(devices).context_bytes if memory.on_gpu else 0
    return context + -(-profile.weight_bytes // devices) + profile.overhead_bytes


def healthy_cache_bytes(profile: ModelProfile, memory: Memory) -> int:
    """Return the cache with which a model on one device serves its whole context, and a batch."""
    context = profile.max_model_len or HEALTHY_TOKENS
    request = min(context, _REQUEST_TOKENS)
    requests = HEALTHY_TOKENS // _REQUEST_TOKENS
    one, batch = profile.cache.sequence_bytes(context), profile.cache.sequence_bytes(request)
    wanted = max(one, batch * requests) if profile.kind in _DECODING else one
    return max(min(wanted, memory.max_cache_bytes), one if profile.is_length_fixed else 0)


def healthy_bytes(profile: ModelProfile, memory: Memory) -> int:
    """Return the share of one device in which the model has a healthy cache."""
    return fixed_bytes(profile, memory) + healthy_cache_bytes(profile, memory)


def bytes_for(profile: ModelProfile, memory: Memory, tokens: int, devices: int = 1) -> int:
    """Return the share of each device in which the model's context is `tokens`, or all of it."""
    context = profile.max_model_len or tokens
    length = context if profile.is_length_fixed else min(context, tokens)
    return fixed_bytes(profile, memory, devices) + profile.cache.sequence_bytes(length, devices)


def cache_bytes_in(
    profile: ModelProfile, memory: Memory, share_bytes: int, devices: int = 1
) -> int:
    """Return the cache that the model has on each device, in a share of this size.

    On a GPU that is all the rest of the share. On a CPU, more than a healthy cache would only take
    memory from the sleepers. A CPU slot is no hard limit either, so a model that exceeds one still
    gets a small cache.
    """
    rest = share_bytes - fixed_bytes(profile, memory, devices)
    if memory.on_gpu:
        return max(rest, 0)
    healthy = healthy_cache_bytes(profile, memory)
    return healthy if profile.is_length_fixed else min(healthy, max(rest, _CPU_CACHE_FLOOR_BYTES))


def context_in(profile: ModelProfile, cache_bytes: int, devices: int = 1) -> int | None:
    """Return the model's context, lowered to what a cache of this size holds. None is unknown."""
    context = profile.max_model_len
    if context is None or profile.is_length_fixed:
        return context
    lengths = range(1, context + 1)
    held = bisect_right(
        lengths, cache_bytes, key=lambda n: profile.cache.sequence_bytes(n, devices)
    )
    return max(held, profile.least_model_len)


def context_of(
    profile: ModelProfile, memory: Memory, share_bytes: int, devices: int = 1
) -> int | None:
    """Return the context that the model is expected to have in a share of this size."""
    return context_in(profile, cache_bytes_in(profile, memory, share_bytes, devices), devices)
