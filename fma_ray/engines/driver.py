"""The launcher's side of a kind of engine: all that fma-ray has to know about it from outside.

The engine's own process runs a `Server` (see base.py). Its driver runs everywhere else: it checks
the config, chooses flags and variables, and tells a running engine to sleep and wake. A driver
keeps no state, and imports nothing of the engine.
"""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

from fma_ray.engines.base import CHILD_KILLED_CODE, EngineSpec
from fma_ray.engines.machine import NodeHardware
from fma_ray.model_files import checkpoint
from fma_ray.protocol.memory import Tier

# Control routes of the engines that keep their weights in an image.
INFO_PATH = "/fma/engine"
STORE_PATH = "/fma/engine/store"
# What torch and transformers print when a model does not load, and what that means.
_FAILURES = {
    r"MemoryError|CUDA out of memory|Cannot allocate memory": "it ran out of memory",
    r"JSONDecodeError|not a valid JSON file": "its config.json, or another file, is not valid JSON",
    r"SafetensorError|UnpicklingError": "its weight files are damaged or incomplete",
    r"no file named \w*model": "its folder has no weights",
    r"Unrecognized model in": "its folder has no config.json that names its architecture",
    r"does not recognize this architecture": "its engine does not know its architecture",
    r"trust_remote_code=True` to": "it has code of its own, and args lacks --trust-remote-code",
    r"(?m)^ModuleNotFoundError": "a Python package that it needs is not installed",
}


class EngineClient(Protocol):
    """A connection to one engine's control routes."""

    async def command(self, path: str, fields: object = None) -> dict[str, Any]:
        """Post `fields`, and return the JSON reply. Raise FmaError for any status but 200."""

    async def get(self, path: str) -> tuple[int, str]:
        """Return the status and the beginning of the body."""


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What an engine that has started can do."""

    image_bytes: int = 0  # The size of its weights' image, or 0 if it cannot make one.
    backup_bytes: int = 0  # Without an image: the host memory that its first sleep will take.
    forked: bool = True  # False if its child processes had to import everything again.
    notes: Sequence[str] = ()  # Each fallback that it uses, for the status.


@dataclass(frozen=True, kw_only=True)
class Stored:
    """The outcome of storing an engine's weights."""

    id: str = ""  # Equal for engines that share an image.
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class RequestedShare:
    """What an engine's own flags say about the GPUs that it wants."""

    devices: int | None = None
    fraction: Fraction | None = None


class EngineDriver:
    """The driver of any `fma_ray.Engine`. Other kinds override what differs."""

    spans_devices = True
    owned_env: Mapping[str, str] = {}  # Variables that the user cannot override.
    failures: Mapping[str, str] = _FAILURES

    def __init__(self, name: str, server: str) -> None:
        self.name = name  # As the config's `engine` has it.
        self.server = server  # The import path of its `Server`.

    # The config

    def check_args(self, args: Sequence[str]) -> None:
        """Raise ValueError for flags that it cannot be given."""

    def requested_share(self, args: Sequence[str]) -> RequestedShare:
        return RequestedShare()

    def weight_bytes(self, folder: Path, args: Sequence[str]) -> int:
        """Return the least that the weights in `folder` take on GPUs, or 0 if it is not known."""
        return checkpoint.read(folder).bytes_in(None)

    def input_paths(self, args: Sequence[str]) -> list[str]:
        """Return what the flags name that shapes its answers, and may be a file or a folder."""
        return []

    # A start

    def default_env(
        self, machine: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the variables that it runs best with. Those in `env` win over them."""
        return {}

    def default_args(self, machine: NodeHardware, folder: Path, args: Sequence[str]) -> list[str]:
        """Return flags to put before `args`, for the choices that these leave open."""
        return []

    def was_disturbed(self, log: str) -> bool:
        """Whether a start failed only because of a neighbour on its GPU, and is worth repeating."""
        return False

    def measured_args(self, args: Sequence[str], log: str) -> list[str]:
        """Return flags that spare later starts the measurement of memory that `log` shows."""
        return []

    def explain_failure(self, log: str) -> str | None:
        """If `log` shows a usual cause of a failed start, say it in words for any client."""
        return next((why for sign, why in self.failures.items() if re.search(sign, log)), None)

    # A running engine

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        """Called once, when it has started."""
        backs_up = spec.device == "cuda" and spec.sleep_level == 1
        return EngineInfo(backup_bytes=weight_bytes if backs_up else 0)

    async def store(self, client: EngineClient, tier: Tier, folder: Path) -> Stored:
        """Have an engine that can make an image make it in `tier`, or move it there."""
        return Stored(**await client.command(STORE_PATH, {"tier": tier, "folder": str(folder)}))

    async def sleep(self, client: EngineClient) -> None:
        await client.command("/sleep")

    async def wake(self, client: EngineClient) -> None:
        await client.command("/wake_up")

    def has_crashed(self, exit_code: int, log: str) -> bool:
        """Whether it ended by itself, which a request may have caused, and was not killed."""
        return exit_code not in (-signal.SIGKILL, -signal.SIGTERM, CHILD_KILLED_CODE)

    async def check_health(self, client: EngineClient) -> str | None:
        """Return why it cannot serve, if it says so. An engine that hangs does not answer."""
        # vLLM's /health stays green while its engine core hangs. This route asks the core.
        status, _ = await client.get("/is_sleeping")
        return f"failed its health check with {status}" if status >= 500 else None
