"""What the administration routes give, and `Client` with them."""

from pydantic import BaseModel


class DeviceStatus(BaseModel):
    id: str
    kind: str  # gpu or cpu
    index: int
    name: str
    memory_bytes: int
    portion: float


class EngineStatus(BaseModel):
    id: str
    model: str
    state: str  # starting, awake, draining, asleep, waking, stopping or failed
    devices: list[str]
    share: float = 0.0  # Of each of those devices, while it is not asleep.
    pinned: bool = False
    pid: int | None = None
    in_flight: int | None = None  # None when the engine does not say.
    state_s: float  # How long it has been in this state.
    start: str | None = None  # How it last became awake: hot, warm or cold.
    start_s: float | None = None
    residue_bytes: int | None = None  # GPU memory that it kept at its last sleep.
    residue_is_estimate: bool = False
    host_bytes: int | None = None  # What it is charged, once it has slept.
    tier: str | None = None  # Where its weights are: device, host or disk.
    image_bytes: int | None = None
    message: str = ""  # What a start is doing, or why the engine failed.


class DownloadStatus(BaseModel):
    model: str
    done_bytes: int
    total_bytes: int


class LauncherStatus(BaseModel):
    id: str
    node: str
    devices: list[DeviceStatus]
    engines: list[EngineStatus]
    downloads: list[DownloadStatus]
    host_bytes: int = 0  # These four are its whole node's.
    host_budget_bytes: int = 0
    disk_bytes: int = 0
    disk_budget_bytes: int = 0


class ModelStatus(BaseModel):
    name: str
    aliases: list[str]
    weights: str | None = None  # Its hub commit or a digest of its files, once that is known.
    state: str  # Its engine's; or, without one, downloading, queued, failed or stopped.
    waiting: int
    waited_s: float | None = None  # By the oldest of them.
    why_waiting: str | None = None
    error: str | None = None


class NodeStatus(BaseModel):
    """A Kubernetes node whose GPUs are handed out by DRA."""

    name: str
    gpus: int
    used: int
    holders: dict[str, list[str]]  # The Pods on each GPU that is in use.


class Status(BaseModel):
    ready: bool  # Launchers have reported, and preloading is over.
    models: list[ModelStatus]
    launchers: list[LauncherStatus]
    notes: list[str]  # What an operator should know: a fallback in use, a launcher that is stuck.
    nodes: list[NodeStatus] = []
    rollout: list[str] = []  # What an apply under way is waiting for.


class EventRecord(BaseModel):
    number: int  # Rises with each.
    time: float  # Unix time.
    model: str
    engine: str
    devices: list[str]
    kind: str  # start, wake, drain, reopen, sleep, move, evict, stop or fail
    reason: str


class Change(BaseModel):
    model: str
    kind: str  # add, remove, update (its engines go on) or replace (they are restarted)
    details: list[str]
