"""The JSON bodies that the administration routes return, and that `Client` parses.

Their fields are public, and docs/api.md lists them. States and kinds are typed as plain strings,
so a client can read a value that it does not know.
"""

from enum import StrEnum, auto

from pydantic import BaseModel


class DeviceStatus(BaseModel):
    """A GPU, or a CPU slot that stands in for one."""

    id: str  # For a GPU, its UUID.
    kind: str  # gpu or cpu
    index: int
    name: str
    memory_bytes: int
    portion: float  # The fraction of the device that its launcher holds.


class KeptImageStatus(BaseModel):
    """The weight image that an engine keeps for another model, which it can swap in."""

    model: str
    tier: str  # host or disk
    image_bytes: int


class EngineStatus(BaseModel):
    """An engine, which is the process that serves one replica of a model."""

    id: str
    model: str  # A swap changes it.
    state: str  # starting, awake, draining, asleep, waking, stopping or failed
    devices: list[str]
    share: float = 0.0  # The fraction of each of its devices that it takes, unless it is asleep.
    pinned: bool = False  # Whether `replicas.min` or a requester Pod keeps it awake.
    pid: int | None = None
    in_flight: int | None = None  # The requests that it is serving, or None if that is not known.
    paused: int = 0  # The requests that it holds until its next wake. They are not in `in_flight`.
    state_s: float  # How long it has been in this state.
    start: str | None = None  # How it last became awake: hot, warm or cold.
    start_s: float | None = None  # How long that took.
    residue_bytes: int | None = None  # The GPU memory that it kept when it last went to sleep.
    residue_is_estimate: bool = False
    host_bytes: int | None = None  # What it counts against the host memory budget, once it slept.
    tier: str | None = None  # Where its weights are: device, host or disk.
    image_bytes: int | None = None  # The size of its weight image.
    message: str = ""  # What its start is doing, or why it failed.
    kept: list[KeptImageStatus] = []
    loaded_adapters: list[str] = []


class DownloadStatus(BaseModel):
    """A download of a model's files to one launcher's node."""

    model: str
    done_bytes: int
    total_bytes: int  # It is 0 until the size is known.


class LauncherStatus(BaseModel):
    """A launcher, with the devices that it manages and the engines that run on them."""

    id: str
    node: str  # Ray's id for the node.
    devices: list[DeviceStatus]
    engines: list[EngineStatus]
    downloads: list[DownloadStatus]
    draining: bool = False  # Its node is draining, so it gets no new engine.
    # What sleepers use, and may use. These four count the whole node, not only this launcher.
    host_bytes: int = 0
    host_budget_bytes: int = 0
    disk_bytes: int = 0
    disk_budget_bytes: int = 0


class GatewayStatus(BaseModel):
    """A gateway that listens on a node, besides the first one, which is Ray Serve's."""

    node: str  # Ray's id for the node.
    name: str  # The node's host name. Under the Helm chart, that is the Pod's name.
    port: int
    pid: int


class ModelStatus(BaseModel):
    """A model, and the requests that are waiting for it or are paused."""

    name: str
    aliases: list[str]
    adapters: list[str] = []
    presets: list[str] = []
    weights: str | None = None  # Its hub commit or a digest of its files, once that is known.
    group: str | None = None  # It is equal for models that can share an engine, once that is known.
    # These are None until they are known.
    kind: str | None = None  # generate, embed, rerank, classify or transcribe
    engine: str | None = None  # What serves it, such as vllm or torch.
    share: str | None = None  # What an engine of it takes while awake, such as "2.1 GiB".
    max_model_len: int | None = None  # The context that it is served with.
    lowered_from: int | None = None  # Its own context, if that does not fit its share.
    can_sleep: bool = True  # Otherwise its engines are stopped to make room.
    # The state of the engine that is nearest to serving. A model without an engine is asleep if it
    # has a kept image, and otherwise downloading, queued, failed or stopped.
    state: str
    waiting: int
    waited_s: float | None = None  # How long the oldest request has waited.
    paused: int = 0  # The requests that its sleepers hold.
    paused_s: float | None = None  # How long the oldest of those pauses has lasted.
    why_waiting: str | None = None  # Why requests wait, or stay paused.
    error: str | None = None


class NodeStatus(BaseModel):
    """A Kubernetes node whose GPUs are allocated by DRA (dynamic resource allocation)."""

    name: str
    gpus: int
    used: int
    holders: dict[str, list[str]]  # The Pods on each GPU that is in use.


class Status(BaseModel):
    """The state of the whole server, as `fma status --json` prints it."""

    ready: bool  # Whether the launchers have reported and preloading is over.
    models: list[ModelStatus]
    launchers: list[LauncherStatus]
    notes: list[str]  # What an operator should know, such as a launcher that is stuck.
    nodes: list[NodeStatus] = []
    gateways: list[GatewayStatus] = []
    rollout: list[str] = []  # What a running apply is waiting for.


class EventRecord(BaseModel):
    """One entry of the event log: something that happened to an engine, and why."""

    number: int  # Each event has a higher number than the one before it.
    time: float  # Unix time.
    model: str
    engine: str
    devices: list[str]
    # start, wake, swap, drain, reopen, sleep, pause, resume, move, drop, evict, stop or fail.
    # Or node, for a node's drain, which has no model and no engine.
    kind: str
    reason: str
    requests: int = 0  # For a pause or a resume, the number of requests.
    paused_s: float = 0.0  # For a resume, how long they were paused.


class Span(BaseModel):
    """A period in which one engine held its share of its devices for one model.

    It lasts from the order to start, wake or swap until the sleep or the exit has finished. All
    times are Unix times.
    """

    id: str
    model: str
    engine: str
    launcher: str
    devices: list[str]
    share: float  # The fraction of each of its devices.
    began: float
    began_by: str  # start, wake, swap, or found if it was running before the controller knew it.
    began_reason: str
    awake: float | None = None  # When it became ready for requests.
    left: float | None = None  # When its sleep or its stop began.
    state: str | None = None  # Its engine's state, while the span is open.
    ended: float | None = None
    ended_by: str | None = None  # sleep, swap, evict, stop, fail, or lost with its launcher.
    ended_reason: str | None = None


class Timeline(BaseModel):
    """Which models have held which devices."""

    now: float  # The server's Unix time.
    spans: list[Span]  # Oldest first.


class ChangeKind(StrEnum):
    """What an apply does to a model."""

    ADD = auto()
    REMOVE = auto()
    UPDATE = auto()  # Its settings change, and its engines keep running.
    REPLACE = auto()  # It gets a new revision, so its engines are restarted.


class Change(BaseModel):
    """How an apply changes one model."""

    model: str
    kind: str  # A value of ChangeKind.
    details: list[str]  # One line for each setting that differs.
