"""Where an engine keeps its weights, and how much memory it holds while it sleeps."""

from dataclasses import dataclass
from enum import StrEnum, auto

# Every image in host memory has this name, by which /proc lists it among a process's mappings.
HOST_IMAGE_NAME = "fma-weights"


class Tier(StrEnum):
    """A place for an engine's weights, from the fastest to the slowest."""

    DEVICE = auto()
    HOST = auto()  # In an image in host memory.
    DISK = auto()  # In an image on the node's disk.


@dataclass(frozen=True, kw_only=True)
class WeightImage:
    """The copy of an engine's weights that it wakes from. Engines with equal images share one."""

    size_bytes: int
    tier: Tier = Tier.DEVICE  # DEVICE means that the image has not been made yet.
    id: str = ""


@dataclass(frozen=True)
class SleeperMemory:
    """What an engine holds while it sleeps. It is an estimate until the engine's first sleep."""

    residue_bytes: int = 0  # The GPU memory that it keeps on each of its devices.
    host_bytes: int = 0  # The host memory of its processes, without its image.
    leaking: bool = False  # Its residue has grown far beyond that of its first sleep.
    image: WeightImage | None = None  # None for an engine that sleeps without one of our images.

    @property
    def all_host_bytes(self) -> int:
        """The host memory of its processes and its image together."""
        return self.host_bytes + self.image_bytes_in(Tier.HOST)

    def image_bytes_in(self, tier: Tier) -> int:
        """Return the size of its image if that is in `tier`, and otherwise 0."""
        return self.image.size_bytes if self.image and self.image.tier is tier else 0
