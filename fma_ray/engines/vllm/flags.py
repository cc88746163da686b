"""vLLM's command-line flags: those that fma-ray reads, and those that only it may set."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.engines.vllm import arity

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
_READ_FLAGS = {MEMORY_FLAG, "--revision", "--dtype", *(name for name, _ in _PARALLEL_FLAGS)}
# With any of these an engine would escape its gate, its address or its devices.
OWNED_ADVICE = {
    flag: advice
    for names, advice in {
        "--model": "Write the model in `model`",
        "--served-model-name": "Write further names in `aliases`",
        "--host --port": "Give the address to `fma serve`, with --host and --port",
        "--api-key": "Set the variable FMA_API_KEY for `fma serve`",
        "--config": "Write that file's keys as flags: --max-model-len 8192 for max-model-len: 8192",
        "--ssl-keyfile --ssl-certfile --root-path": "Put a reverse proxy in front of `fma serve`",
        "--enable-sleep-mode --no-enable-sleep-mode": "Leave it out: every engine can sleep",
        "--device-memory-utilization --device-ids": "Write the model's share of GPUs in `gpu`",
        "--uds --middleware --headless --grpc --api-server-count": "Leave it out",
    }.items()
    for flag in names.split()
}
OWNED_FLAGS = frozenset(OWNED_ADVICE)
# Flags that join an engine to other nodes or to Ray, each with the values that do not.
_SPREADING = {
    "--nnodes": "1",
    "--node-rank": "0",
    "--distributed-executor-backend": r"(?!external_launcher$|ray|.*\.ray|.*Ray).*",
    "--data-parallel-backend": "mp",
    "--data-parallel-address": r"localhost|127\.0\.0\.1",
    "--data-parallel-rank": None,
    "--data-parallel-start-rank": None,
    "--data-parallel-hybrid-lb": None,
    "--data-parallel-external-lb": None,
    "--data-parallel-multi-port-external-lb": None,
    "--enable-elastic-ep": None,
}
_COMPILATION = re.compile(r"-O|-cc|--(compilation-config|optimization-level|(no-)?enforce-eager)")


@dataclass(frozen=True)
class Flag:
    """A flag on a command line, with the words between it and the next one."""

    written: str  # Without its value.
    is_joined: bool = False  # Its first value was in the same word.
    values: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The long name that vLLM's parser takes it for: it allows a unique beginning."""
        name = self.written.partition(".")[0].replace("_", "-")
        if name in arity.VALUE_COUNTS or not name.startswith("--"):
            return arity.LONG_NAMES.get(name, name)
        candidates = [known for known in arity.VALUE_COUNTS if known.startswith(name)]
        return candidates[0] if len(candidates) == 1 else name

    @property
    def value_counts(self) -> tuple[int, float]:
        """The fewest and the most values. A flag of a later release may have any number."""
        if "." in self.written or self.written == "-O":  # The first sets one field of a JSON value.
            return 1, 1
        counts = arity.VALUE_COUNTS.get(self.name.replace("--no-", "--", 1), (0, math.inf))
        return (counts[0], min(counts[1], 1)) if self.is_joined else counts


def parse(args: Sequence[str]) -> tuple[list[str], list[Flag]]:
    """Return the words before the first flag, and the flags."""
    leading: list[str] = []
    found: list[Flag] = []
    for word in args:
        written, joined, value = word.partition("=")
        if short := re.fullmatch(r"(-O)=?(.+)|(-[nr])(\d+)", word):
            written, value = filter(None, short.groups())
            joined = "="
        if re.fullmatch(r"--\S+|-[A-Za-z]\S*", written):
            found.append(Flag(written, bool(joined), [value] if joined else []))
        else:
            (found[-1].values if found else leading).append(word)
    return leading, found


def spelled_out(args: Sequence[str]) -> list[str]:
    """Write in full the abbreviated flags that fma-ray reads, such as `--tensor-parallel`."""
    words = []
    for word in args:
        written, joined, value = word.partition("=")
        name = Flag(written).name
        is_short = name in _READ_FLAGS and flag_name(word) not in ("", name)
        words.append(name + joined + value if is_short else word)
    return words


def spreading(given: Sequence[Flag]) -> str | None:
    """Return a flag with which the engine would reach beyond its own GPUs, if there is one."""
    values = {flag.name: "".join(flag.values) for flag in given}
    ranks = re.escape(values.get(DATA_PARALLEL_FLAGS[0], "1"))
    harmless = _SPREADING | {"--data-parallel-size-local": ranks}
    for name, pattern in harmless.items():
        if name in values and not (pattern and re.fullmatch(pattern, values[name])):
            return name
    return None


def why_owned(names: Sequence[str]) -> str:
    """Say that `args` cannot hold these flags, and what to do instead."""
    advice = (
        text for name in names for flag, text in OWNED_ADVICE.items() if flag == Flag(name).name
    )
    refusal = f"cannot hold {', '.join(names)}, which fma-ray manages"
    return ". ".join([refusal, *dict.fromkeys(advice)])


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
