"""The sleepers' budgets, and which sleeper goes when one would be broken."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling import images
from fma_ray.scheduling.settings import ModelPolicy, SleeperLimits
from fma_ray.scheduling.state import Device, Engine, Model, Node, Slot
from fma_ray.units import format_bytes

BUDGETS = COUNT, RESIDUE, HOST, DISK, FAMILY = (
    "sleepers_per_gpu",
    "sleeper_gpu_memory",
    "host_memory",
    "disk",
    "max_instances",
)


class Eviction(NamedTuple):
    engine: Engine
    why: str
    budget: str
    to_disk: WeightImage | None = None  # With this, only its image is moved, and it stays.


def from_devices(
    slots: Iterable[Slot],
    limits: SleeperLimits,
    now_s: float,
    *,
    sleeping: Engine | None = None,
    waking: Engine | None = None,
    incoming: bool = False,
) -> Eviction | None:
    """Who must go for `sleeping` to sleep, and for an `incoming` engine, which may be `waking`."""
    for slot in slots:
        engines = slot.device.engines
        asleep = [e for e in engines if e.state is EngineState.ASLEEP or e is sleeping]
        others_up = len(asleep) < len(engines)
        staying = [engine for engine in asleep if engine is not waking]
        # Beside an engine that stays awake, the limit also binds between the sleep and the wake.
        counted = asleep if others_up and sleeping else staying
        limit = limits.sleepers_per_device
        if len(counted) > limit + (not (others_up or incoming)):
            why = f"its device would have {len(counted)} sleepers, and sleepers_per_gpu is {limit}"
            return Eviction(_least_worth(staying or counted, lambda _: 1, now_s), why, COUNT)
        if eviction := _for_residue(slot.device, staying, now_s):
            return eviction
    return None


def from_node(
    node: Node, now_s: float, sleeping: Engine | None = None, planned: Sequence[SleeperMemory] = ()
) -> Eviction | None:
    """Who must go, or move to the disk, for the node's sleepers to fit in host memory.

    `planned` is what first sleeps are about to add. The last of them is that of `sleeping`.
    """
    total = node.host_bytes_with(planned)
    if total <= node.host_budget_bytes:
        return None
    budget = f"host_memory allows {format_bytes(node.host_budget_bytes)}"
    if sleeping and (own := planned[-1].all_host_bytes) > node.host_budget_bytes:
        remedy = "the disk has no room for it" if planned[-1].image else "try sleep_level: 2"
        why = f"asleep it would take {format_bytes(own)}, and {budget}; {remedy}"
        return Eviction(sleeping, why, HOST)
    engines = node.engines
    why = f"the node's sleepers would take {format_bytes(total)}, and {budget}"
    # Memory that is about to come back needs no further eviction. The caller waits for it.
    stopping = (e for e in engines if e.state is EngineState.STOPPING and e.has_slept)
    if victim := next(stopping, node.transferring):
        return Eviction(victim, why, HOST)

    def size(engine: Engine) -> int:
        return (planned[-1] if engine is sleeping else engine.memory).all_host_bytes

    asleep = [e for e in engines if (e.state is EngineState.ASLEEP or e is sleeping) and size(e)]
    if movable := images.movable_to_disk(asleep, now_s):
        victim = _least_worth(movable, size, now_s)
        return Eviction(victim, why, HOST, images.foresee(victim, Tier.DISK))
    # Rather a better sleeper now than a wait for a start on some other device.
    at_once = [e for e in asleep if not any(slot.device.operating for slot in e.slots)]
    return Eviction(_least_worth(at_once or asleep, size, now_s), why, HOST) if asleep else None


def from_disk(node: Node, now_s: float) -> Eviction | None:
    """Who must go because images that were to be shared on the disk turned out to differ."""
    if node.disk_bytes <= node.disk_budget_bytes or node.transferring:
        return None
    sizes = {e: size for e in node.engines if (size := e.memory.image_bytes_in(Tier.DISK))}
    asleep = [engine for engine in sizes if engine.state is EngineState.ASLEEP]
    if not asleep or any(engine.state is EngineState.STOPPING for engine in sizes):
        return None
    held, budget = format_bytes(node.disk_bytes), format_bytes(node.disk_budget_bytes)
    why = f"the node's disk images take {held}, and budgets.disk allows {budget}"
    return Eviction(_least_worth(asleep, sizes.__getitem__, now_s), why, DISK)


def for_wake(engine: Engine, lacking_bytes: int, now_s: float) -> Eviction:
    """Who must go for a sleeper whose GPU stays short: itself, if the others' residue is less."""
    why = f"{engine.model.name} lacks {format_bytes(lacking_bytes)} of GPU memory to wake"
    neighbours = dict.fromkeys(other for slot in engine.slots for other in slot.device.engines)
    others = [e for e in neighbours if e is not engine and e.state is EngineState.ASLEEP]
    others = [other for other in others if other.memory.residue_bytes]
    if sum(other.memory.residue_bytes for other in others) < lacking_bytes:
        return Eviction(engine, f"{why}, so a smaller engine takes its place", RESIDUE)
    return Eviction(_least_worth(others, lambda e: e.memory.residue_bytes, now_s), why, RESIDUE)


