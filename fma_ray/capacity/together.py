"""Says which models can be awake together under a plan, for `fma check`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.protocol.shares import PlannedShare


@dataclass(frozen=True, kw_only=True)
class Combination:
    """Models that fit one device: any one of `one_of`, together with all of `beside`."""

    one_of: list[str]
    beside: tuple[str, ...]


def all_fit(
    planned: Mapping[str, PlannedShare], copies: Mapping[str, int], pool: DevicePool
) -> bool:
    """Return whether the plan has every model awake at once, each with this many replicas."""
    loads = defaultdict[object, int](int)
    unplaced = []
    for name, each in planned.items():
        size = pool.capacity.share_bytes(each.share)
        if each.place is None:
            unplaced += [size] * each.share.devices * copies[name]
        else:
            loads[each.place] += size
    room = [pool.capacity.usable_bytes - load for load in loads.values()]
    room += [pool.capacity.usable_bytes] * (pool.count - len(room))
    for size in sorted(unplaced, reverse=True):
        fitting = [index for index, free in enumerate(room) if free >= size]
        if not fitting:
            return False
        room[min(fitting, key=room.__getitem__)] -= size
    return True


def combinations(planned: Mapping[str, PlannedShare], pool: DevicePool) -> list[Combination]:
    """Return what fits beside each model: its planned neighbours, or else the smallest models."""
    sizes = {name: pool.capacity.share_bytes(each.share) for name, each in planned.items()}
    smallest_first = sorted(sizes, key=sizes.__getitem__)
    alternatives = defaultdict[tuple[str, ...], list[str]](list)
    shown: set[str] = set()
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if name in shown:
            continue
        room, beside = pool.capacity.usable_bytes - sizes[name], []
        for other in smallest_first:
            if sizes[other] > room:
                break
            if other != name and planned[other].place == planned[name].place:
                room -= sizes[other]
                beside.append(other)
        alternatives[tuple(beside)].append(name)
        shown.update(beside)
    return [Combination(one_of=names, beside=beside) for beside, names in alternatives.items()]
