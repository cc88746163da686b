"""The calls that the controller makes to a launcher, and what they return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from fma_ray.errors import FmaError
from fma_ray.protocol.adapters import AdapterCheck, AdapterInspection, PinsByRevision
from fma_ray.protocol.engine import (
    DiscoveredEngine,
    Drain,
    DrainIncomplete,
    EngineSlept,
    EngineStats,
    StartKind,
    WakeDeferred,
)
from fma_ray.protocol.engine_load import EngineLoad
from fma_ray.protocol.memory import SleeperMemory, Tier
from fma_ray.protocol.profile import Measurement, ModelProfile, ShareTooSmall
from fma_ray.protocol.revision import Revision, RevisionKey, WeightsId
from fma_ray.protocol.routing import Route
from fma_ray.protocol.shares import Device, Share
from fma_ray.protocol.swap import EngineGroup, SwapOptions

if TYPE_CHECKING:
    from fma_ray.config import ModelConfig

BORROWED_VARIABLE = "FMA_BORROWED_GPUS"


@dataclass(frozen=True)
class NodeInfo:
    """Where a launcher runs in Kubernetes. Outside Kubernetes, every field has its default."""

    node: str = ""  # The Kubernetes node's name.
    group: str = ""  # The KubeRay worker group's name.
    borrowed: bool = False  # Its GPUs are allocated to requester Pods, and only they may use them.

    @classmethod
    def from_env(cls, env: Mapping[str, str]) -> "NodeInfo":
        return cls(
            node=env.get("FMA_NODE_NAME", ""),
            group=env.get("RAY_NODE_TYPE_NAME", ""),
            borrowed=env.get(BORROWED_VARIABLE, "").lower() in ("1", "true"),
        )


@dataclass(frozen=True, kw_only=True)
class LauncherInventory:
    """A launcher's devices and engines: all that a new or restarted controller needs from it."""

    devices: list[Device]
    engines: list[tuple[Route, DiscoveredEngine]]
    exits_so_far: int
    host_memory_bytes: int
    node_info: NodeInfo
    free_disk_bytes: int = 0  # Before it had any images.
    weights: dict[RevisionKey, WeightsId] = field(
        default_factory=dict
    )  # Served, or kept as images.
    measurements: dict[str, Measurement] = field(default_factory=dict)  # By engine.


@dataclass(frozen=True, kw_only=True)
class EngineExit:
    """An engine that ended without being told to."""

    number: int  # Rises with each exit on this launcher.
    engine: str
    error: FmaError
    by_request: bool  # Whether one request is taken to have caused it.


@dataclass(frozen=True, kw_only=True)
class FetchResult:
    """What a launcher has found out about a revision whose files it now has."""

    weights: WeightsId
    weight_bytes: int = 0  # The least that the weights take on GPUs, or 0 if that is not known.
    group: EngineGroup | None = None  # None if the model needs an engine of its own.
    profile: ModelProfile = field(default_factory=ModelProfile)  # From the files that it now has.


@dataclass(frozen=True, kw_only=True)
class EngineStarted:
    """A start has ended, and the engine's gate is open."""

    route: Route
    start: StartKind
    memory: SleeperMemory  # An estimate of what it will hold asleep.
    group: EngineGroup | None = None  # None if it cannot swap.
    measurement: Measurement = field(default_factory=Measurement)


@dataclass(frozen=True, kw_only=True)
class EngineSwapped:
    """A swap has ended. The engine refuses its earlier routes, which were for other weights."""

    route: Route
    memory: SleeperMemory  # Its image is that of the new model.


@dataclass(frozen=True)
class SwapRefused:
    """A swap found a fault before it began. The engine is as it was."""

    engine: str
    error: FmaError
    is_disk_full: bool = False  # Otherwise the new model's files are at fault.


@dataclass(frozen=True, kw_only=True)
class FileInspection:
    """What one node has of a model's files."""

    weights: WeightsId | None = None  # None if there is a problem.
    weight_bytes: int = 0  # The least that the weights take on GPUs, or 0 if that is not known.
    problem: str = ""


