"""Chooses the tier of each engine's weight image: host memory if that has room, or the disk.

A first sleep never waits for two images to swap tiers. An engine that sleeps for the first time
takes the room that there is. Images move later, while their engines sleep, so that the most used
end up in host memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling.state import EngineRecord, ModelRecord, NodeRecord

# These three constants keep two images from changing places again and again.
SETTLE_S = 60.0  # After a move, an image may not come back to host memory for this long.
HEADROOM = 0.02  # An image that comes back leaves this fraction of host_memory free.
_DISPLACE_FACTOR = 2  # An image displaces another only if it is used this many times as much.


class ImageMove(NamedTuple):
    """A decision to move a sleeper's weight image to another tier."""

    engine: EngineRecord
    image: WeightImage  # The image as it will be in the new tier.
    reason: str


def expected_image(engine: EngineRecord, tier: Tier) -> WeightImage:
    """Return the image that `engine` would have in `tier`: a replica's, if it can share one.

    An image that has yet to be made has its engine's id, until the launcher reports the real one.
    """
    assert engine.memory.image is not None
    own = WeightImage(size_bytes=engine.memory.image.size_bytes, tier=tier, id=engine.id)
    if not engine.shares_image:
        return own
    for replica in engine.model.engines:
        image = replica.memory.image
        if image is None or image.id == replica.id or not replica.shares_image:
            continue
        has_same_weights = replica.retired == engine.retired and image.size_bytes == own.size_bytes
        if has_same_weights and replica.node is engine.node and image.tier is tier:
            return image
    return own


def memory_after_first_sleep(
    engine: EngineRecord, planned: Sequence[SleeperMemory], now_s: float
) -> SleeperMemory:
    """Choose the tier of a first sleep, beside others that are `planned`, and return its memory."""
    if engine.memory.image is None:
        return engine.memory
    node = engine.node
    in_host = replace(engine.memory, image=expected_image(engine, Tier.HOST))
    on_disk = replace(engine.memory, image=expected_image(engine, Tier.DISK))
    host_fits = node.host_bytes_with([*planned, in_host]) <= node.host_budget_bytes
    if host_fits and not engine.model.policy.sleeps_on_disk:
        return in_host
    return on_disk if node.has_disk_for([*planned, on_disk], now_s) else in_host


def movable_to_disk(sleepers: Iterable[EngineRecord], now_s: float) -> list[EngineRecord]:
    """Return the sleepers whose image could move to the disk, and so free host memory.

    A shared image frees its memory only once every engine has moved it, so all must be asleep.
    """
    return [
        engine
        for engine in sleepers
        if engine.memory.image_bytes_in(Tier.HOST)
        and all(user.state is EngineState.ASLEEP for user in _users_of_image(engine))
        and _disk_has_room(engine.node, expected_image(engine, Tier.DISK), now_s)
    ]


def rebalance(node: NodeRecord, nearby: Iterable[EngineRecord], now_s: float) -> ImageMove | None:
    """Return the next move that brings the most used disk image to host memory, if one can.

    While host memory is full, only the `nearby` engines are considered, because a node may have
    hundreds. An engine is nearby in every plan for its own device, and so after each of its sleeps.
    """
    if not node.disk_bytes or node.moving_engine:
        return None
    room_bytes = node.host_budget_bytes * (1 - HEADROOM)
    free_bytes = room_bytes - node.host_bytes
    any_fits = any(i.size_bytes <= free_bytes and i.tier is Tier.DISK for i in node.images)
    wanted_in_host = [
        engine
        for engine in (node.engines if any_fits else nearby)
        if engine.memory.image_bytes_in(Tier.DISK)
        and not (engine.terminating or engine.model.policy.sleeps_on_disk)
    ]
    least_used = cache(partial(_least_used_in_host, node, now_s))
    for engine in sorted(wanted_in_host, key=lambda engine: -_requests(engine, now_s)):
        image = expected_image(engine, Tier.HOST)
        lacking_bytes = node.host_bytes_with([SleeperMemory(image=image)]) - room_bytes
        may_move = _is_unwanted_sleeper(engine) and now_s >= engine.moved_at_s + SETTLE_S
        if lacking_bytes <= 0:  # Even if it may not move yet, the room is kept for it.
            reason = "host_memory has room for its weights"
            return ImageMove(engine, image, reason) if may_move else None
        # An image that is used less than this could not even displace one that is never used.
        displaced = may_move and _requests(engine, now_s) > _DISPLACE_FACTOR and least_used()
        if displaced and _should_displace(engine, displaced, lacking_bytes, now_s):
            reason = f"{engine.model.name} is used far more, and needs its host memory"
            return ImageMove(displaced, expected_image(displaced, Tier.DISK), reason)
    return None


def can_begin(move: ImageMove, now_s: float) -> bool:
    """Return whether the engine still sleeps, and its node is free for the move and has room."""
    node = move.engine.node
    if move.engine.state is not EngineState.ASLEEP or node.moving_engine:
        return False
    return move.image.tier is Tier.HOST or _disk_has_room(node, move.image, now_s)


def is_used_far_more(model: ModelRecord, other: ModelRecord, now_s: float) -> bool:
    """Return whether the model's image deserves the host memory that the other's has."""
    own, theirs = (each.history.recent_requests.at(now_s) for each in (model, other))
    return own > _DISPLACE_FACTOR * (theirs + 1)


def _least_used_in_host(node: NodeRecord, now_s: float) -> EngineRecord | None:
    sleepers = filter(_is_unwanted_sleeper, node.engines)
    in_host = [engine for engine in sleepers if engine.memory.image_bytes_in(Tier.HOST)]
    in_host.sort(key=lambda engine: _requests(engine, now_s))
    return next((engine for engine in in_host if movable_to_disk([engine], now_s)), None)


def _should_displace(
    on_disk: EngineRecord, in_host: EngineRecord, lacking_bytes: float, now_s: float
) -> bool:
    if in_host.memory.image_bytes_in(Tier.HOST) < lacking_bytes:
        return False
    return is_used_far_more(on_disk.model, in_host.model, now_s)


def _disk_has_room(node: NodeRecord, image: WeightImage, now_s: float) -> bool:
    return node.has_disk_for([SleeperMemory(image=image)], now_s)


def _is_unwanted_sleeper(engine: EngineRecord) -> bool:
    is_wanted = engine.model.activation or engine.is_wanted
    return engine.state is EngineState.ASLEEP and not (engine.terminating or is_wanted)


def _users_of_image(engine: EngineRecord) -> list[EngineRecord]:
    image = engine.memory.image
    if image is None or engine.node.images[image] == 1:
        return [engine]
    return [other for other in engine.node.engines if other.memory.image == image]


def _requests(engine: EngineRecord, now_s: float) -> float:
    return engine.model.history.recent_requests.at(now_s)