def from_family(slots: Iterable[Slot], policy: ModelPolicy) -> Eviction | None:
    """Who must go for a new engine to keep within its family's limit."""
    for slot in slots if policy.launcher_config_limit else ():
        kin = [
            e
            for e in slot.device.engines
            if e.model.policy.launcher_config == policy.launcher_config
        ]
        asleep = [
            engine
            for engine in kin
            if engine.state is EngineState.ASLEEP and not engine.reservation
        ]
        if asleep and len(kin) >= (policy.launcher_config_limit or 0):
            why = f"{policy.launcher_config} allows {policy.launcher_config_limit} engines on a GPU (maxInstances)"
            return Eviction(min(asleep, key=lambda engine: engine.used_at_s), why, FAMILY)
    return None


def has_room(slot: Slot, model: Model, limits: SleeperLimits, now_s: float) -> bool:
    """Whether one more engine would cost no sleeper its place, now or at a later switch."""
    engines = slot.device.engines
    if len(engines) > limits.sleepers_per_device:
        return False
    known = [model.history.residue_bytes, *(engine.memory.residue_bytes for engine in engines)]
    residue_bytes = sum(residue or max(known) for residue in known)
    return residue_bytes <= slot.device.reserve_bytes and _node_has_room(slot, model, now_s)


def _node_has_room(slot: Slot, model: Model, now_s: float) -> bool:
    node = slot.node
    # It will be like its model's other engines, and share the image of one on this node.
    twin = min(model.engines, key=lambda engine: engine.node is not node, default=None)
    if twin and not twin.memory.image:
        host_bytes = max(model.weight_bytes, twin.memory.host_bytes)
        return node.host_bytes + host_bytes <= node.host_budget_bytes
    like = [twin] if twin else [engine for engine in slot.engines if engine.memory.image]
    processes = max((engine.memory.host_bytes for engine in like), default=0)
    image = (twin and twin.memory.image) or WeightImage(size_bytes=model.weight_bytes)
    in_host, on_disk = (
        SleeperMemory(host_bytes=processes, image=replace(image, tier=tier))
        for tier in (Tier.HOST, Tier.DISK)
    )
    fitting = on_disk if node.has_disk_for([on_disk], now_s) else in_host
    needed = min(node.host_bytes_with([memory]) for memory in (in_host, fitting))
    return needed <= node.host_budget_bytes


def worth_of_copy(model: Model, others: int, now_s: float) -> float:
    """A copy helps only when all the `others` are on busy devices, so each is worth far less."""
    return model.history.requests.at(now_s) / others**3


def has_worse_copy(slot: Slot, model: Model, now_s: float) -> bool:
    """Whether a copy of `model` should take the place of one of another model."""
    own = worth_of_copy(model, len(model.engines), now_s)
    worths = (_worth(e, now_s) for e in slot.engines if e.state is EngineState.ASLEEP)
    return any(not only and 2 * (worth + 1) < own for only, worth in worths)


def _worth(engine: Engine, now_s: float) -> tuple[bool, float]:
    """Whether it is its model's only engine, and what keeping it is expected to save."""
    model = engine.model
    if others := sum(other is not engine and other.lasting for other in model.engines):
        return False, worth_of_copy(model, others, now_s)
    return True, model.history.requests.at(now_s) * model.history.cost_s[EngineState.STARTING]


def _for_residue(device: Device, sleepers: list[Engine], now_s: float) -> Eviction | None:
    held, reserve = sum(e.memory.residue_bytes for e in sleepers), device.reserve_bytes
    if held <= reserve:
        return None
    over = f"the sleepers would hold {format_bytes(held)} of a {format_bytes(reserve)} reserve"
    # One that could not fit even alone, or that leaks, would only cost the others their places.
    if offenders := [e for e in sleepers if e.memory.leaking or e.memory.residue_bytes > reserve]:
        offender = max(offenders, key=lambda engine: engine.memory.residue_bytes)
        verb = "has grown to" if offender.memory.leaking else "is"
        own = format_bytes(offender.memory.residue_bytes)
        return Eviction(offender, f"its residue {verb} {own}, and {over}", RESIDUE)
    holding = [engine for engine in sleepers if engine.memory.residue_bytes]
    return Eviction(_least_worth(holding, lambda e: e.memory.residue_bytes, now_s), over, RESIDUE)


def _least_worth(sleepers: list[Engine], size: Callable[[Engine], int], now_s: float) -> Engine:
    """Per unit of whatever is short. One that somebody waits for is about to be used."""
    unwanted = [
        e
        for e in sleepers
        if not (e.reservation or (e.model.demand and e.model.demand.engine is e))
    ]
    sleepers = [e for e in unwanted if not e.lasting] or unwanted or sleepers
    sleepers = [e for e in sleepers if not e.model.policy.evict_last] or sleepers

    def rank(engine: Engine) -> tuple[float, ...]:
        only, worth = _worth(engine, now_s)
        return only, worth / size(engine), engine.used_at_s

    least = min(sleepers, key=rank)
    if least.model.policy.strict_lru:
        return min((e for e in sleepers if e.model.policy.strict_lru), key=lambda e: e.used_at_s)
    return least
