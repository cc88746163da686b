"""Checks the sleepers' budgets, and names the next sleeper to evict when one would be broken.

Each function returns one eviction at most. The planner asks again when that engine has gone. None
of them names a sleeper that holds paused requests, even if that leaves a budget exceeded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling.actions import Budget
from fma_ray.scheduling.policy import kept_images, tiers
from fma_ray.scheduling.policy.retention import least_worth_keeping
from fma_ray.scheduling.settings import ModelPolicy, SleeperLimits
from fma_ray.scheduling.state import (
    DevicePortion,
    DeviceRecord,
    EngineRecord,
    ModelRecord,
    NodeRecord,
)
from fma_ray.units import format_bytes


class Eviction(NamedTuple):
    """A sleeper that has to give up what it holds of a budget."""

    engine: EngineRecord
    reason: str
    budget: Budget
    to_disk: WeightImage | None = None  # If set, the engine stays, and only its image is moved.
    kept_for: ModelRecord | None = None  # If set, only the image that it keeps for this model goes.


def for_devices(
    portions: Iterable[DevicePortion],
    limits: SleeperLimits,
    now_s: float,
    *,
    sleeping: EngineRecord | None = None,
    waking: EngineRecord | None = None,
    incoming: bool = False,
) -> Eviction | None:
    """Return an eviction that keeps these devices within sleepers_per_gpu and sleeper_gpu_memory.

    `sleeping` counts as already asleep, and `waking` as already awake. `incoming` means that an
    engine is about to start or wake.
    """
    limit = limits.sleepers_per_device
    for portion in portions:
        engines = portion.device.engines
        asleep = [e for e in engines if e.state is EngineState.ASLEEP or e is sleeping]
        has_resident = len(asleep) < len(engines)
        staying = [engine for engine in asleep if engine is not waking]
        # Beside an engine that stays awake, the limit also binds between the sleep and the wake.
        counted = asleep if has_resident and sleeping else staying
        # A device on which all engines sleep may have one more.
        allowed = limit if has_resident or incoming else limit + 1
        if len(counted) > allowed and (evictable := _evictable(staying) or _evictable(counted)):
            evicted = least_worth_keeping(evictable, lambda _: 1, now_s)
            why = f"its device would have {len(counted)} sleepers, and sleepers_per_gpu is {limit}"
            return Eviction(evicted, why, Budget.SLEEPERS_PER_GPU)
        if eviction := _for_residue(portion.device, staying, now_s):
            return eviction
    return None


def for_host_memory(
    node: NodeRecord,
    now_s: float,
    sleeping: EngineRecord | None = None,
    planned: Sequence[SleeperMemory] = (),
) -> Eviction | None:
    """Return an eviction, or a move to the disk, that keeps the node within host_memory.

    `planned` is what first sleeps are about to add. The last of them is that of `sleeping`.
    """
    total_bytes = node.host_bytes_with(planned)
    if total_bytes <= node.host_budget_bytes:
        return None
    allows = f"host_memory allows {format_bytes(node.host_budget_bytes)}"
    if sleeping and planned[-1].all_host_bytes > node.host_budget_bytes:
        remedy = "the disk has no room for it" if planned[-1].image else "try sleep_level: 2"
        takes = f"asleep it would take {format_bytes(planned[-1].all_host_bytes)}"
        return Eviction(sleeping, f"{takes}, and {allows}; {remedy}", Budget.HOST_MEMORY)
    why = f"the node's sleepers would take {format_bytes(total_bytes)}, and {allows}"
    engines = node.engines
    # If memory is about to be freed, name the engine that frees it. The planner waits for that.
    stopping = (e for e in engines if e.state is EngineState.STOPPING and e.has_slept)
    if freeing := next(stopping, node.moving_engine):
        return Eviction(freeing, why, Budget.HOST_MEMORY)

    def size(engine: EngineRecord) -> int:
        return (planned[-1] if engine is sleeping else engine.memory).all_host_bytes

    asleep = [e for e in engines if (e.state is EngineState.ASLEEP or e is sleeping) and size(e)]
    movable = tiers.movable_to_disk(asleep, now_s)
    moved = least_worth_keeping(movable, size, now_s) if movable else None
    # A dropped image and one on the disk both cost a read from the disk, so the less used goes.
    kept = kept_images.least_worth_keeping(node, Tier.HOST, now_s)
    if kept and not (moved and _rate(moved.model, now_s) < _rate(kept.model, now_s)):
        return Eviction(kept.engine, why, Budget.HOST_MEMORY, kept_for=kept.model)
    if moved:
        return Eviction(moved, why, Budget.HOST_MEMORY, tiers.expected_image(moved, Tier.DISK))
    # It is better to stop a more useful sleeper at once than to wait for another device's start.
    asleep = _evictable(asleep)
    if not asleep:
        return None
    stoppable = [
        e for e in asleep if not e.in_flight and not any(p.device.operating for p in e.portions)
    ]
    return Eviction(least_worth_keeping(stoppable or asleep, size, now_s), why, Budget.HOST_MEMORY)


def for_disk(node: NodeRecord, now_s: float) -> Eviction | None:
    """Return an eviction that brings the node back within its disk budget.

    Moves are planned within that budget. It can still be exceeded if two engines were expected to
    share an image, and their weights turn out to differ.
    """
    if node.disk_bytes <= node.disk_budget_bytes or node.moving_engine:
        return None
    held, budget = format_bytes(node.disk_bytes), format_bytes(node.disk_budget_bytes)
    why = f"the node's disk images take {held}, and budgets.disk allows {budget}"
    if kept := kept_images.least_worth_keeping(node, Tier.DISK, now_s):
        return Eviction(kept.engine, why, Budget.DISK, kept_for=kept.model)
    on_disk = [engine for engine in node.engines if _disk_bytes(engine)]
    asleep = _evictable(engine for engine in on_disk if engine.state is EngineState.ASLEEP)
    if not asleep or any(engine.state is EngineState.STOPPING for engine in on_disk):
        return None
    return Eviction(least_worth_keeping(asleep, _disk_bytes, now_s), why, Budget.DISK)


def for_wake(engine: EngineRecord, lacking_bytes: int, now_s: float) -> Eviction:
    """Return the eviction for a sleeper whose GPU stays too full for it to wake.

    Another sleeper on the GPU is evicted if the residue of all the others covers the shortage.
    Otherwise the sleeper itself is evicted.
    """
    why = f"{engine.model.name} lacks {format_bytes(lacking_bytes)} of GPU memory to wake"
    neighbours = _evictable(
        other
        for other in dict.fromkeys(e for p in engine.portions for e in p.device.engines)
        if other is not engine and other.state is EngineState.ASLEEP and _residue_bytes(other)
    )
    if sum(map(_residue_bytes, neighbours)) < lacking_bytes:
        why = f"{why}, so a smaller engine takes its place"
        return Eviction(engine, why, Budget.SLEEPER_GPU_MEMORY)
    evicted = least_worth_keeping(neighbours, _residue_bytes, now_s)
    return Eviction(evicted, why, Budget.SLEEPER_GPU_MEMORY)


def for_launcher_config(portions: Iterable[DevicePortion], policy: ModelPolicy) -> Eviction | None:
    """Return an eviction that makes room for a new engine within its config's maxInstances."""
    config, limit = policy.launcher_config, policy.launcher_config_limit
    if not limit:
        return None
    for portion in portions:
        engines = [e for e in portion.device.engines if e.model.policy.launcher_config == config]
        asleep = _evictable(
            e for e in engines if e.state is EngineState.ASLEEP and not e.reservation
        )
        if asleep and len(engines) >= limit:
            evicted = min(asleep, key=lambda engine: engine.used_at_s)
            why = f"{config} allows {limit} engines on a GPU (maxInstances)"
            return Eviction(evicted, why, Budget.MAX_INSTANCES)
    return None


