"""What the Kubernetes bridge and the controller tell each other. Each is a whole state."""

import hashlib
from dataclasses import dataclass, field, replace
from fractions import Fraction

from fma_ray.config import ModelConfig, policies
from fma_ray.config.schema import Budgets
from fma_ray.launcher.messages import Route
from fma_ray.scheduling.events import Claimed, Found
from fma_ray.scheduling.lifecycle import Phase
from fma_ray.scheduling.policy import Policy
from fma_ray.status import Event, NodeStatus


class DeclaredModel(ModelConfig):
    """An InferenceServerConfig, with its LauncherConfig."""

    port: int
    labels: dict[str, str]
    annotations: dict[str, str]
    family: str = ""
    family_limit: int | None = None

    @property
    def revision(self) -> str:
        served = (self.port, sorted(self.labels.items()), sorted(self.annotations.items()))
        return hashlib.sha256(repr((super().revision, served)).encode()).hexdigest()[:16]

    def policy(self, budgets: Budgets) -> Policy:
        usual = policies.policy(self, budgets)
        return replace(usual, strict_lru=True, family=self.family, family_limit=self.family_limit)


@dataclass(frozen=True)
class Duality:
    """A bound requester, for the metrics."""

    requester: str
    node: str
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Declaration:
    generation: int
    models: dict[str, DeclaredModel] | None = None  # None leaves them as they are.
    leading: bool | None = None  # Whether it holds the Lease. The next three count only if so.
    claims: list[Claimed] = field(default_factory=list)
    guests: list[Found] = field(default_factory=list)  # Direct providers, as last seen.
    doomed: list[str] = field(default_factory=list)  # Engines whose provider was deleted.
    notes: list[str] = field(default_factory=list)
    nodes: list[NodeStatus] = field(default_factory=list)
    dualities: list[Duality] = field(default_factory=list)


@dataclass(frozen=True)
class EngineView:
    model: str
    phase: Phase
    devices: tuple[str, ...]
    node: str  # Kubernetes' name for it, if its launcher knows.
    route: Route | None
    claim: str | None = None
    guest: bool = False
    borrowed: bool = False
    part: Fraction = Fraction(1)  # Of each of its devices.


@dataclass(frozen=True)
class ClaimView:
    engine: str  # Empty while it has no place.
    devices: tuple[str, ...]
    node: str
    problem: str = ""
    death: str | None = None


@dataclass(frozen=True)
class GpuView:
    node: str
    index: int
    borrowed: bool


@dataclass(frozen=True)
class Snapshot:
    version: int = 0
    generation: int = 0  # Of the last declaration. 0 means that it has had none since it started.
    engines: dict[str, EngineView] = field(default_factory=dict)
    claims: dict[str, ClaimView] = field(default_factory=dict)
    gpus: dict[str, GpuView] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
