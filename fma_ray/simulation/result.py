"""The record of one simulation, from which its summary and its timeline are made."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import add
from typing import NamedTuple

from fma_ray.protocol.engine import StartKind
from fma_ray.scheduling import actions
from fma_ray.simulation.packed_list import PackedList


class ServedRequest(NamedTuple):
    """A request that reached an engine, and what held it up."""

    at_s: float
    model: str
    wait_s: float  # Until it began to run. This includes its time in the engine's own queue.
    start: StartKind
    paused_s: float  # This includes the time to prefill it again.
    slowdown: float  # How many times as long as alone it ran.

    @property
    def delay_s(self) -> float:
        return self.wait_s + self.paused_s


class AwakeSpan(NamedTuple):
    """A period in which an engine was awake or draining."""

    model: str
    devices: tuple[str, ...]
    from_s: float
    to_s: float


class SwapRecord(NamedTuple):
    """The beginning of a swap."""

    at_s: float
    is_first_load: bool  # The engine had kept no image of the model, and read its checkpoint.


@dataclass(kw_only=True)
class SimulationResult:
    """What happened after preloading. Times are on the requests' own clock."""

    # These are in the order in which they ended.
    served: PackedList[ServedRequest] = field(default_factory=partial(PackedList, ServedRequest))
    refusals: Counter[str] = field(default_factory=Counter)  # By error message.
    cut_off: int = 0  # Requests that outlasted a drain_timeout.
    # By model, the requests that found all the engines that replicas.max allows awake and full.
    found_full: Counter[str] = field(default_factory=Counter)
    event_counts: Counter[actions.EventKind] = field(default_factory=Counter)
    spans: PackedList[AwakeSpan] = field(default_factory=partial(PackedList, AwakeSpan))
    swaps: PackedList[SwapRecord] = field(default_factory=partial(PackedList, SwapRecord))
    drops: int = 0  # The images that engines gave up, rather than keep them for a swap.
    peak_engines: int = 0  # The most engines at any one time, asleep or not.
    end_s: float = 0.0

    def delays_s(self) -> Iterator[float]:
        """Iterate over the delays of the served requests."""
        return map(add, self.served.column("wait_s"), self.served.column("paused_s"))
