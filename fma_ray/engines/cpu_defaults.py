"""The default flags and variables that make both built-in engines fastest on a CPU."""

from collections.abc import Mapping, Sequence

from fma_ray.cli_flags import flag_value
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.model_files.checkpoint import Checkpoint

# float32 doubles the size of the weights, so it is chosen only if they then take at most this
# fraction of the node's memory.
_MAX_MEMORY_FRACTION_FOR_FLOAT32 = 1 / 3


def dtype_args(
    hardware: NodeHardware,
    checkpoint: Checkpoint,
    args: Sequence[str],
    *,
    float32_becomes_float16: bool = False,
) -> list[str]:
    """Return `--dtype float32` if the CPU would otherwise emulate 16-bit arithmetic.

    Emulation is several times slower. A `--dtype` of the user's own is left alone.
    `float32_becomes_float16` says that the engine would convert a float32 checkpoint in that way.
    """
    if hardware.on_gpu or checkpoint.is_quantized or flag_value(args, "--dtype") is not None:
        return []
    is_converted = float32_becomes_float16 and checkpoint.dtype == "float32"
    if hardware.has_bfloat16 and not (checkpoint.dtype == "float16" or is_converted):
        return []
    max_bytes = hardware.memory_bytes * _MAX_MEMORY_FRACTION_FOR_FLOAT32
    return ["--dtype", "float32"] if 0 < checkpoint.bytes_in("float32") <= max_bytes else []


def thread_env(hardware: NodeHardware, env: Mapping[str, str]) -> dict[str, str]:
    """Return the OpenMP variables that divide the cores evenly among the CPU slots.

    With more threads than cores, the threads would wait for each other.
    """
    if hardware.on_gpu:
        return {}
    defaults = {"OMP_NUM_THREADS": str(max(1, hardware.cores // hardware.cpu_slots))}
    if "OMP_WAIT_POLICY" not in env:
        # By default, OpenMP's threads spin for milliseconds while they wait for each other. When
        # another process takes one of their cores, that makes an engine ten times slower.
        defaults["GOMP_SPINCOUNT"] = "1000"
    return defaults
