"""What a launcher tells the controller."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fma_ray.config import ModelConfig
from fma_ray.devices import Device
from fma_ray.errors import FmaError
from fma_ray.launcher.revision import RevisionKey, WeightsId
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
    weights: dict[RevisionKey, WeightsId] = field(default_factory=dict)  # That its engines serve.


@dataclass(frozen=True, kw_only=True)
class Exit:
    """An engine that ended without being told to."""

    number: int  # Rises with each.
    engine: str
    error: FmaError
    by_request: bool  # Whether one request is held to have caused it.


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What one node has of a model's files."""

    weights: WeightsId | None = None  # None with a problem.
    weight_bytes: int = 0  # The least that they take on GPUs, or 0 if that is not known.
    problem: str = ""


@dataclass(frozen=True, kw_only=True)
class Check:
    """What to find out about a model without starting it."""

    config: ModelConfig
    flags: bool  # Whether its engine takes them.
    hub: bool  # Which commit its name stands for.
    known_commit: str = ""  # The answer to that if the hub gives none.


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    commit: str = ""
    problem: str = ""
    engine_ran: bool = True  # If not, the problem says why, and nothing was checked.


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
