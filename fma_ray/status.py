"""What `GET /fma/v1/status`, `fma status --json` and `Client.status()` give."""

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
    pid: int | None = None
    in_flight: int | None = None  # None when the engine does not say.
    state_s: float  # How long it has been in this state.
    start: str | None = None  # How it last became awake: hot, warm or cold.
    start_s: float | None = None
    residue_bytes: int | None = None  # GPU memory that it kept at its last sleep.
    residue_is_estimate: bool = False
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


class ModelStatus(BaseModel):
    name: str
    aliases: list[str]
    state: str  # Its engine's; or, without one, downloading, queued, failed or stopped.
    waiting: int
    error: str | None = None


class Status(BaseModel):
    ready: bool  # Launchers have reported, and preloading is over.
    models: list[ModelStatus]
    launchers: list[LauncherStatus]
    notes: list[str]  # What an operator should know: a fallback in use, a launcher that is stuck.
