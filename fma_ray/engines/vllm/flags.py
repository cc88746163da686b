"""vLLM's command-line flags: those that fma-ray reads, and those that only it may set."""

import math
import re
from collections.abc import Sequence

from fma_ray.engines.flags import flag_name, flag_value

MEMORY_FLAG = "--gpu-memory-utilization"
CACHE_SIZE_FLAG = "--kv-cache-memory-bytes"
MEASURING_FLAG = "--enable-extensible-kv-cache"  # vLLM refuses both this and a size.
TENSOR_PARALLEL_FLAG = "--tensor-parallel-size"
DATA_PARALLEL_FLAGS = ("--data-parallel-size", "-dp")
WORKER_FLAG = "--worker-cls"
_PARALLEL_FLAGS = (
    (TENSOR_PARALLEL_FLAG, "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    DATA_PARALLEL_FLAGS,
    ("--prefill-context-parallel-size", "-pcp"),
)
# With any of these an engine would escape its gate, its address or its devices.
OWNED_FLAGS = frozenset(
    {
        "--model",
        "--served-model-name",
        "--host",
        "--port",
        "--uds",
        "--root-path",
        "--api-key",
        "--middleware",
        "--config",
        "--headless",
        "--grpc",
        "--api-server-count",
        "--ssl-keyfile",
        "--ssl-certfile",
        "--enable-sleep-mode",
        "--no-enable-sleep-mode",
        "--device-memory-utilization",
        "--device-ids",
    }
)
_COMPILATION = re.compile(r"-O|-cc|--(compilation-config|optimization-level|(no-)?enforce-eager)")


def is_owned(flag: str) -> bool:
    """vLLM's parser also takes the beginning of a flag for the whole."""
    return len(flag) > 2 and any(owned.startswith(flag) for owned in OWNED_FLAGS)


def devices_named(args: Sequence[str]) -> int | None:
    """How many GPUs the flags spread one engine over, if they say."""
    given = [flag_value(args, *names) for names in _PARALLEL_FLAGS]
    if any(size is not None and not re.fullmatch(r"[1-9][0-9]{0,3}", size) for size in given):
        raise ValueError("should give each parallel size a whole number above 0")
    return math.prod(int(size) for size in given if size) if any(given) else None


def is_given(args: Sequence[str], flag: str) -> bool:
    return flag in map(flag_name, args)


def chooses_compilation(args: Sequence[str]) -> bool:
    """Whether the flags say if, or how, the model is to be compiled."""
    return any(_COMPILATION.match(flag_name(argument) or argument) for argument in args)
