"""Which sleeper has to go."""

from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.state import Engine, Slot


def victim(
    slot: Slot, limit: int, *, waking: Engine | None = None, sleeping: Engine | None = None
) -> Engine | None:
    """Return a sleeper to stop, if the device would be over budget after the given move."""
    slots = slot.on_same_device
    sleepers = [
        engine
        for each in slots
        for engine in each.engines
        if engine is sleeping or (engine.phase is Phase.ASLEEP and engine is not waking)
    ]
    residue_bytes = sum(engine.residue_bytes for engine in sleepers)
    if len(sleepers) <= limit and residue_bytes <= sum(each.reserve_bytes for each in slots):
        return None
    # The least recently used, but one that somebody waits for is about to be used.
    return min(sleepers, key=lambda e: (e.model in slot.node.queue, e is sleeping, e.since_s))
