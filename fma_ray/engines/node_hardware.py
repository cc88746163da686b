"""The facts about a node's hardware from which a driver chooses an engine's defaults."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NodeHardware:
    """The hardware that an engine on one of this node's devices runs on."""

    on_gpu: bool  # Whether the devices are GPUs, and not CPU slots.
    memory_bytes: int  # Host memory.
    cores: int  # The physical cores that this process may use, within its cgroup's quota.
    cpu_slots: int  # The number of CPU slots among which those cores are divided.
    numa_nodes: int
    has_bfloat16: bool  # Whether the CPU has instructions for bfloat16.
    gpu_memory_bytes: int = 0  # Of one of its GPUs.
