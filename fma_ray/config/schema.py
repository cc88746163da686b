"""The sections of the config file, with one class for each. `Config` is the whole file.

A model's keys are in `model_schema`. docs/configuration.md describes the keys for users, and
docs/contributing.md says how to add one. The classes' names and docstrings also appear in
configs/schema.json.
"""

from pathlib import Path
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    model_validator,
)

from fma_ray.config import names, values
from fma_ray.config.model_schema import ModelConfig
from fma_ray.config.values import CrossKeyError
from fma_ray.protocol.routing import Target
from fma_ray.units import parse_bytes, parse_percent

# `sleeper_gpu_memory: auto` is a tenth of the GPU, with a floor for small GPUs. A sleeping vLLM
# keeps 1.3 to 2.5 GiB on any GPU, so a tenth of a small one would hold only one sleeper.
_AUTO_RESERVE_FRACTION = 0.1
_AUTO_RESERVE_MIN_BYTES = 4 * 2**30
_AUTO_RESERVE_MAX_FRACTION = 0.2


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Budgets(_Section):
    """Limits on what sleeping engines may hold. One is evicted when a limit would be exceeded."""

    # The most sleepers on one device, beside an awake engine.
    sleepers_per_gpu: int = Field(default=8, ge=0)
    # The percentage of each GPU that is set aside for sleepers' residue.
    sleeper_gpu_memory: values.PercentOrAuto = "auto"
    # What a node's sleepers may hold of its host memory.
    host_memory: values.PercentOrSize = "70%"
    # What their weight images may take of the node's free disk space.
    disk: values.PercentOrSize = "50%"
    # Which sleeper is evicted. `weighted` considers use, cost and size; `lru` only the last use.
    eviction: Literal["weighted", "lru"] = "weighted"
    # Whether unused budget is spent on standby replicas of popular models.
    spare_copies: bool = True

    def host_bytes(self, total_bytes: int) -> int:
        """Return the host memory budget of a node that has `total_bytes`."""
        return _budget_bytes(self.host_memory, total_bytes)

    def disk_bytes(self, free_bytes: int) -> int:
        """Return the disk budget of a node that has `free_bytes` of disk space."""
        return _budget_bytes(self.disk, free_bytes)

    def reserve(self, gpu_bytes: int) -> float:
        """Return the fraction of a GPU of this size that is set aside for sleepers' residue."""
        if self.sleeper_gpu_memory != "auto":
            return parse_percent(self.sleeper_gpu_memory)
        if not gpu_bytes:  # A CPU slot has no memory.
            return _AUTO_RESERVE_FRACTION
        floor = min(_AUTO_RESERVE_MIN_BYTES / gpu_bytes, _AUTO_RESERVE_MAX_FRACTION)
        return max(_AUTO_RESERVE_FRACTION, floor)


def _budget_bytes(percent_or_size: str, available_bytes: int) -> int:
    if "%" in percent_or_size:
        return int(available_bytes * parse_percent(percent_or_size))
    return min(available_bytes, parse_bytes(percent_or_size))


class Launchers(_Section):
    """How many launchers each node gets, and which devices they hold."""

    # What each launcher takes from Ray: all of its node's GPUs, a number, or a fraction of one.
    gpus: values.GpuCount = "all"
    # The number of launchers on each GPU node, if it has enough GPUs for them.
    per_node: int = Field(default=1, ge=1, le=64)
    # The CPU slots on each node without a GPU. None means 1 if the cluster has no GPU, or else 0.
    cpu_devices: int | None = Field(default=None, ge=0, le=1024)

    @model_validator(mode="after")
    def _check_gpus_can_be_divided(self) -> Self:
        if self.per_node > 1 and self.gpus == "all":
            raise CrossKeyError(("per_node",), "should be 1 while gpus is all; give gpus a number")
        return self


class EngineSettings(_Section):
    """How the processes of one built-in engine are started."""

    # The interpreter that runs the engine. None means fma-ray's own.
    python: values.Text | None = None
    # Whether engines are forked from a zygote (a warm start), or are fresh processes (a cold one).
    fork: bool = True


