"""What a simulation assumes about the GPUs, the nodes and the engines.

The defaults describe a node of eight H100s on which vLLM serves 8B models. docs/simulator.md says
where each one comes from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fma_ray.capacity import feasibility, pools
from fma_ray.cli_flags import flag_value
from fma_ray.config import Config, ModelConfig
from fma_ray.protocol.memory import Tier
from fma_ray.protocol.profile import ModelProfile
from fma_ray.protocol.shares import DeviceCapacity, Share
from fma_ray.protocol.swap import EngineGroup
from fma_ray.scheduling import events

_GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class SimulatedHardware:
    """A cluster of identical nodes, and how engines perform on it."""

    gpus: int
    gpus_per_node: int = 8
    gpu_bytes: int = 80 * _GIB
    host_bytes: int = 2048 * _GIB  # This and `disk_bytes` are those of one node.
    disk_bytes: int = 3500 * _GIB

    # An engine's memory
    measured_weights: Mapping[str, int] = field(default_factory=dict)  # In bytes, by model.
    model_bytes: int = 15 * _GIB  # The weights of any other model.
    process_bytes: int = 3 * _GIB
    residue_bytes: int = _GIB // 2
    # By model. One that is not listed takes a whole GPU, unless its config gives a share.
    profiles: Mapping[str, ModelProfile] = field(default_factory=dict)
    # By model. One that is not listed needs engines of its own.
    groups: Mapping[str, EngineGroup] = field(default_factory=dict)

    # Switches and starts
    switch_s: float | None = None  # If set, every sleep and every wake takes half of it.
    switch_overhead_s: float = 0.2  # What a sleep and a wake take together, besides their copies.
    link_bytes_per_s: int = 45 * _GIB
    pin_bytes_per_s: int = 5 * _GIB // 2
    disk_bytes_per_s: int = 3 * _GIB
    start_s: float = 30.0
    profile_fraction: float = 0.7  # The part of a start that comes before it releases its devices.

    # Requests
    concurrency: int = 256  # For a model whose `args` set no limit.
    half_speed_at: float = 64.0  # With this many others in its engine, a request takes double.
    can_pause: bool = True
    prompt_tokens: int = 2000
    tokens_per_s: float = 50.0
    prefill_tokens_per_s: float = 30_000.0

    def launchers(self, config: Config) -> list[events.LauncherJoined]:
        """Return the launchers that `config` would run on this cluster."""
        capacity = self._capacity(config)
        launchers = []
        for first in range(0, self.gpus, self.gpus_per_node):
            indices = range(first, min(self.gpus, first + self.gpus_per_node))
            capacities = {f"GPU {index}": capacity for index in indices}
            launchers += feasibility.launchers_of(f"node {first}", capacities, config.launchers)
        host_bytes = config.budgets.host_bytes(self.host_bytes)
        disk_bytes = config.budgets.disk_bytes(self.disk_bytes)
        return [
            replace(launcher, host_budget_bytes=host_bytes, disk_budget_bytes=disk_bytes)
            for launcher in launchers
        ]

    def plan(self, config: Config) -> pools.Plan:
        """Return the automatic shares that a server would plan for `config` on this cluster."""
        if not any(model.has_auto_share for model in config.models.values()):
            return pools.NO_PLAN
        devices = pools.pools_of(
            pools.LauncherDevices(capacities=list(launcher.capacities.values()))
            for launcher in self.launchers(config)
        )
        return pools.plan(config.models, devices, lambda name, _: self._profile(name))

    def automatic_shares(self, config: Config) -> dict[str, Share]:
        """Return the planned share of each model that has `gpu: auto`, and whose size is known."""
        return {
            name: planned.share
            for name, by_capacity in self.plan(config).items()
            for planned in by_capacity.values()  # All the GPUs are of one kind.
            if config.models[name].has_auto_share and self._profile(name).weight_bytes
        }

    def weight_bytes(self, name: str, model: ModelConfig, config: Config) -> int:
        """Return the size of a model's weights. An assumed size is no larger than its share."""
        share_bytes = self._capacity(config).share_bytes(model.share) * model.share.devices
        known_bytes = self.measured_weights.get(name) or self._profile(name).weight_bytes
        return known_bytes or min(self.model_bytes, share_bytes)

    def concurrency_of(self, model: ModelConfig) -> int:
        """Return how many requests one engine of the model runs at once."""
        limit = flag_value(model.args, "--max-num-seqs") or ""
        return max(1, int(limit)) if limit.isdecimal() else self.concurrency

    def start_s_of(self, model: ModelConfig, weight_bytes: int) -> float:
        """Return the time of a start. llama-server only reads its file and copies the weights."""
        if model.driver.can_sleep or model.command:
            return self.start_s
        return weight_bytes / self.disk_bytes_per_s + self.wake_s(weight_bytes)

    def sleep_s(self, weight_bytes: int, *, stores_in: Tier | None = None) -> float:
        """Return the time of a sleep or a stop. Only a first sleep stores the weights in a tier."""
        if self.switch_s is not None:
            return self.switch_s / 2
        if stores_in is None:
            return self.switch_overhead_s / 2
        speed = self.disk_bytes_per_s if stores_in is Tier.DISK else self.pin_bytes_per_s
        return self.switch_overhead_s / 2 + weight_bytes / speed

    def wake_s(self, weight_bytes: int, *, tier: Tier = Tier.HOST, devices: int = 1) -> float:
        """Return the time of a wake from `tier`. Each device has a link of its own."""
        if self.switch_s is not None:
            return self.switch_s / 2
        speed = self.link_bytes_per_s * devices
        if tier is Tier.DISK:
            speed = min(speed, self.disk_bytes_per_s)
        return self.switch_overhead_s / 2 + weight_bytes / speed

    def first_load_s(self, weight_bytes: int, tier: Tier) -> float:
        """Return the time of an engine's first swap to a model, whose image it makes in `tier`.

        It reads the checkpoint, copies it to the device as a wake does, and stores it.
        """
        store_s = self.sleep_s(weight_bytes, stores_in=tier) - self.sleep_s(weight_bytes)
        return weight_bytes / self.disk_bytes_per_s + self.wake_s(weight_bytes) + store_s

    def slowdown(self, requests: int, engines: int) -> float:
        """Return how many times as long as alone each of an engine's running requests takes.

        `engines` counts the busy engines on its GPU, which take equal turns.
        """
        return engines * (1 + (requests - 1) / self.half_speed_at)

    def prefill_s(self, requests: int, progress_s: float) -> float:
        """Return the time to prefill paused requests again, given their progress in total."""
        tokens = requests * self.prompt_tokens + progress_s * self.tokens_per_s
        return tokens / self.prefill_tokens_per_s

    def _profile(self, name: str) -> ModelProfile:
        return self.profiles.get(name) or ModelProfile()

    def _capacity(self, config: Config) -> DeviceCapacity:
        reserve = config.budgets.reserve(self.gpu_bytes)
        return DeviceCapacity(memory_bytes=self.gpu_bytes, reserve=reserve)
