"""The keys of one model in the config file. `schema` has the file's other sections."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fma_ray.cli_flags import without_flag
from fma_ray.config import command, presets, values, vllm_args
from fma_ray.config.shares import share_of
from fma_ray.config.values import CrossKeyError
from fma_ray.engines.command import settings as command_settings
from fma_ray.engines.driver import EngineDriver, RequestedShare
from fma_ray.engines.driver_registry import BUILT_IN, driver_of
from fma_ray.engines.vllm import lora_flags
from fma_ray.model_files.locations import make_absolute
from fma_ray.protocol.shares import Share

# The variables that fma-ray sets for engines, which a model's `env` may not override.
OWNED_ENV = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}.union(
    *(driver.owned_env for driver in BUILT_IN.values())
)
# The validation context for a config that a user has given. A stored config is validated without
# it, so that a check which a later release adds cannot make the stored one unreadable.
USER_INPUT = "user input"


def _check_env_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("should be a variable's name: letters, digits and underscores")
    if name in OWNED_ENV:
        raise ValueError("is set by fma-ray, and cannot be overridden")
    return name


def _check_preset(defaults: dict[str, JsonValue], info: ValidationInfo) -> dict[str, JsonValue]:
    if info.context == USER_INPUT:
        presets.check(defaults)
    return defaults


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Replicas(_Section):
    """How many of a model's engines are awake at once."""

    # This many are kept awake, even without requests.
    min: int = Field(default=0, ge=0, le=10_000)
    # No more than this many are awake. The default is `min`, or 1.
    max: int = Field(default_factory=lambda given: given.get("min") or 1, ge=1, le=10_000)
    # When each replica has more requests than this, one more replica wakes.
    requests_each: int = Field(default=16, ge=1)

    @model_validator(mode="after")
    def _check_max_is_at_least_min(self) -> Self:
        if self.max < self.min:
            raise CrossKeyError(("max",), f"should be at least min, which is {self.min}")
        return self


