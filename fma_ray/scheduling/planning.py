"""The next step for one slot."""

from dataclasses import dataclass

from fma_ray.scheduling.eviction import victim
from fma_ray.scheduling.lifecycle import SETTLED, Phase
from fma_ray.scheduling.state import Engine, Slot


@dataclass(frozen=True)
class Move:
    engine: Engine
    to: Phase


@dataclass(frozen=True)
class Create:
    model: str


def next_step(slot: Slot, sleeper_limit: int) -> Move | Create | None:
    """Serve the model that has waited longest, after whatever was asked for by hand."""
    # One operation at a time on a device: vLLM sizes its cache from the whole card's free memory.
    if any(e.phase not in SETTLED for each in slot.on_same_device for e in each.engines):
        return None
    for engine in slot.engines:
        if engine.goal is Phase.STOPPING:
            return Move(engine, Phase.STOPPING)
        if engine.goal is Phase.ASLEEP:
            return _put_to_sleep(engine, sleeper_limit)

    engines = {engine.model: engine for engine in slot.engines}
    # A model that is still downloading holds nobody up.
    startable = (
        demand.model
        for demand in slot.demands
        if demand.model in engines or (slot.host, demand.model) in slot.node.fetched
    )
    if (wanted := next(startable, None)) is None:
        return None
    sleeper = engines.get(wanted)
    if occupant := slot.occupant:
        # A sleep would be wasted on an engine that the budget then evicts.
        if victim(slot, sleeper_limit, waking=sleeper, sleeping=occupant) is occupant:
            return Move(occupant, Phase.STOPPING)
        return _put_to_sleep(occupant, sleeper_limit)
    if evicted := victim(slot, sleeper_limit, waking=sleeper):
        return Move(evicted, Phase.STOPPING)
    return Move(sleeper, Phase.WAKING) if sleeper else Create(wanted)


def _put_to_sleep(engine: Engine, sleeper_limit: int) -> Move:
    # The limit binds while anything on the device is awake, which another host's engine may stay.
    shared = any(each.occupant for each in engine.slot.on_same_device if each is not engine.slot)
    if shared and (evicted := victim(engine.slot, sleeper_limit, sleeping=engine)):
        return Move(evicted, Phase.STOPPING)
    return Move(engine, Phase.DRAINING)
