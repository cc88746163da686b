"""What an engine's defaults depend on, and the defaults that are fastest on a CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fma_ray.cli_flags import flag_value
from fma_ray.model_files.checkpoint import Checkpoint

# float32 doubles the weights, so it is chosen only where they then take at most this part of the
# node's memory.
_MOST_MEMORY_FOR_FLOAT32 = 1 / 3


@dataclass(frozen=True, kw_only=True)
class NodeHardware:
    """The node, as an engine on one of its devices meets it."""

    on_gpu: bool
    memory_bytes: int  # The host's.
    cores: int  # Physical ones that this process may use, within its cgroup's quota.
    cpu_slots: int  # How many of them the cores are divided among.
    numa_nodes: int
    has_bfloat16: bool  # Whether the CPU has instructions for it.


def dtype_args(machine: NodeHardware, checkpoint: Checkpoint, args: Sequence[str]) -> list[str]:
    """Ask for float32 where a CPU would emulate 16-bit arithmetic, several times more slowly."""
    is_open = flag_value(args, "--dtype") is None and not checkpoint.is_quantized
    is_native = machine.has_bfloat16 and checkpoint.dtype != "float16"
    fits = 0 < checkpoint.bytes_in("float32") <= machine.memory_bytes * _MOST_MEMORY_FOR_FLOAT32
    wanted = is_open and fits and not (machine.on_gpu or is_native)
    return ["--dtype", "float32"] if wanted else []


def thread_env(machine: NodeHardware, env: Mapping[str, str]) -> dict[str, str]:
    """Give each CPU slot its part of the cores. More threads than cores wait for each other."""
    if machine.on_gpu:
        return {}
    threads = {"OMP_NUM_THREADS": str(max(1, machine.cores // machine.cpu_slots))}
    # By default, OpenMP's threads spin for milliseconds while they wait for each other. When
    # another process takes one of their cores, that makes an engine ten times slower.
    return threads if "OMP_WAIT_POLICY" in env else threads | {"GOMP_SPINCOUNT": "1000"}
