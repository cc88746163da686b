"""Charges each node for the host memory and the disk space that its sleepers hold."""

from dataclasses import replace

from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.scheduling import actions
from fma_ray.scheduling.actions import EventKind
from fma_ray.scheduling.state.change_set import ChangeSet
from fma_ray.scheduling.state.engine_record import EngineRecord, MemoryShortfall
from fma_ray.scheduling.state.hardware import NodeRecord

# After a failed write, no image is sent to that node's disk for this long.
_DISK_RETRY_S = 60.0
# Wakes that are short of memory count as one shortfall if they are less than this far apart.
_SAME_SHORTFALL_S = 5.0


class MemoryAccounts:
    """Records engines' memory and the moves of their weight images, and keeps the nodes' sums."""

    def __init__(self, changes: ChangeSet) -> None:
        self._changes = changes

    def record(self, engine: EngineRecord, memory: SleeperMemory, *, slept: bool = False) -> None:
        """Replace the engine's memory. Its node is charged if it has `slept`, now or before."""
        charged = engine.has_slept or slept
        if memory != engine.memory or charged != engine.has_slept:
            self.uncharge(engine)
            engine.memory = memory
            engine.has_slept = charged
            if charged:
                engine.node.charge(memory)
        if memory.residue_bytes and not memory.leaking:
            engine.model.history.residue_bytes = memory.residue_bytes
        self._changes.mark(engine)

    def record_sample(self, engine: EngineRecord, memory: SleeperMemory) -> None:
        """Record a measurement, but keep the known image, which may have moved since then."""
        self.record(engine, replace(memory, image=engine.memory.image))

    def record_stored(
        self, engine: EngineRecord, memory: SleeperMemory, expected: WeightImage | None
    ) -> None:
        """Record the outcome of a sleep or a move, which was to give the `expected` image."""
        # An expected image has the engine's own id, unless it was to share another replica's.
        if expected and memory.image and expected.id not in (engine.id, memory.image.id):
            engine.shares_image = False
        self.end_move(engine)
        self.record(engine, memory)

    def record_store_failure(self, engine: EngineRecord, reason: str) -> None:
        """Undo the charge for an image that could not be made or moved."""
        image = engine.moving_to or engine.memory.image
        assert image is not None
        if image.tier is Tier.DISK:
            self.avoid_disk(engine.node)
        self._changes.log(engine, EventKind.MOVE, f"its weights stay where they are: {reason}")
        self.end_move(engine)

    def avoid_disk(self, node: NodeRecord) -> None:
        """Send no image to the node's disk for a while, because a write to it has failed."""
        node.disk_retry_at_s = self._changes.now_s + _DISK_RETRY_S

    def revert_first_sleep(self, engine: EngineRecord) -> None:
        """Treat the engine as one that has never slept, and has its weights only on its devices."""
        image = engine.memory.image
        on_device = WeightImage(size_bytes=image.size_bytes) if image else None
        self.uncharge(engine)
        self.record(engine, replace(engine.memory, image=on_device))

    def record_shortfall(self, engine: EngineRecord, lacking_bytes: int) -> None:
        """Record that a wake found too little memory free on the engine's GPU."""
        now_s = first_s = self._changes.now_s
        if engine.shortfall and now_s < engine.shortfall.last_s + _SAME_SHORTFALL_S:
            first_s = engine.shortfall.first_s
        engine.shortfall = MemoryShortfall(lacking_bytes, first_s=first_s, last_s=now_s)
        self._changes.mark(engine)

    def begin_move(self, engine: EngineRecord, image: WeightImage, reason: str) -> None:
        """Order a sleeper's image moved to another tier. Both tiers are charged meanwhile.

        Nothing is marked as dirty until the move ends. The move may be making room for another
        engine's first sleep, and a plan made in the meantime could reopen that engine's gate.
        """
        engine.moving_to = image
        engine.node.moving_engine = engine
        engine.node.charge(SleeperMemory(image=image))
        place = "the disk" if image.tier is Tier.DISK else "host memory"
        self._changes.log(engine, EventKind.MOVE, f"its weights go to {place}, because {reason}")
        self._changes.emit(
            actions.MoveImage(launcher=engine.launcher, engine=engine.id, tier=image.tier)
        )

    def end_move(self, engine: EngineRecord) -> None:
        if engine.moving_to:
            engine.node.refund(SleeperMemory(image=engine.moving_to))
            engine.moving_to = None
            engine.node.moving_engine = None
            engine.moved_at_s = self._changes.now_s
            self._changes.mark(engine)

    def uncharge(self, engine: EngineRecord) -> None:
        if engine.has_slept:
            engine.node.refund(engine.memory)
            engine.has_slept = False
            self._changes.mark(engine)

    def retry_host_memory_waits(self, node: NodeRecord) -> None:
        """Have the node's portions planned again if they wait for host memory to be freed."""
        self._changes.mark_portions(p for p in node.portions if p.short_of_host_memory)
