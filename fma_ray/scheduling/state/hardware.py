"""The records of nodes, of their devices, and of the portions that launchers hold of those."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING

from fma_ray.protocol.memory import SleeperMemory, Tier, WeightImage
from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup
from fma_ray.scheduling.events import EXTERNAL_LAUNCHER
from fma_ray.scheduling.state.activation import PendingActivation, Trigger

if TYPE_CHECKING:
    from fma_ray.scheduling.state.engine_record import EngineRecord


@dataclass(eq=False, kw_only=True)
class NodeRecord:
    """A Ray node, whose sleepers share one budget of host memory and one of disk space."""

    id: str
    portions: list["DevicePortion"] = field(default_factory=list)
    draining: bool = False  # Its engines are to end, and nothing is placed on it.
    replace_by_s: float = -math.inf  # If so, its pinned engines serve until then at the latest.
    host_budget_bytes: float = math.inf
    disk_budget_bytes: int = 0
    disk_retry_at_s: float = -math.inf  # After a failed write, its disk counts as full until then.
    moving_engine: "EngineRecord | None" = None  # A node moves one weight image at a time.
    # Every engine that has slept is charged, even while it is awake, because its image stays.
    # An image that several engines share counts once.
    host_bytes: int = 0
    disk_bytes: int = 0
    images: Counter[WeightImage] = field(default_factory=Counter)  # With their numbers of users.

    @property
    def engines(self) -> list["EngineRecord"]:
        return list(dict.fromkeys(e for portion in self.portions for e in portion.engines))

    def host_bytes_with(self, sleepers: Sequence[SleeperMemory]) -> int:
        """Return the host memory that would be in use with these further sleepers."""
        if not sleepers:
            return self.host_bytes
        process_bytes = sum(memory.host_bytes for memory in sleepers)
        return self.host_bytes + process_bytes + self.new_image_bytes(sleepers, Tier.HOST)

    def free_bytes(self, tier: Tier) -> float:
        """Return what the budget of host memory, or that of the disk, has left."""
        if tier is Tier.DISK:
            return self.disk_budget_bytes - self.disk_bytes
        return self.host_budget_bytes - self.host_bytes

    def has_disk_for(self, sleepers: Sequence[SleeperMemory], now_s: float) -> bool:
        """Return whether the disk could take the images of these further sleepers."""
        fits = self.disk_bytes + self.new_image_bytes(sleepers, Tier.DISK) <= self.disk_budget_bytes
        return fits and now_s >= self.disk_retry_at_s

    def new_image_bytes(self, sleepers: Sequence[SleeperMemory], tier: Tier) -> int:
        """Return the size of these sleepers' images in `tier` that the node does not have."""
        new = {memory.image for memory in sleepers if memory.image not in self.images}
        return sum(image.size_bytes for image in new if image and image.tier is tier)

    def charge(self, memory: SleeperMemory) -> None:
        self.host_bytes = self.host_bytes_with([memory])
        self.disk_bytes += self.new_image_bytes([memory], Tier.DISK)
        if memory.image:
            self.images[memory.image] += 1

    def refund(self, memory: SleeperMemory) -> None:
        """Take back a charge. An image is refunded when its last user has gone."""
        if memory.image:
            self.images[memory.image] -= 1
            if not self.images[memory.image]:
                del self.images[memory.image]
        self.host_bytes -= memory.host_bytes + self.new_image_bytes([memory], Tier.HOST)
        self.disk_bytes -= self.new_image_bytes([memory], Tier.DISK)


