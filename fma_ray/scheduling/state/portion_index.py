"""Keeps the portions sorted, so that placement looks at a few however large the cluster is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fma_ray.protocol.engine import EngineState
from fma_ray.protocol.shares import DeviceCapacity, DeviceGroup
from fma_ray.scheduling.settings import SleeperLimits
from fma_ray.scheduling.state.engine_record import EngineRecord
from fma_ray.scheduling.state.hardware import DevicePortion
from fma_ray.scheduling.state.history import log_score
from fma_ray.scheduling.state.sorted_index import SortedIndex

# With up to this many portions, the changed ones are sorted only when placement next looks, as most
# change several times before then. In a larger cluster, that would make some events slow.
_MAX_LAZY_PORTIONS = 16


class Occupancy(NamedTuple):
    """How much a portion is in use. As a sort key, it puts the best place for a start first."""

    pinned_fraction: float
    queue_length: int
    at_sleeper_limit: bool
    busy_fraction: float
    recent_load: float
    engines: int


class PortionIndex:
    """The portions of each device group, in two orders: least used first, and fullest first.

    Borrowed portions and those of draining nodes are left out, because the scheduler does not
    choose those.
    """

    def __init__(self, limits: SleeperLimits) -> None:
        self._limits = limits
        self._by_occupancy: dict[DeviceGroup, SortedIndex[DevicePortion]] = {}
        self._by_unpinned_bytes: dict[DeviceGroup, SortedIndex[DevicePortion]] = {}
        # A shortcut into `_by_occupancy`, which saves hashing a device group for each event.
        self._index_of: dict[DevicePortion, SortedIndex[DevicePortion]] = {}
        self._below_sleeper_limit: set[DevicePortion] = set()
        self._unsorted: dict[DevicePortion, None] = {}
        self._changed_at_s = 0.0

    @property
    def any_below_sleeper_limit(self) -> bool:
        """Whether sleepers_per_gpu allows a further engine on any device."""
        return bool(self._below_sleeper_limit)

    @property
    def device_groups(self) -> list[DeviceGroup]:
        """The kinds and numbers of devices that the present launchers own."""
        return [group for group, portions in self._by_occupancy.items() if portions]

    @property
    def capacities_ever_seen(self) -> list[DeviceCapacity]:
        """The kinds of devices that any launcher has owned, though it may have gone."""
        return [group.capacity for group in self._by_occupancy]

    def count(self, capacity: DeviceCapacity) -> int:
        """Return how many portions of this kind the present launchers own."""
        groups = self._by_occupancy.items()
        return sum(len(portions) for group, portions in groups if group.capacity == capacity)

    def least_used_first(self, group: DeviceGroup) -> Iterator[DevicePortion]:
        self._sort()
        return iter(self._by_occupancy[group])

    def fullest_first(self, group: DeviceGroup, share_bytes: int) -> Iterator[DevicePortion]:
        """Iterate over the portions of which pins leave `share_bytes` or more, best fit first."""
        self._sort()
        return self._by_unpinned_bytes[group].starting_at((share_bytes,))

    def occupancy(self, portion: DevicePortion) -> tuple[float, ...]:
        """Return the portion's `Occupancy` as of its last `refresh`."""
        self._sort()
        return self._index_of[portion].key_of(portion) or ()

    def register(self, portion: DevicePortion) -> None:
        """Note a new portion, whose peers must be complete. Its first `refresh` lists it."""
        if not portion.borrowed:
            index = self._by_occupancy.setdefault(portion.device_group, SortedIndex())
            if portion.is_placeable:
                self._index_of[portion] = index

    def unregister(self, portion: DevicePortion) -> None:
        if portion in self._index_of:
            self._index_of.pop(portion).discard(portion)
            self._below_sleeper_limit.discard(portion)
            self._unsorted.pop(portion, None)
            self._by_unpinned_bytes[portion.device_group].discard(portion)

    def refresh(self, portion: DevicePortion, now_s: float) -> None:
        """Have a portion sorted again. The planning loop does so for each one that was dirty."""
        if portion not in self._index_of:
            return
        if self._is_at_sleeper_limit(portion):
            self._below_sleeper_limit.discard(portion)
        else:
            self._below_sleeper_limit.add(portion)
        self._unsorted[portion] = None
        self._changed_at_s = now_s
        is_new = self._index_of[portion].key_of(portion) is None
        if is_new or len(self._index_of) > _MAX_LAZY_PORTIONS:
            self._sort()

    def _sort(self) -> None:
        for portion in self._unsorted:
            self._insert(portion, self._changed_at_s)
        self._unsorted.clear()

    def _insert(self, portion: DevicePortion, now_s: float) -> None:
        index = self._index_of[portion]
        old, new = index.key_of(portion), self._measure(portion, now_s)
        if old is None or old.pinned_fraction != new.pinned_fraction:
            fullest = self._by_unpinned_bytes.setdefault(portion.device_group, SortedIndex())
            launcher_bytes = unpinned_bytes_of_peers(portion)
            for peer in portion.peers:
                fullest.set(peer, (peer.unpinned_bytes, launcher_bytes))
        index.set(portion, new)

    def _is_at_sleeper_limit(self, portion: DevicePortion) -> bool:
        return portion.device.possible_sleepers > self._limits.sleepers_per_device

    def _measure(self, portion: DevicePortion, now_s: float) -> Occupancy:
        usable_bytes = portion.capacity.usable_bytes
        busy_bytes = sum(
            engine.share_bytes
            for engine in portion.resident_engines
            if engine.state is not EngineState.AWAKE or engine.load(now_s)
        )
        return Occupancy(
            pinned_fraction=1 - portion.unpinned_bytes / usable_bytes,
            queue_length=len(portion.activations),
            at_sleeper_limit=self._is_at_sleeper_limit(portion),
            busy_fraction=busy_bytes / usable_bytes,
            recent_load=log_score(_busy_seconds(portion.engines, now_s), now_s),
            engines=len(portion.engines),
        )


def unpinned_bytes_of_peers(portion: DevicePortion) -> int:
    """Return what pins leave of all the devices of this kind in the portion's launcher."""
    return sum(peer.unpinned_bytes for peer in portion.peers)


def _busy_seconds(engines: Sequence[EngineRecord], now_s: float) -> float:
    """Sum the time of these engines' requests, taking a model's engines to share them evenly."""
    return sum(e.model.history.request_seconds.at(now_s) / len(e.model.engines) for e in engines)