class Engines(_Section):
    """The settings of each built-in engine."""

    vllm: EngineSettings = EngineSettings()
    torch: EngineSettings = EngineSettings()


class Autoscaling(_Section):
    """When to ask Ray's autoscaler for more GPUs, and when to give idle nodes back."""

    enabled: bool = False
    # A node is given back after it has had no awake engine for this long.
    idle_time: values.Seconds = 600
    # The pause after a node joins, and after a shortage of GPUs ends.
    cooldown: values.Seconds = 60


class RequestLog(_Section):
    """What is kept of the record that each request ends in. Totals are kept for good."""

    # Whether records and totals are kept at all.
    enabled: bool = True
    # A request's row is deleted once it is this old. None means that only `max_size` counts.
    max_age: values.AgeOrNever = 30 * 24 * 3600
    # The oldest rows are deleted while the database is larger than this.
    max_size: values.SizeText = "1GiB"
    # Whether each record is also appended to a file of JSON lines, for a log shipper.
    json_lines: bool = True
    # The size at which that file is rotated. One earlier file is kept.
    json_lines_size: values.SizeText = "64MiB"


class ScalingPods(_Section):
    """Placeholder Pods that make a cluster autoscaler add nodes for fractional GPU requests."""

    # The Kubernetes scheduler whose pending Pods get scaling Pods.
    scheduler: values.SchedulerName = "kai-scheduler"
    # The fraction of a GPU that a request for GPU memory counts as, if no node gives a GPU's size.
    memory_ratio: float = Field(default=0.1, gt=0, le=1)


class Kubernetes(_Section):
    """The bridge, which serves llm-d's dual-Pods protocol. It runs if this section is present."""

    # The one namespace that the bridge watches.
    namespace: values.Namespace
    # An image that has fma-ray installed, in which provider Pods run `fma provider`.
    provider_image: values.NonEmptyText
    # The names of the Secrets with which providers and scaling Pods pull that image.
    image_pull_secrets: list[values.NonEmptyText] = []
    # A file on Ray's head node. None means the Pod's service account, or else kubectl's default.
    kubeconfig: values.Text | None = None
    # How long the Lease lasts unrenewed. Engines on borrowed GPUs are gone before it runs out.
    lease_duration: values.Seconds = Field(default=30, ge=5)
    # The engine for every InferenceServerConfig.
    engine: values.EngineName = "auto"
    # Whether a requester's wake waits until its GPUs use at most 4 GiB for each allowed sleeper.
    check_gpu_memory: bool = False
    # The form in which provider Pods are annotated with their fraction of a GPU.
    fraction_annotations: values.FractionAnnotations = "off"
    # None turns scaling Pods off.
    scaling_pods: ScalingPods | None = None


class Config(_Section):
    """An fma-ray config file. Only `models` can change while the server runs."""

    # Each key is the name by which clients ask for the model.
    models: dict[values.ModelName, ModelConfig] = {}
    # The origins of the web pages that may call the inference routes.
    cors_origins: values.Origins = []
    budgets: Budgets = Budgets()
    launchers: Launchers = Launchers()
    engines: Engines = Engines()
    autoscaling: Autoscaling = Autoscaling()
    request_log: RequestLog = RequestLog()
    kubernetes: Kubernetes | None = None

    @model_validator(mode="after")
    def _check_there_is_something_to_serve(self) -> Self:
        if not (self.models or self.kubernetes):
            is_given = "models" in self.model_fields_set
            raise CrossKeyError(("models",), "should not be empty" if is_given else "is required")
        return self

    @model_validator(mode="after")
    def _check_names_are_unique(self) -> Self:
        names.check_unique(self.models)
        return self

    def names(self) -> dict[str, Target]:
        """Map every name that a client may use to what it stands for."""
        return names.targets(self.models)

    def with_absolute_paths(self, directory: Path) -> Self:
        """Return a copy whose models' relative paths are made absolute, starting at `directory`.

        Configs that were read from different directories can then be compared.
        """
        models = {name: model.with_absolute_paths(directory) for name, model in self.models.items()}
        return self.model_copy(update={"models": models})
