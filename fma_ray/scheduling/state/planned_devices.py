"""Records which portion stands for each device of the plan of automatic shares.

A plan only numbers its devices: the models with the same `PlannedShare.place` are to be awake on
one together. The first of them to queue for a start decides which portion that is.
"""

from collections import Counter
from collections.abc import Iterable

from fma_ray.protocol.shares import DeviceCapacity
from fma_ray.scheduling.settings import ModelPolicy
from fma_ray.scheduling.state.hardware import DevicePortion


class PlannedDevices:
    """Matches the plan's devices with portions, one to one.

    A match lasts while the portion has an engine or a pending activation of one of those models.
    """

    def __init__(self) -> None:
        self._portions: dict[tuple[DeviceCapacity, int], DevicePortion] = {}
        self._share_bytes = Counter[tuple[DeviceCapacity, int]]()
        self._needed = Counter[DeviceCapacity]()

    def __bool__(self) -> bool:
        """Return whether the plan has anything to say about where models go."""
        return bool(self._needed)

    def reset(self, policies: Iterable[ModelPolicy]) -> None:
        """Take a new plan, whose numbers have nothing to do with those of the last one."""
        for portion in self._portions.values():
            portion.place = None
        self._portions.clear()
        self._share_bytes.clear()
        self._needed.clear()
        for policy in policies:
            if policy.trial_of:  # Its model is counted.
                continue
            for capacity, planned in policy.planned.items():
                if planned.place is not None:
                    self._needed[capacity] += (capacity, planned.place) not in self._share_bytes
                    self._share_bytes[capacity, planned.place] += policy.share_bytes_on(capacity)
                elif policy.takes_whole_devices(capacity) or not policy.min_replicas:
                    # A model that takes turns is counted as if it were alone on its devices.
                    self._needed[capacity] += planned.share.devices * max(1, policy.min_replicas)

    def match(self, portion: DevicePortion, policy: ModelPolicy) -> None:
        """Make the portion the model's planned device, unless either has a match already."""
        place = policy.place_on(portion.capacity)
        if place is None or portion.is_planned or self.portion_for(policy, portion.capacity):
            return
        if portion.node.draining:
            return
        if (lapsed := self._portions.get((portion.capacity, place))) and lapsed.place == place:
            lapsed.place = None
        portion.place = place
        self._portions[portion.capacity, place] = portion

    def portion_for(self, policy: ModelPolicy, capacity: DeviceCapacity) -> DevicePortion | None:
        """Return the model's planned device of this kind, if it has one and that is matched."""
        place = policy.place_on(capacity)
        portion = None if place is None else self._portions.get((capacity, place))
        return portion if portion and portion.place == place and portion.is_planned else None

    def share_bytes_with(self, policy: ModelPolicy, capacity: DeviceCapacity) -> int:
        """Return what the model and its planned neighbours take of their device together."""
        place = policy.place_on(capacity)
        return 0 if place is None else self._share_bytes[capacity, place]

    def devices_needed(self, capacity: DeviceCapacity) -> int:
        """Return how many such devices hold the plan's models, if all are to be awake at once."""
        return self._needed[capacity]
