"""Every key of the config file. docs/configuration.md describes them."""

import hashlib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from fma_ray.cli_flags import flag_name
from fma_ray.config import shell_words, vllm_args
from fma_ray.config.shares import parse_share, share_of
from fma_ray.engines.registry import BUILT_IN, driver_for
from fma_ray.protocol.shares import Share
from fma_ray.units import parse_bytes, parse_percent, parse_seconds

OWNED_ENV = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}.union(
    *(driver.owned_env for driver in BUILT_IN.values())
)
# The validation context for what a user hands in. A stored record has none, and skips newer checks.
USER_INPUT = "user input"
# A sleeping vLLM keeps 1.3 to 2.5 GiB on any card, so a tenth of a small one would hold only one.
_AUTO_RESERVE, _AUTO_RESERVE_BYTES, _MOST_AUTO_RESERVE = 0.1, 4 * 2**30, 0.2
_ENGINES = "auto, vllm, torch, or an import path such as my_package.engines:MyEngine"


class NestedError(ValueError):
    """A problem that only the whole config shows, with the key to blame."""

    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(message)
        self.path = path


def _name(text: str) -> str:
    # Names go on engines' command lines, where a leading dash would make a flag.
    if not (0 < len(text) <= 256 and text.isprintable()) or text.startswith("-"):
        raise ValueError("should be 1 to 256 printable characters, and not start with a dash")
    return text


def _text(text: str) -> str:
    if "\0" in text:
        raise ValueError("should hold no NUL character")
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("should be a variable's name: letters, digits and underscores")
    if name in OWNED_ENV:
        raise ValueError("is set by fma-ray, and cannot be overridden")
    return name


def _split_args(value: Any) -> Any:
    """Split a string, and a list's `--flag value` items. A list of words stays as it is."""
    if isinstance(value, str):
        return shell_words.split(value)
    if not isinstance(value, list):
        return value
    split: list[object] = []
    for item in value:
        split += (
            shell_words.split(item) if isinstance(item, str) and " " in flag_name(item) else [item]
        )
    return split


def _never_is_none(value: Any) -> Any:
    if str(value).strip() in ("0", "-1"):  # Other tools mean `never` by either, or `at once`.
        raise ValueError("should be a duration above 0, such as 5m, or never")
    return None if value == "never" else value


def _false_is_off(value: Any) -> Any:
    """Helm reads a bare `off` as false."""
    return "off" if value in (False, "false") else value


def _gpus(value: Any) -> Literal["all"] | float:
    if value == "all":
        return "all"
    if re.fullmatch(r"[1-9]\d*(\.0+)?|0?\.\d{1,4}", str(value)) and float(value) > 0:
        return float(value)
    raise ValueError("should be all, a whole number of GPUs, or a fraction of one such as 0.5")


def _engine(engine: str) -> str:
    if not re.fullmatch(r"auto|vllm|torch|(?!\d)\w+([.:](?!\d)\w+)+", engine):
        raise ValueError(f"should be {_ENGINES}")
    return engine


def _namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError("should be a namespace's name: lower-case letters, digits and dashes")
    return name


