"""Which tier each engine's image should be in: host memory where that has room, or the disk.

A request never waits for another engine's image to make room for a better one. An engine that
sleeps for the first time takes the room that there is, and images change places later, while
their engines are idle, so that the most used are in host memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling.state import Engine, Node

# These keep two images from changing places again and again.
_SETTLE_S = 60.0  # After a move, before it may come back to host memory.
_HEADROOM = 0.02  # Of host_memory, left free by an image that comes back.
_SWAP_FACTOR = 2  # How many times as much an image must be used, to displace another.


class Transfer(NamedTuple):
    """An order to move a sleeper's image to another tier."""

    engine: Engine
    image: WeightImage
    why: str


def foresee(engine: Engine, tier: Tier) -> WeightImage:
    """Return the image that `engine` would have in `tier`: its model's, if the node has that."""
    assert engine.memory.image is not None
    own = WeightImage(size_bytes=engine.memory.image.size_bytes, tier=tier, id=engine.id)
    for other in engine.model.engines:
        if not (engine.shares_image and other.shares_image):
            continue
        theirs = other.memory.image
        is_alike = other.node is engine.node and other.retired == engine.retired
        is_made = theirs is not None and theirs.id != other.id
        if is_alike and is_made and theirs and replace(theirs, id=own.id) == own:
            return theirs
    return own


def for_first_sleep(
    engine: Engine, planned: Sequence[SleeperMemory], now_s: float
) -> SleeperMemory:
    """Return what it will hold asleep, beside the first sleeps that are `planned` already."""
    if engine.memory.image is None:
        return engine.memory
    node = engine.node
    in_host, on_disk = (
        replace(engine.memory, image=foresee(engine, tier)) for tier in (Tier.HOST, Tier.DISK)
    )
    host_fits = node.host_bytes_with([*planned, in_host]) <= node.host_budget_bytes
    prefers_launcher = host_fits and not engine.model.policy.sleeps_on_disk
    disk_fits = node.has_disk_for([*planned, on_disk], now_s)
    return on_disk if disk_fits and not prefers_launcher else in_host


def movable_to_disk(sleepers: Iterable[Engine], now_s: float) -> list[Engine]:
    """Return those whose image would free host memory by moving, once its other users followed."""
    return [
        engine
        for engine in sleepers
        if engine.memory.image_bytes_in(Tier.HOST)
        and all(user.state is EngineState.ASLEEP for user in _users(engine))
        and engine.node.has_disk_for([SleeperMemory(image=foresee(engine, Tier.DISK))], now_s)
    ]


def rebalance(node: Node, now_s: float) -> Transfer | None:
    """Return the next move that brings the most used disk image to host memory, if one can."""
    if not node.disk_bytes or node.transferring:
        return None
    engines = node.engines
    on_disk = [e for e in engines if e.memory.image_bytes_in(Tier.DISK) and e.lasting]
    wanted = [e for e in on_disk if not e.model.policy.sleeps_on_disk]
    if not wanted:
        return None
    idle = movable_to_disk(filter(_is_idle, engines), now_s)
    victim = min(idle, key=lambda engine: _use(engine, now_s), default=None)
    for engine in sorted(wanted, key=lambda engine: -_use(engine, now_s)):
        image = foresee(engine, Tier.HOST)
        room = node.host_budget_bytes * (1 - _HEADROOM)
        lacking = node.host_bytes_with([SleeperMemory(image=image)]) - room
        is_ready = _is_idle(engine) and now_s >= engine.transferred_at_s + _SETTLE_S
        if lacking <= 0:  # Even if it is not ready, the room is kept for it.
            why = "host_memory has room for its weights"
            return Transfer(engine, image, why) if is_ready else None
        if is_ready and victim and _should_displace(engine, victim, lacking, now_s):
            why = f"{engine.model.name} is used far more, and needs its host memory"
            return Transfer(victim, foresee(victim, Tier.DISK), why)
    return None


def is_possible(transfer: Transfer, now_s: float) -> bool:
    engine, image, _ = transfer
    has_room = image.tier is Tier.HOST or engine.node.has_disk_for(
        [SleeperMemory(image=image)], now_s
    )
    return has_room and engine.state is EngineState.ASLEEP and not engine.node.transferring


def _should_displace(engine: Engine, victim: Engine, lacking: float, now_s: float) -> bool:
    frees_enough = victim.memory.image_bytes_in(Tier.HOST) >= lacking
    return frees_enough and _use(engine, now_s) > _SWAP_FACTOR * (_use(victim, now_s) + 1)


def _is_idle(engine: Engine) -> bool:
    is_wanted = engine.model.demand or engine.reservation
    return engine.state is EngineState.ASLEEP and engine.lasting and not is_wanted


def _users(engine: Engine) -> list[Engine]:
    image = engine.memory.image
    if image is None or engine.node.images[image] == 1:
        return [engine]
    return [other for other in engine.node.engines if other.memory.image == image]


def _use(engine: Engine, now_s: float) -> float:
    return engine.model.history.requests.at(now_s)
