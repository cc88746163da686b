"""Chooses the kept images to drop when a budget is short, and the tier of a swap's new image.

A kept image is never moved. It may be dropped, and its model's next swap then loads the checkpoint
into the tier that suits it. An engine's own image moves by the rules in `tiers.py`. So the most
used images end up in host memory, and the others on the disk.
"""

from collections import defaultdict
from typing import NamedTuple

from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling.policy import tiers
from fma_ray.scheduling.state import (
    EngineRecord,
    ModelRecord,
    NodeRecord,
    PendingActivation,
    Trigger,
)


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
    return next((holders[0] for _, holders in _droppable(node, tier, now_s)), None)


def room_for(swap: PendingActivation, now_s: float) -> ImageRoom | None:
    """Find room for the image of a swap's model, or return None if the budgets have none.

    The swap's engine has made its own image.
    """
    engine, model = swap.engine, swap.model
    assert engine is not None
    if kept := engine.kept.get(model):
        return ImageRoom(kept.image, [])
    in_host = _room_in(Tier.HOST, swap, now_s)
    if in_host and _deserves_host(model, in_host.dropped, now_s):
        return in_host
    has_disk = now_s >= engine.node.disk_retry_at_s
    on_disk = _room_in(Tier.DISK, swap, now_s) if has_disk else None
    return on_disk or in_host


def displaced_by(engine: EngineRecord, now_s: float) -> list[Holder] | None:
    """Return what to drop so that the engine's disk image can move to host memory.

    Return None if it is not to move, and an empty list if there is room already.
    """
    node, size_bytes = engine.node, engine.memory.image_bytes_in(Tier.DISK)
    if not size_bytes or engine.terminating or node.moving_engine:
        return None
    if now_s < engine.moved_at_s + tiers.SETTLE_S:
        return None
    image = tiers.expected_image(engine, Tier.HOST)
    room_bytes = node.host_budget_bytes * (1 - tiers.HEADROOM)
    lacking_bytes = node.host_bytes_with([SleeperMemory(image=image)]) - room_bytes
    dropped = _to_drop(node, Tier.HOST, lacking_bytes, now_s)
    return dropped if dropped is not None and _deserves_host(engine.model, dropped, now_s) else None


def _deserves_host(model: ModelRecord, displaced: list[Holder], now_s: float) -> bool:
    if model.policy.sleeps_on_disk:
        return False
    return all(tiers.is_used_far_more(model, other.model, now_s) for other in displaced)


def _room_in(tier: Tier, swap: PendingActivation, now_s: float) -> ImageRoom | None:
    engine = swap.engine
    assert engine is not None
    image = _expected_image(engine, swap.model, tier)
    new_bytes = engine.node.new_image_bytes([SleeperMemory(image=image)], tier)
    lacking_bytes = new_bytes - engine.node.free_bytes(tier) if new_bytes else 0
    dropped = _to_drop(engine.node, tier, lacking_bytes, now_s, swapping=engine)
    if dropped is None or (dropped and swap.trigger is Trigger.PRELOAD):
        return None
    return ImageRoom(image, dropped)


def _expected_image(engine: EngineRecord, model: ModelRecord, tier: Tier) -> WeightImage:
    """Return the model's image that the node has in `tier`, or else a new one.

    As in `tiers.expected_image`, an image that has yet to be made has its engine's id.
    """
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


def _to_drop(
    node: NodeRecord,
    tier: Tier,
    lacking_bytes: float,
    now_s: float,
    swapping: EngineRecord | None = None,
) -> list[Holder] | None:
    """Return what has to go to free `lacking_bytes` in `tier`, or None if that cannot be done."""
    dropped: list[Holder] = []
    if lacking_bytes <= 0:
        return dropped
    for image, holders in _droppable(node, tier, now_s, swapping):
        dropped += holders
        lacking_bytes -= image.size_bytes
        if lacking_bytes <= 0:
            return dropped
    return None


def _droppable(
    node: NodeRecord, tier: Tier, now_s: float, swapping: EngineRecord | None = None
) -> list[tuple[WeightImage, list[Holder]]]:
    """List the images that dropping would free, with their holders, the least useful first.

    The present image of an engine that is `swapping` is among them.
    """
    holders: dict[WeightImage, list[Holder]] = defaultdict(list)
    for engine in node.engines:
        images = {model: kept.image for model, kept in engine.kept.items()}
        if engine is swapping and engine.memory.image:
            images[engine.model] = engine.memory.image
        # A swap that is refused needs its previous image, and a failed trial the old weights.
        previous = engine.swap.previous if engine.swap else None
        for model, image in images.items():
            if image.tier is tier and model is not previous and not model.policy.evict_last:
                holders[image].append(Holder(engine, model))
    freed = [item for item in holders.items() if len(item[1]) == node.images[item[0]]]
    return sorted(freed, key=lambda item: max(_rank(h.model, item[0], now_s) for h in item[1]))


def _rank(model: ModelRecord, image: WeightImage, now_s: float) -> tuple[float, ...]:
    """Return a sort key that puts first the image to drop. Each saves a request one load."""
    history = model.history
    saved = history.requests_per_s(now_s) * history.load_s / max(1, image.size_bytes)
    return bool(model.waiters), 0.0 if model.policy.strict_lru else saved, history.requested_at_s