def is_full_of_paused(
    device: DeviceRecord, limits: SleeperLimits, waking: EngineRecord | None
) -> bool:
    """Return whether sleepers that cannot be evicted leave the budgets no room for an engine."""
    paused = [e for e in device.engines if e.paused and e.state is EngineState.ASLEEP]
    if not paused or waking in paused:
        return False
    residue_bytes = sum(map(_residue_bytes, paused))
    return len(paused) > limits.sleepers_per_device or residue_bytes > device.reserve_bytes


def has_room(
    portion: DevicePortion,
    model: ModelRecord,
    limits: SleeperLimits,
    now_s: float,
    *,
    may_drop_images: bool = False,
) -> bool:
    """Return whether a new engine of `model` would evict nobody, now or at a later switch."""
    if portion.device.possible_sleepers > limits.sleepers_per_device:
        return False
    if not model.policy.can_sleep:
        return True
    # A residue that has not been measured is taken to be as large as the largest that has.
    residues = [e.memory.residue_bytes for e in portion.device.engines if e.can_sleep]
    residues.append(model.history.residue_bytes)
    if sum(residue or max(residues) for residue in residues) > portion.device.reserve_bytes:
        return False
    if may_drop_images and kept_images.least_worth_keeping(portion.node, Tier.HOST, now_s):
        return True
    return _node_has_room(portion, model, now_s)