class ModelConfig(_Section):
    """One model: its weights, its engine, and how it is scheduled."""

    # A Hugging Face name, a directory or a file. It is empty if a command does without one.
    model: values.Text
    # `vllm`, `torch`, `auto` to choose between those, or the import path of an Engine class.
    engine: values.EngineName = "auto"
    # The words of a server's command line, which runs in place of an engine of fma-ray's.
    command: values.Command = []
    # The path on which that server answers 200 while it is healthy, or `none`.
    health: values.HealthPath = command_settings.DEFAULT_HEALTH
    # The `model` in the requests that that server is sent. If empty, it is the model's own name.
    use_model_name: values.Text = ""
    # The engine's command-line flags. They are added to the end of a command.
    args: values.Args = []
    # Environment variables for the engine and for its download.
    env: dict[Annotated[str, AfterValidator(_check_env_name)], values.Text] = {}
    # Other names by which clients may ask for the model.
    aliases: values.ModelNames = []
    # LoRA adapters. Each key is a name for clients, and its value is a folder or a hub name.
    adapters: dict[values.ModelName, values.NonEmptyText] = {}
    # Each key is a name for clients, and its value holds defaults for the request's body.
    presets: dict[
        values.ModelName, Annotated[dict[str, JsonValue], AfterValidator(_check_preset)]
    ] = {}
    # Whether it may use one engine with the models whose checkpoints differ only in their values.
    share_engine: bool = True
    # Its share: a fraction of a GPU, a size, or a number of GPUs. None stands for `auto`.
    gpu: values.ShareOrAuto = None
    replicas: Replicas = Replicas()
    # Whether to start it at boot and put it to sleep, so that its first request is only a wake.
    preload: bool = False
    # It is put to sleep after this long without a request. None means never.
    idle_sleep: values.SecondsOrNever = None
    # Once a request has waited this long, the engines that occupy its device are preempted.
    max_wait: values.Seconds = 30
    # The most requests that may wait for it. Further ones get a 429.
    max_queue: int = Field(default=2048, ge=1, le=100_000)
    # A higher number is served first, until another model's request has waited its `max_wait`.
    priority: int = Field(default=0, ge=-(10**9), le=10**9)
    # Where a sleeper keeps its weights: 1 is host memory while that has room, and 2 is the disk.
    sleep_level: int = Field(default=1, ge=1, le=2)
    # If this is set, its requests are never paused. Once it drains they may keep running for this
    # long, and those that remain get an error.
    drain_timeout: values.TimeoutOrNever = None
    # The deadline for a start, for writing a weight image, and for a download that has stalled.
    start_timeout: values.PositiveSeconds = 600
    # An engine that answers no health check for this long is killed, and a request in the way of a
    # switch that stalls for this long is ended.
    hang_timeout: Annotated[values.Seconds, Field(ge=0.1)] = 120

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        if isinstance(value, dict) and "command" in value:
            return {"model": "", **value}
        return {"model": value} if isinstance(value, str) else value

    @field_validator("command")
    @classmethod
    def _check_command(cls, words: list[str], info: ValidationInfo) -> list[str]:
        if words and info.context == USER_INPUT:
            command.check(words)
        return words

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: list[str], info: ValidationInfo) -> list[str]:
        given = info.data  # It lacks the keys that were invalid.
        if "engine" not in given or "command" not in given:
            return args
        has_command = bool(given["command"])
        driver = driver_of(
            engine=given["engine"], model=given.get("model", ""), has_command=has_command
        )
        driver.check_args(args)
        if info.context == USER_INPUT and has_command:
            command.check_arguments(args)
        if info.context == USER_INPUT and driver.name in vllm_args.ENGINES:
            vllm_args.check(args)
        return args

    @model_validator(mode="after")
    def _check_keys_suit_command(self) -> Self:
        if not self.command:
            if not self.model:
                raise CrossKeyError(("model",), "should not be empty")
            for key in ("health", "use_model_name"):
                if getattr(self, key) != ModelConfig.model_fields[key].default:
                    raise CrossKeyError((key,), "is only for a model that has a command")
            return self
        if self.engine != "auto":
            raise CrossKeyError(("engine",), "cannot be set together with command. Keep one")
        if self.adapters:
            advice = "Give them to the server with its own flags"
            raise CrossKeyError(
                ("adapters",), f"cannot be loaded into a command's server. {advice}"
            )
        if problem := command.why_not_listening([*self.command, *self.args]):
            raise CrossKeyError(("command",), problem)
        if self.has_weights and not self.model:
            raise CrossKeyError(("model",), "is required, because the command uses ${MODEL}")
        return self

    @model_validator(mode="after")
    def _check_share(self) -> Self:
        try:
            share = self.share
        except ValueError as error:
            raise CrossKeyError(("gpu" if self.gpu else "args",), str(error)) from None
        if share.devices > 1 and not self.driver.spans_devices:
            raise CrossKeyError(("gpu",), "should be at most 1: only vLLM spans several GPUs")
        return self

    @property
    def has_built_in_engine(self) -> bool:
        """Whether its engine is vLLM or torch. Any other interprets `model` and `args` itself."""
        return self.driver.name in vllm_args.ENGINES

    @property
    def has_weights(self) -> bool:
        """Whether fma-ray has to find or download `model`. A command may do without it."""
        templates = [*self.command, *self.args, self.use_model_name]
        return not self.command or command_settings.uses(command_settings.MODEL, templates)

    @property
    def engine_args(self) -> list[str]:
        """What its engine gets as `EngineSpec.args`, apart from the driver's default flags."""
        if not self.command:
            return list(self.args)
        # A --revision chooses what fma-ray downloads, so it is not for the server.
        args = without_flag(self.args, "--revision") if self.has_weights else self.args
        return command_settings.CommandSettings(
            words=[*self.command, *args], health=self.health, model_name=self.use_model_name
        ).to_args()

    @property
    def flag_adapters(self) -> list[str]:
        """The names of the adapters in --lora-modules, which vLLM loads by itself as it starts."""
        given = lora_flags.lora_modules(self.args) if self.has_built_in_engine else {}
        return list(filter(values.is_model_name, given))

    @property
    def share(self) -> Share:
        """What it takes of a device, according to `gpu` and to the engine's flags."""
        return share_of(self.gpu, self.driver.requested_share(self.args))

    @property
    def driver(self) -> EngineDriver:
        """Its engine's driver. `engine: auto` counts as vLLM here: only a launcher can decide."""
        return driver_of(engine=self.engine, model=self.model, has_command=bool(self.command))

    @property
    def has_auto_share(self) -> bool:
        """Whether fma-ray chooses its share, because neither `gpu` nor the engine's flags do."""
        if self.gpu is not None or (self.has_built_in_engine and vllm_args.sets_memory(self.args)):
            return False
        return self.driver.requested_share(self.args) == RequestedShare()

    @property
    def settings_digest(self) -> str:
        """A digest of the settings that a running engine cannot change.

        An engine is restarted when this changes, so it must keep its value across releases.
        """
        launch = (
            self.model,
            self.engine,
            self.args,
            sorted(self.env.items()),
            sorted(self.aliases),
        )
        opt_outs = () if self.share_engine else ("share_engine",)
        server = (self.command, self.health, self.use_model_name) if self.command else ()
        return digest((launch, self.share, self.sleep_level, *opt_outs, *server))

    def with_absolute_paths(self, directory: Path) -> Self:
        """Return a copy whose relative paths start at `directory`, except for those in `args`."""
        adapters = {name: make_absolute(text, directory) for name, text in self.adapters.items()}
        model = self.model and make_absolute(self.model, directory)
        return self.model_copy(update={"model": model, "adapters": adapters})


def digest(settings: tuple[object, ...]) -> str:
    """Return the short hash of `settings` that identifies a revision."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