@dataclass(frozen=True, kw_only=True)
class ModelCheck:
    """What to find out about a model without starting it."""

    config: "ModelConfig"
    flags: bool  # Ask its engine whether it accepts the model's flags.
    hub: bool  # Ask the hub which commit its name stands for.
    known_commit: str = ""  # The commit to assume if the hub does not answer.


@dataclass(frozen=True, kw_only=True)
class ModelCheckResult:
    """The outcome of a ModelCheck."""

    commit: str = ""
    problem: str = ""
    engine_ran: bool = True  # If not, `problem` says why, and nothing was checked.


@dataclass(frozen=True, kw_only=True)
class EngineDetails:
    """The part of an engine's status that only its launcher knows."""

    pid: int | None
    in_flight: int | None
    message: str  # While it starts, the last line of its log.
    residue_bytes: int | None
    residue_is_estimate: bool
    host_bytes: int | None
    adapters: Sequence[str] = ()  # The names of those that it has loaded.


@dataclass(frozen=True)
class LauncherDetails:
    """The part of the status that only a launcher knows."""

    engines: dict[str, EngineDetails] = field(default_factory=dict)
    downloads: dict[str, tuple[int, int]] = field(default_factory=dict)  # Bytes done, and in all.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LogChunk:
    """New text from one engine's log, and the offset from which to read on."""

    log: str
    text: str
    next_offset: int


class LauncherApi(Protocol):
    """A launcher as the controller sees it. `Launcher` describes each call.

    Any call raises UnreachableError once the launcher is gone.
    """

    async def configure(self, revisions: Sequence[Revision], adapters: PinsByRevision) -> None: ...
    async def inventory(self) -> LauncherInventory: ...
    async def inspect(self, models: Mapping[str, "ModelConfig"]) -> dict[str, FileInspection]: ...
    async def profile(self, models: Mapping[str, "ModelConfig"]) -> dict[str, ModelProfile]: ...
    async def inspect_adapters(
        self, checks: Mapping[str, AdapterCheck], on_hub: bool
    ) -> dict[str, AdapterInspection]: ...
    async def check(self, checks: Mapping[str, ModelCheck]) -> dict[str, ModelCheckResult]: ...
    async def fetch(self, revision: Revision, wanted: WeightsId | None) -> FetchResult: ...
    async def cancel_fetch(self, key: RevisionKey) -> None: ...
    async def start(
        self,
        engine_id: str,
        revision: Revision,
        device_ids: Sequence[str],
        share: Share,
        planned: ModelProfile | None = None,
    ) -> EngineStarted | ShareTooSmall: ...
    async def close_gate(self, engine_id: str, tickets: int) -> None: ...
    async def reopen(self, engine_id: str) -> None: ...
    async def sleep(
        self, engine_id: str, drain: Drain, tier: Tier, swap_follows: bool = False
    ) -> EngineSlept | DrainIncomplete: ...
    async def move_image(self, engine_id: str, tier: Tier) -> SleeperMemory: ...
    async def wake(self, engine_id: str) -> WakeDeferred | None: ...
    async def swap(
        self, engine_id: str, revision: Revision, options: SwapOptions
    ) -> EngineSwapped | SwapRefused | WakeDeferred: ...
    async def drop_image(self, engine_id: str, key: RevisionKey) -> None: ...
    async def stop(self, engine_id: str, drain: Drain) -> DrainIncomplete | None: ...
    async def monotonic_s(self) -> float: ...
    async def borrow_until(self, deadline_s: float) -> bool: ...
    async def stats(self, after: int) -> tuple[int, list[EngineStats]]: ...
    async def exits(self, after: int) -> list[EngineExit]: ...
    async def crashing_request(self, engine_id: str) -> str | None: ...
    async def details(self) -> LauncherDetails: ...
    async def loads(self) -> dict[str, EngineLoad]: ...
    async def logs(self, name: str, offsets: Mapping[str, int]) -> list[LogChunk]: ...
    async def close(self) -> None: ...
