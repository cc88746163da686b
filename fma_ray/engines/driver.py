"""The driver half of an engine kind: all that fma-ray needs to know about the kind from outside.

The engine's own process runs an `EngineServer` (see base.py). The driver runs in the launcher and
wherever a config is checked. It validates flags, chooses default flags and variables, and tells a
running engine to sleep and wake. A driver keeps no state, and imports neither torch nor vLLM.
"""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

from fma_ray.engines.base import CHILD_KILLED_CODE, EngineSpec
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.model_files import checkpoint
from fma_ray.model_files.summary import ModelSummary
from fma_ray.protocol.adapters import AdapterEntry
from fma_ray.protocol.engine_http import IS_SLEEPING_PATH, SLEEP_PATH, WAKE_PATH
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.profile import ModelKind, ModelProfile

# The control routes that the built-in engines add, because they keep their weights in an image.
INFO_PATH = "/fma/engine"  # It reports the size of the weight image.
STORE_PATH = "/fma/engine/store"  # It makes the weight image in a tier, or moves it there.
SWAP_PATH = "/fma/engine/swap"  # It takes a `SwapCommand`, and returns the new image's `id`.
DROP_PATH = "/fma/engine/drop"  # It frees the kept image that has this `id`.
ADAPTERS_PATH = "/fma/engine/adapters"  # It replaces the `adapters`, by name.
LOADED_ADAPTERS_PATH = "/fma/engine/adapters/loaded"  # It returns their `names`.

_OUT_OF_GPU_MEMORY = r"CUDA out of memory|CUDA [Ee]rror: out of memory"
# Patterns for what torch and transformers print when a model does not load, with their meanings.
COMMON_FAILURES = {
    r"MemoryError|CUDA out of memory|Cannot allocate memory": "it ran out of memory",
    r"JSONDecodeError|not a valid JSON file": "its config.json, or another file, is not valid JSON",
    r"SafetensorError|UnpicklingError": "its weight files are damaged or incomplete",
    r"no file named \w*model": "its directory has no weights",
    r"Unrecognized model in": "its directory has no config.json that names its architecture",
    r"does not recognize this architecture": "its engine does not know its architecture",
    r"trust_remote_code=True` to": (
        "it comes with its own code, which runs only if its args have --trust-remote-code"
    ),
    r"(?m)^ModuleNotFoundError": "a Python package that it needs is not installed",
}


class EngineClient(Protocol):
    """The launcher's HTTP connection to one engine, through which a driver controls it."""

    async def command(self, path: str, fields: object = None) -> dict[str, Any]:
        """Post `fields` as JSON, and return the response. Raise FmaError for any status but 200."""

    async def get(self, path: str) -> tuple[int, str]:
        """Send a GET request, and return the status and the beginning of the body."""


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What the launcher learns about an engine once it has started."""

    image_bytes: int = 0  # The size of its weight image, or 0 if it cannot make one.
    backup_bytes: int = 0  # If it has no image, the host memory that its first sleep will take.
    can_swap: bool = False  # Whether it can take on the weights of other models of its group.
    forked: bool = True  # False if its child processes had to import everything again.
    # Each fallback that it uses, for the status. A note is a sentence without the model's name.
    notes: Sequence[str] = ()
    kind: ModelKind | None = None  # What it serves its model as, if it tells.
    max_model_len: int | None = None  # The context that it serves, if it tells.


@dataclass(frozen=True, kw_only=True)
class StoreResult:
    """The outcome of making or moving an engine's weight image."""

    id: str = ""  # The image's id, which is equal for engines that share an image.
    error: str | None = None  # Why it failed. The weights are then where they were before.


@dataclass(frozen=True, kw_only=True)
class SwapCommand:
    """Has an engine serve another model's weights. It has an image, and no request in flight.

    The engine may be awake or asleep. It keeps nothing that it has computed from its previous
    weights, and none of its adapters. Models with equal weights get the same image id.
    """

    names: Sequence[str]  # The model's name, and its aliases. The engine answers to no others.
    model: str  # The directory of its checkpoint. That is read only if `image` is empty.
    image: str = ""  # The id of an image that the engine has, which holds the model's weights.
    tier: Tier = Tier.HOST  # Where a new image goes.
    directory: str = ""  # For a new image on the disk.
    keep_previous: bool = True  # Otherwise the present image is freed, unless it is `image`.
    wake: bool = True  # Otherwise the engine is asleep, `image` is given, and it sleeps on.


