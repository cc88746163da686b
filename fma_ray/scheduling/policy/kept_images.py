"""Chooses the kept images to drop when a budget is short, and the tier of a swap's new image.

A kept image is never moved. It is dropped, and the model's next swap loads its checkpoint into the
tier that suits it then. So the most used images end up in host memory, and the others on the disk.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling.state import EngineRecord, ModelRecord, NodeRecord, PendingActivation

# While the disk has room, an image displaces another only if it is used this many times as much.
_DISPLACE_FACTOR = 2
# A further load is worth its time only for a model that has had to wait this often.
_RELOAD_REQUESTS = 4


class Holder(NamedTuple):
    """An engine, and a model whose image it has."""

    engine: EngineRecord
    model: ModelRecord


class ImageRoom(NamedTuple):
    """The image that a swap gives its engine, and those that have to be dropped for it."""

    image: WeightImage
    dropped: list[Holder]  # One may be that of the model which the engine has served so far.


def least_worth_keeping(node: NodeRecord, tier: Tier, now_s: float) -> Holder | None:
    """Return the node's kept image in `tier` that saves the least for its size, if it has any."""
    ranks = {holder: _rank(holder.model, image, now_s) for holder, image in _kept_on(node, tier)}
    return min(ranks, key=ranks.__getitem__, default=None)


def room_for(swap: PendingActivation, now_s: float) -> ImageRoom | None:
    """Find room for the image of a swap's model, or return None if the budgets have none.

    The swap's engine has made its own image.
    """
    engine, model = swap.engine, swap.model
    assert engine is not None
    kept, prefers_disk = engine.kept.get(model), model.policy.sleeps_on_disk
    if kept and (kept.image.tier is Tier.HOST or prefers_disk or not _may_reload(swap, now_s)):
        return ImageRoom(kept.image, [])
    in_host = _room_in(Tier.HOST, engine, model, now_s)
    deserves_host = in_host and all(
        _is_used_far_more(model, other.model, now_s) for other in in_host.dropped
    )
    if in_host and deserves_host and not prefers_disk:
        return in_host._replace(dropped=in_host.dropped + ([Holder(engine, model)] if kept else []))
    if kept:
        return ImageRoom(kept.image, [])
    has_disk = now_s >= engine.node.disk_retry_at_s
    on_disk = _room_in(Tier.DISK, engine, model, now_s) if has_disk else None
    return on_disk or in_host


def _may_reload(swap: PendingActivation, now_s: float) -> bool:
    """Return whether a model whose image is on the disk may be loaded again, into host memory."""
    model = swap.model
    if model.failure or model.ended_engine or model.policy.evict_last:
        return False
    return (
        swap.launcher in model.fetched_on
        and model.history.queued_requests.at(now_s) > _RELOAD_REQUESTS
    )


def _is_used_far_more(model: ModelRecord, other: ModelRecord, now_s: float) -> bool:
    own, theirs = (each.history.recent_requests.at(now_s) for each in (model, other))
    return own > _DISPLACE_FACTOR * (theirs + 1)


def _room_in(
    tier: Tier, engine: EngineRecord, model: ModelRecord, now_s: float
) -> ImageRoom | None:
    image = _expected_image(engine, model, tier)
    dropped = _to_drop(engine, image, now_s)
    return None if dropped is None else ImageRoom(image, dropped)


def _expected_image(engine: EngineRecord, model: ModelRecord, tier: Tier) -> WeightImage:
    """Return the model's image that the node has in `tier`, or else one with the engine's id."""
    assert engine.memory.image is not None
    size_bytes, node = engine.memory.image.size_bytes, engine.node
    images = [other.kept[model].image for other in model.kept_in if other.node is node]
    images += [
        other.memory.image
        for other in model.engines
        if other.node is node
        and other.memory.image
        and other.memory.image.id != other.id
        and not other.retired
    ]
    equal = (image for image in images if (image.tier, image.size_bytes) == (tier, size_bytes))
    return next(equal, WeightImage(size_bytes=size_bytes, tier=tier, id=engine.id))


def _to_drop(engine: EngineRecord, image: WeightImage, now_s: float) -> list[Holder] | None:
    """Return what has to go for `image` to fit its tier, or None if that cannot be enough."""
    node, tier = engine.node, image.tier
    new_bytes = node.new_image_bytes([SleeperMemory(image=image)], tier)
    lacking_bytes = new_bytes - node.free_bytes(tier)
    if not new_bytes or lacking_bytes <= 0:
        return []
    holders: dict[WeightImage, list[Holder]] = defaultdict(list)
    for holder, kept in _kept_on(node, tier):
        holders[kept].append(holder)
    if engine.memory.image and engine.memory.image.tier is tier:
        holders[engine.memory.image].append(Holder(engine, engine.model))
    # An image that another engine serves from would stay, so dropping it gains nothing.
    ranks = {
        kept: max(_rank(holder.model, kept, now_s) for holder in theirs)
        for kept, theirs in holders.items()
        if len(theirs) == node.images[kept]
    }
    dropped = []
    for kept in sorted(ranks, key=ranks.__getitem__):
        dropped += holders[kept]
        lacking_bytes -= kept.size_bytes
        if lacking_bytes <= 0:
            return dropped
    return None


def _kept_on(node: NodeRecord, tier: Tier) -> Iterator[tuple[Holder, WeightImage]]:
    """Yield the kept images that may be dropped. A swap that is refused needs its previous one."""
    for engine in node.engines:
        previous = engine.swap.previous if engine.swap else None
        for model, kept in engine.kept.items():
            if kept.image.tier is tier and kept is not previous:
                yield Holder(engine, model), kept.image


def _rank(model: ModelRecord, image: WeightImage, now_s: float) -> tuple[float, ...]:
    """Return a sort key that puts first the image to drop. Each saves a request one load."""
    history = model.history
    saved = history.requests_per_s(now_s) * history.load_s / max(1, image.size_bytes)
    return (
        model.policy.evict_last,
        bool(model.waiters),
        0.0 if model.policy.strict_lru else saved,
        history.requested_at_s,
    )
