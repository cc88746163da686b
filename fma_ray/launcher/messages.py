"""What a launcher tells the controller."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray.devices import Device
from fma_ray.scheduling.events import Found

BORROWED_VARIABLE = "FMA_BORROWED_GPUS"


@dataclass(frozen=True)
class Route:
    """How a gateway reaches an engine."""

    engine: str
    url: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Site:
    """Where a launcher stands in Kubernetes, if it does."""

    node: str = ""
    group: str = ""
    borrowed: bool = False

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> "Site":
        names = (env.get("FMA_NODE_NAME", ""), env.get("RAY_NODE_TYPE_NAME", ""))
        return cls(*names, borrowed=env.get(BORROWED_VARIABLE, "").lower() in ("1", "true"))


@dataclass(frozen=True)
class Inventory:
    """What a controller needs in order to take over."""

    devices: list[Device]
    engines: list[tuple[Route, Found]]
    exits_so_far: int
    host_memory_bytes: int
    site: Site
    free_disk_bytes: int = 0  # Before it had any images.


@dataclass(frozen=True)
class EngineDetail:
    pid: int | None
    in_flight: int | None
    message: str  # While it starts, the last line of its log.
    residue_bytes: int | None
    residue_is_estimate: bool
    host_bytes: int | None


@dataclass(frozen=True)
class Details:
    """What only the launcher knows, for the status."""

    engines: dict[str, EngineDetail] = field(default_factory=dict)
    downloads: dict[str, tuple[int, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LogChunk:
    log: str
    text: str
    next_offset: int