@dataclass(frozen=True, kw_only=True)
class RequestedShare:
    """The share of GPUs that an engine's own flags ask for. None means that they do not say."""

    devices: int | None = None
    fraction: Fraction | None = None  # Of one GPU's memory.


@dataclass(frozen=True, kw_only=True)
class CacheRoom:
    """The KV cache that a model's share leaves room for, going by the model's profile."""

    profile: ModelProfile = field(default_factory=ModelProfile)
    devices: int = 1
    size_bytes: int  # On each device.
    # What the share has left on each device before any cache. It is negative if the weights and
    # the overhead do not fit.
    spare_bytes: int = 0
    max_model_len: int | None  # The model's context, lowered to what that cache holds.
    is_lowered: bool  # Whether that is less than the profile's.
    is_automatic: bool  # Whether the share is fma-ray's choice rather than the config's.
    on_gpu: bool


class EngineDriver:
    """The driver for any subclass of `fma_ray.Engine`. A built-in kind overrides what differs.

    Throughout, `args` is the model's `args` from the config, split into words.
    """

    spans_devices = True  # Whether one engine can run on several GPUs.
    can_sleep = True  # Otherwise an engine is stopped to make room, and started again.
    owned_env: Mapping[str, str] = {}  # The variables that fma-ray sets and a user cannot override.
    failures: Mapping[str, str] = COMMON_FAILURES  # The patterns that `explain_failure` tries.

    def __init__(self, name: str, server: str) -> None:
        self.name = name  # The value of a model's `engine` key that selects this kind.
        self.server = server  # The import path of its `EngineServer`, as "module:Class".

    @property
    def has_profile(self) -> bool:
        """Whether it overrides `profile`. Otherwise its models' files are not read for one."""
        return type(self).profile is not EngineDriver.profile

    # Reading the config

    def check_args(self, args: Sequence[str]) -> None:
        """Raise ValueError for flags that a config may not give to this kind of engine.

        The error's text is shown after the key's name, as in "args: cannot hold --port".
        """

    def requested_share(self, args: Sequence[str]) -> RequestedShare:
        """Return the share of GPUs that the flags ask for."""
        return RequestedShare()

    def weight_bytes(self, directory: Path, args: Sequence[str]) -> int:
        """Return the least GPU memory that the weights in `directory` take, or 0 if unknown."""
        return checkpoint.read(directory).bytes_in(None)

    def profile(
        self, summary: ModelSummary, args: Sequence[str], hardware: NodeHardware
    ) -> ModelProfile:
        """Return the model's kind, and an estimate of its memory. This is a pure function.

        Nothing is known about what the code of a subclass does with a model's files.
        """
        return ModelProfile()

    def check_model(self, summary: ModelSummary) -> None:
        """Raise FmaError if the model's files show that this kind of engine cannot serve it."""

    def input_paths(self, args: Sequence[str]) -> list[str]:
        """Return the flag values that may be paths of files that affect the engine's output.

        A chat template is an example. These files are part of the model's revision.
        """
        return []

    def why_no_swap(self, directory: Path, args: Sequence[str]) -> str | None:
        """Return why a model needs an engine of its own, as a clause, or None if it can share."""
        return "its engine cannot replace its weights"

    def why_no_adapters(self, args: Sequence[str]) -> str | None:
        """Return why a model cannot have LoRA adapters, as a clause, or None if it can."""
        return "its engine does not serve adapters"

    def lora_rank(self, args: Sequence[str], highest_rank: int) -> int:
        """Return the rank that an engine has to start with, for adapters of up to `highest_rank`.

        It is 0 for no adapters, and for a kind that takes any rank without a restart. Raise
        ValueError, with a clause that says why, if the rank is too high.
        """
        return 0

    def lora_args(self, args: Sequence[str], lora_rank: int) -> list[str]:
        """Return the flags to put before `args`, for a result of `lora_rank`."""
        return []

    # Starting an engine

    def default_env(
        self, hardware: NodeHardware, args: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, str]:
        """Return the variables with which the engine runs best. Those in `env` override them."""
        return {}

    def default_args(
        self, hardware: NodeHardware, directory: Path, args: Sequence[str]
    ) -> list[str]:
        """Return the flags to put before `args`, for the choices that `args` leaves open."""
        return []

    def cache_args(self, room: CacheRoom, args: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """Return the flags to put before `args`, so that the engine's KV cache fits `room`.

        This is called at each start of a model whose profile has a size. `env` has the engine's
        variables.
        """
        return []

    def has_profiled(self, spec: EngineSpec, log: str) -> bool:
        """Return whether a start on a GPU, which has written `log`, is past measuring free memory.

        Until then no other engine on its GPUs sleeps, wakes or stops. Nothing is known about how
        the code of a subclass sizes itself, so the default waits for the end of the start.
        """
        return False

    def was_disturbed(self, log: str) -> bool:
        """Return whether a start failed only because a neighbour on its GPU changed its memory use.

        Such a start is worth repeating.
        """
        return False

    def measured_args(self, args: Sequence[str], log: str) -> list[str]:
        """Return flags that give later starts the KV cache size that this start's `log` shows.

        With them, a start does not measure free memory, so a neighbour cannot disturb it.
        """
        return []

    def measured_cache_bytes(self, log: str) -> int | None:
        """Return how much of its GPU memory a start found left for its KV cache, if `log` tells.

        It is negative if the engine was over its limit without any cache.
        """
        return None

    def lacked_memory(self, log: str) -> bool:
        """Return whether a start failed in a way that a larger share or KV cache could mend."""
        return bool(re.search(_OUT_OF_GPU_MEMORY, log))

    def explain_failure(self, log: str) -> str | None:
        """Return the cause of a failed start, if `log` shows a well-known one.

        The result quotes nothing from the log, so any client may see it.
        """
        for pattern, cause in self.failures.items():
            if re.search(pattern, log):
                return cause
        return None

    def explain_timeout(self, log: str) -> str | None:
        """Return what a start that has passed its deadline was waiting for, if `log` shows that."""
        return None

    # Controlling a running engine

    async def describe(
        self, client: EngineClient, spec: EngineSpec, weight_bytes: int
    ) -> EngineInfo:
        """Find out how the engine will sleep. The launcher calls this once, after the warm-up."""
        copies_weights_to_host = spec.device == "cuda" and spec.sleep_level == 1
        return EngineInfo(backup_bytes=weight_bytes if copies_weights_to_host else 0)

    async def store(self, client: EngineClient, tier: Tier, directory: Path) -> StoreResult:
        """Have the engine make its weight image in `tier`, or move the image there.

        A disk image goes in `directory`. Call this only if `describe` reported an image.
        """
        fields = {"tier": tier, "directory": str(directory)}
        return StoreResult(**await client.command(STORE_PATH, fields))

    async def sleep(self, client: EngineClient) -> None:
        """Put the engine to sleep. Any requests that it still has are paused."""
        await client.command(SLEEP_PATH)

    async def wake(self, client: EngineClient) -> None:
        """Wake the engine, or raise FmaError. The launcher opens the gate afterwards."""
        await client.command(WAKE_PATH)

    async def swap(self, client: EngineClient, command: SwapCommand) -> str:
        """Replace the engine's weights, and return their image's id.

        After an FmaError the weights are in doubt, and the engine has to be ended.
        """
        return str((await client.command(SWAP_PATH, asdict(command)))["id"])

    async def drop_image(self, client: EngineClient, image: str) -> None:
        """Have the engine free an image that it keeps and does not use, awake or asleep."""
        await client.command(DROP_PATH, {"id": image})

    async def set_adapters(self, client: EngineClient, entries: Mapping[str, AdapterEntry]) -> None:
        """Tell the engine, awake or asleep, which adapters it serves. This loads none of them."""
        fields = {name: vars(entry) for name, entry in entries.items()}  # asdict is much slower.
        await client.command(ADAPTERS_PATH, {"adapters": fields})

    async def loaded_adapters(self, client: EngineClient) -> list[str]:
        return list((await client.command(LOADED_ADAPTERS_PATH))["names"])

    async def check_health(self, client: EngineClient) -> str | None:
        """Return why the engine cannot serve, or None if it can.

        If the engine hangs, so does this call. The caller sets the deadline.
        """
        # vLLM's /health still answers 200 while its engine core hangs. This route asks the core.
        status, _ = await client.get(IS_SLEEPING_PATH)
        return f"failed its health check with {status}" if status >= 500 else None

    def has_metrics(self, args: Sequence[str]) -> bool:
        """Return whether the launcher may get /metrics from the engine, at any moment."""
        return False

    def has_crashed(self, exit_code: int, log: str) -> bool:
        """Return whether an engine that has exited crashed, as opposed to being killed.

        Only a crash can have been caused by a request.
        """
        return exit_code not in (-signal.SIGKILL, -signal.SIGTERM, CHILD_KILLED_CODE)