def _node_has_room(portion: DevicePortion, model: ModelRecord, now_s: float) -> bool:
    node = portion.node
    # The new engine will be like its model's others, and share the image of one on this node.
    replica = min(model.engines, key=lambda engine: engine.node is not node, default=None)
    if replica is None:
        with_images = (engine for engine in portion.engines if engine.memory.image)
        process_bytes = max((engine.memory.host_bytes for engine in with_images), default=0)
        image = WeightImage(size_bytes=model.weight_bytes)
    elif replica.memory.image:
        process_bytes = replica.memory.host_bytes
        image = replica.memory.image
    else:  # Such an engine keeps its weights in its own processes.
        host_bytes = max(model.weight_bytes, replica.memory.host_bytes)
        return node.host_bytes + host_bytes <= node.host_budget_bytes
    in_host = SleeperMemory(host_bytes=process_bytes, image=replace(image, tier=Tier.HOST))
    on_disk = SleeperMemory(host_bytes=process_bytes, image=replace(image, tier=Tier.DISK))
    choices = [in_host, on_disk] if node.has_disk_for([on_disk], now_s) else [in_host]
    return any(node.host_bytes_with([memory]) <= node.host_budget_bytes for memory in choices)


def _for_residue(
    device: DeviceRecord, sleepers: list[EngineRecord], now_s: float
) -> Eviction | None:
    held = sum(engine.memory.residue_bytes for engine in sleepers)
    reserve = device.reserve_bytes
    if held <= reserve:
        return None
    sleepers = [engine for engine in _evictable(sleepers) if _residue_bytes(engine)]
    if not sleepers:
        return None
    why = f"the sleepers would hold {format_bytes(held)} of a {format_bytes(reserve)} reserve"
    # A sleeper that leaks, or that would not fit even alone, is evicted before any other.
    if offenders := [e for e in sleepers if e.memory.leaking or _residue_bytes(e) > reserve]:
        evicted = max(offenders, key=_residue_bytes)
        verb = "has grown to" if evicted.memory.leaking else "is"
        why = f"its residue {verb} {format_bytes(_residue_bytes(evicted))}, and {why}"
    else:
        evicted = least_worth_keeping(sleepers, _residue_bytes, now_s)
    return Eviction(evicted, why, Budget.SLEEPER_GPU_MEMORY)


def _evictable(sleepers: Iterable[EngineRecord]) -> list[EngineRecord]:
    return [engine for engine in sleepers if not engine.paused]


def _rate(model: ModelRecord, now_s: float) -> float:
    return model.history.requests_per_s(now_s)


def _residue_bytes(engine: EngineRecord) -> int:
    return engine.memory.residue_bytes


def _disk_bytes(engine: EngineRecord) -> int:
    return engine.memory.image_bytes_in(Tier.DISK)