def _origin(text: str) -> str:
    """Return it as a browser sends it: in lower case, and without the scheme's own port."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:\d+)?", origin):
        raise ValueError("should be a scheme and a host, such as https://chat.example.com, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _one_is_a_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _share(value: Any) -> str:
    parse_share(str(value))
    return str(value).strip()


def _reserve(value: Any) -> str:
    return (
        "auto"
        if value == "auto"
        else f"{parse_percent(value) * 100:f}".rstrip("0").rstrip(".") + "%"
    )


def _bytes_of(part_or_size: str, total_bytes: int) -> int:
    if "%" in part_or_size:
        return int(total_bytes * parse_percent(part_or_size))
    return min(total_bytes, parse_bytes(part_or_size))


def _part_or_size(value: Any) -> str:
    try:
        (parse_percent if "%" in str(value) else parse_bytes)(value)
    except ValueError:
        raise ValueError("should be a percentage under 100, or a size such as 200GiB") from None
    return str(value).strip()


Name = Annotated[str, AfterValidator(_name)]
Text = Annotated[str, AfterValidator(_text)]
Origin = Annotated[str, AfterValidator(_origin)]
EngineName = Annotated[str, AfterValidator(_engine)]
Seconds = Annotated[
    float,
    BeforeValidator(parse_seconds),
    Field(le=7 * 24 * 3600),
    WithJsonSchema({"type": ["string", "number"]}),
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Replicas(_Section):
    min: int = Field(default=0, ge=0, le=10_000)
    max: int = Field(default_factory=lambda given: given.get("min") or 1, ge=1, le=10_000)
    requests_each: int = Field(default=16, ge=1)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.max < self.min:
            raise NestedError(("max",), f"should be at least min, which is {self.min}")
        return self


class ModelConfig(_Section):
    model: Annotated[Text, Field(min_length=1)]
    engine: EngineName = "auto"
    args: Annotated[list[Text], BeforeValidator(_split_args)] = []
    env: dict[Annotated[str, AfterValidator(_variable)], Text] = {}
    aliases: Annotated[list[Name], BeforeValidator(_one_is_a_list)] = []
    gpu: Annotated[str, BeforeValidator(_share)] | None = None
    replicas: Replicas = Replicas()
    preload: bool = False
    idle_sleep: Annotated[
        Annotated[Seconds, Field(gt=0)] | None, BeforeValidator(_never_is_none)
    ] = None
    max_wait: Seconds = 30
    max_queue: int = Field(default=2048, ge=1, le=100_000)
    priority: int = Field(default=0, ge=-(10**9), le=10**9)
    sleep_level: int = Field(default=1, ge=1, le=2)
    drain_timeout: Seconds = 120
    start_timeout: Annotated[Seconds, Field(gt=0)] = 600
    hang_timeout: Annotated[Seconds, Field(ge=0.1)] = 120

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_enough(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @field_validator("args")
    @classmethod
    def _the_engine_takes_them(cls, args: list[str], info: ValidationInfo) -> list[str]:
        if "engine" in info.data:
            driver_for(info.data["engine"]).check_args(args)
        if info.context == USER_INPUT and info.data.get("engine") in vllm_args.ENGINES:
            vllm_args.check(args)
        return args

    @model_validator(mode="after")
    def _the_engine_can_use_its_share(self) -> Self:
        try:
            share = self.share
        except ValueError as error:
            raise NestedError(("gpu" if self.gpu else "args",), str(error)) from None
        if share.devices > 1 and not driver_for(self.engine).spans_devices:
            raise NestedError(("gpu",), "should be at most 1: only vLLM spans several GPUs")
        return self

    @property
    def share(self) -> Share:
        return share_of(self.gpu, driver_for(self.engine).requested_share(self.args))

    @property
    def revision(self) -> str:
        """A digest of all that a running engine cannot change."""
        fixed = (self.model, self.engine, self.args, sorted(self.env.items()), sorted(self.aliases))
        return hashlib.sha256(repr((fixed, self.share, self.sleep_level)).encode()).hexdigest()[:16]


class Budgets(_Section):
    sleepers_per_gpu: int = Field(default=8, ge=0)
    sleeper_gpu_memory: Annotated[str, BeforeValidator(_reserve)] = "auto"
    host_memory: Annotated[str, BeforeValidator(_part_or_size)] = "70%"
    disk: Annotated[str, BeforeValidator(_part_or_size)] = "50%"
    eviction: Literal["weighted", "lru"] = "weighted"
    spare_copies: bool = True

    def host_bytes(self, total_bytes: int) -> int:
        return _bytes_of(self.host_memory, total_bytes)

    def disk_bytes(self, free_bytes: int) -> int:
        return _bytes_of(self.disk, free_bytes)

    def reserve(self, gpu_bytes: int) -> float:
        """Return the part of a GPU of that size which is set aside for sleepers."""
        if self.sleeper_gpu_memory != "auto":
            return parse_percent(self.sleeper_gpu_memory)
        floor = min(_AUTO_RESERVE_BYTES / gpu_bytes, _MOST_AUTO_RESERVE) if gpu_bytes else 0
        return max(_AUTO_RESERVE, floor)


class Launchers(_Section):
    gpus: Annotated[Literal["all"] | float, BeforeValidator(_gpus)] = "all"
    per_node: int = Field(default=1, ge=1, le=64)
    cpu_devices: int | None = Field(default=None, ge=0, le=1024)

    @model_validator(mode="after")
    def _several_need_a_size(self) -> Self:
        if self.per_node > 1 and self.gpus == "all":
            raise NestedError(("per_node",), "should be 1 while gpus is all; give gpus a number")
        return self


class EngineSettings(_Section):
    python: Text | None = None
    fork: bool = True


class Engines(_Section):
    vllm: EngineSettings = EngineSettings()
    torch: EngineSettings = EngineSettings()


class Autoscaling(_Section):
    enabled: bool = False
    idle_time: Seconds = 600
    cooldown: Seconds = 60


class ScalingPods(_Section):
    scheduler: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")] = "kai-scheduler"
    memory_ratio: float = Field(default=0.1, gt=0, le=1)


class Kubernetes(_Section):
    namespace: Annotated[str, AfterValidator(_namespace)]
    provider_image: Annotated[Text, Field(min_length=1)]
    kubeconfig: Text | None = None
    engine: EngineName = "auto"
    check_gpu_memory: bool = False
    fraction_annotations: Annotated[
        Literal["off", "plain", "cdi"], BeforeValidator(_false_is_off)
    ] = "off"
    scaling_pods: ScalingPods | None = None


class Config(_Section):
    models: dict[Name, ModelConfig] = {}
    cors_origins: Annotated[list[Origin], BeforeValidator(_one_is_a_list)] = []
    budgets: Budgets = Budgets()
    launchers: Launchers = Launchers()
    engines: Engines = Engines()
    autoscaling: Autoscaling = Autoscaling()
    kubernetes: Kubernetes | None = None

    @model_validator(mode="after")
    def _something_to_serve(self) -> Self:
        if not (self.models or self.kubernetes):
            given = "models" in self.model_fields_set
            raise NestedError(("models",), "should not be empty" if given else "is required")
        return self

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            for index, alias in enumerate(model.aliases):
                if alias in owners:
                    path = ("models", name, "aliases", index)
                    raise NestedError(path, f"is already a name of the model {owners[alias]!r}")
                owners[alias] = name
        return self

    def names(self) -> dict[str, str]:
        """Map every name that a client may use to its model."""
        return {known: name for name, m in self.models.items() for known in (name, *m.aliases)}