@dataclass(eq=False, kw_only=True)
class DeviceRecord:
    """A GPU or a CPU slot. Several launchers may each hold a portion of it."""

    id: str
    portions: list["DevicePortion"] = field(default_factory=list)
    switching: "EngineRecord | None" = None  # The one that wakes, sleeps or stops on it.
    starting: "EngineRecord | None" = None  # It stays set while a start is being cancelled.
    possible_sleepers: int = 0  # How many of its engines can sleep.
    switch_s: float = 0.0  # The time of all its wakes so far, and of the sleeps that made no image.

    @property
    def operating(self) -> "EngineRecord | None":
        """The engine whose operation holds the device, so that no other may begin.

        A start holds it only until it has profiled, because vLLM sizes its KV cache from the whole
        GPU's free memory. After that, it holds up only other starts.
        """
        if self.starting and not self.starting.profiled:
            return self.starting
        return self.switching

    def blocking(
        self, activation: PendingActivation, victims: Collection["EngineRecord"] = ()
    ) -> "EngineRecord | None":
        """Return the engine whose operation has to end before this activation can begin."""
        if self.starting and (activation.engine is None or self.starting in victims):
            return self.starting
        return self.operating

    @property
    def engines(self) -> list["EngineRecord"]:
        if len(self.portions) == 1:  # This is the usual case, and every plan comes here.
            return self.portions[0].engines
        return [engine for portion in self.portions for engine in portion.engines]

    @property
    def reserve_bytes(self) -> int:
        """The GPU memory that its sleepers' residue may take."""
        return sum(portion.capacity.reserve_bytes for portion in self.portions)


@dataclass(eq=False, kw_only=True)
class DevicePortion:
    """What one launcher holds of one device, which is usually all of it.

    Engines run on portions, and pending activations queue on them. The external engines of a
    borrowed GPU have a portion too, under `EXTERNAL_LAUNCHER`.
    """

    node: NodeRecord
    launcher: str
    device: DeviceRecord
    capacity: DeviceCapacity
    peers: list["DevicePortion"]  # Its launcher's portions of this capacity, itself included.
    borrowed: bool = False  # Only a reservation that names its device may use it.
    worker_group: str = ""
    engines: list["EngineRecord"] = field(default_factory=list)
    resident_engines: list["EngineRecord"] = field(default_factory=list)  # Those not asleep.
    activations: list[PendingActivation] = field(default_factory=list)
    # Its last plan waits for host memory, which an engine on another device may free.
    short_of_host_memory: bool = False
    place: int | None = None  # The device of the plan that it was last matched with.

    @property
    def external(self) -> bool:
        return self.launcher == EXTERNAL_LAUNCHER

    @property
    def is_placeable(self) -> bool:
        """Whether the scheduler may choose it for a start, a wake or a swap."""
        return not (self.borrowed or self.node.draining)

    @property
    def device_group(self) -> DeviceGroup:
        return DeviceGroup(self.capacity, len(self.peers))

    @property
    def is_planned(self) -> bool:
        """Whether it is the planned device of a model that has an engine or an activation on it."""
        if self.place is None:
            return False
        models = [*(e.model for e in self.engines), *(a.model for a in self.activations)]
        return any(model.policy.place_on(self.capacity) == self.place for model in models)

    @property
    def free_bytes(self) -> int:
        """The usable memory that the shares of its resident engines leave free."""
        taken = sum(engine.share_bytes for engine in self.resident_engines)
        return self.capacity.usable_bytes - taken

    @property
    def unpinned_bytes(self) -> int:
        """The memory that pinned engines and pending pins leave. Preemption can free no more."""
        pinned = [engine.share_bytes for engine in self.engines if engine.pinned]
        pinned += [a.share_bytes for a in self.activations if a.trigger is Trigger.PIN]
        return self.capacity.usable_bytes - sum(pinned)

    def is_taken_from(self, engine: "EngineRecord", now_s: float) -> bool:
        """Return whether `engine` could wake here only by preempting or queueing behind others."""
        taken_bytes = sum(a.share_bytes for a in self.activations if a.model is not engine.model)
        for other in self.resident_engines:
            if other is not engine and (other.pinned or other.load(now_s)):
                taken_bytes += other.share_bytes
        return taken_bytes + engine.share_bytes > self.capacity.usable_bytes

    @property
    def foreign_portions(self) -> list["DevicePortion"]:
        """For a launcher's portion, the external one of its device; and the other way round."""
        return [portion for portion in self.device.portions if portion.external != self.external]

    def fraction_of_device(self, share_bytes: int) -> Fraction:
        """Return a share of this portion as a fraction of the whole device."""
        held = Fraction(str(self.capacity.portion))
        return Fraction(share_bytes, self.capacity.usable_bytes) * held
