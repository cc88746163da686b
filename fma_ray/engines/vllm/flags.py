"""Reading vLLM's command-line flags without vLLM, and finding those that a config may not set.

A flag is *owned* if only fma-ray may set it. Like vLLM's parser, this module accepts underscores
for hyphens, short forms, and any unique prefix of a flag's name.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fma_ray.cli_flags import flag_name, flag_value
from fma_ray.engines.vllm import flag_table

MEMORY_FLAG = "--gpu-memory-utilization"
CACHE_SIZE_FLAG = "--kv-cache-memory-bytes"
EXTENSIBLE_CACHE_FLAG = "--enable-extensible-kv-cache"  # vLLM refuses it beside CACHE_SIZE_FLAG.
TENSOR_PARALLEL_FLAG = "--tensor-parallel-size"
DATA_PARALLEL_FLAG = "--data-parallel-size"
BATCH_FLAG = "--max-num-seqs"
WORKER_FLAG = "--worker-cls"

# The product of these flags' values is the number of GPUs that one engine takes.
_PARALLEL_SHORT_FORMS = {
    TENSOR_PARALLEL_FLAG: "-tp",
    "--pipeline-parallel-size": "-pp",
    DATA_PARALLEL_FLAG: "-dp",
    "--prefill-context-parallel-size": "-pcp",
}
# The flags whose values fma-ray reads. It finds them only when they are not abbreviated.
_READ_FLAGS = {MEMORY_FLAG, "--revision", "--dtype", *_PARALLEL_SHORT_FORMS}

_ADVICE_BY_GROUP = {
    "--model": "Write the model in `model`",
    "--served-model-name": "Write further names in `aliases`",
    "--host --port": "Give the address to `fma serve`, with --host and --port",
    "--api-key": "Set the variable FMA_API_KEY for `fma serve`",
    "--config": "Write that file's keys as flags: --max-model-len 8192 for max-model-len: 8192",
    "--ssl-keyfile --ssl-certfile --root-path": "Put a reverse proxy in front of `fma serve`",
    "--enable-sleep-mode --no-enable-sleep-mode": "Leave it out: every engine can sleep",
    "--device-memory-utilization --device-ids": "Write the model's share of GPUs in `gpu`",
    "--uds --middleware --headless --grpc --api-server-count": "Leave it out",
}
# Each owned flag, with what a user should do instead. With any of these flags, an engine could
# bypass its gate, listen on another address, or use devices that it was not given.
OWNED_ADVICE = {
    flag: advice for group, advice in _ADVICE_BY_GROUP.items() for flag in group.split()
}
OWNED_FLAGS = frozenset(OWNED_ADVICE)

# The flags that can join an engine to other nodes or to Ray. Each has a pattern for the values with
# which the engine stays on its own GPUs, or None if there are no such values.
_SINGLE_NODE_VALUES = {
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

_FLAG = re.compile(r"--\S+|-[A-Za-z]\S*")
# These short flags may have their value attached without an equals sign, as in -O3 and -n2.
_ATTACHED_VALUE = re.compile(r"(-O)=?(.+)|(-[nr])(\d+)")
_COMPILATION_FLAG = re.compile(
    r"-O|-cc|--(compilation-config|optimization-level|(no-)?enforce-eager)"
)
_PARALLEL_SIZE = re.compile(r"[1-9][0-9]{0,3}")


@dataclass(frozen=True)
class Flag:
    """One flag on a command line, with all the words between it and the next flag."""

    written: str  # The flag as the user wrote it, without its value.
    is_joined: bool = False  # Whether its first value was in the same word, as in --dtype=auto.
    values: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The flag's full long name, as vLLM's parser would resolve it."""
        name = self.written.partition(".")[0].replace("_", "-")
        if name in flag_table.VALUE_COUNTS or not name.startswith("--"):
            return flag_table.LONG_NAMES.get(name, name)
        candidates = [known for known in flag_table.VALUE_COUNTS if known.startswith(name)]
        return candidates[0] if len(candidates) == 1 else name

    @property
    def value_counts(self) -> tuple[int, float]:
        """The fewest and the most values that the flag takes.

        An unknown flag may be from a later release of vLLM, so it may have any number of values.
        """
        sets_json_field = "." in self.written  # As in --compilation-config.mode 3.
        if sets_json_field or self.written == "-O":
            return 1, 1
        positive_name = self.name.replace("--no-", "--", 1)
        fewest, most = flag_table.VALUE_COUNTS.get(positive_name, (0, math.inf))
        return fewest, min(most, 1) if self.is_joined else most


def parse(args: Sequence[str]) -> tuple[list[str], list[Flag]]:
    """Split `args` into the words before the first flag, and the flags with their values."""
    leading_words: list[str] = []
    flags: list[Flag] = []
    for word in args:
        if flag := _parse_flag(word):
            flags.append(flag)
        elif flags:
            flags[-1].values.append(word)
        else:
            leading_words.append(word)
    return leading_words, flags


def expand_abbreviations(args: Sequence[str]) -> list[str]:
    """Return `args` with full names for the abbreviated flags that fma-ray reads.

    For example, `--tensor-parallel` becomes `--tensor-parallel-size`.
    """
    words = []
    for word in args:
        written, equals_sign, value = word.partition("=")
        name = Flag(written).name
        is_abbreviated = name in _READ_FLAGS and flag_name(word) not in ("", name)
        words.append(name + equals_sign + value if is_abbreviated else word)
    return words


def multi_node_flag(flags: Sequence[Flag]) -> str | None:
    """Return the name of a flag that would make the engine use other nodes or Ray, if any does."""
    values = {flag.name: "".join(flag.values) for flag in flags}
    # An engine stays on its node if all of its data-parallel ranks are local ones.
    all_ranks = re.escape(values.get(DATA_PARALLEL_FLAG, "1"))
    single_node_values = _SINGLE_NODE_VALUES | {"--data-parallel-size-local": all_ranks}
    for name, pattern in single_node_values.items():
        if name in values and not (pattern and re.fullmatch(pattern, values[name])):
            return name
    return None


def is_owned(flag: str) -> bool:
    """Return whether `flag` is an owned flag, or a prefix that vLLM could take for one."""
    return len(flag) > len("--") and any(owned.startswith(flag) for owned in OWNED_FLAGS)


def owned_flags_error(names: Sequence[str]) -> str:
    """Return the error text for `args` that hold these owned flags, with what to do instead."""
    full_names = [Flag(name).name for name in names]
    advice = [OWNED_ADVICE[name] for name in full_names if name in OWNED_ADVICE]
    refusal = f"cannot hold {', '.join(names)}, which fma-ray manages"
    return ". ".join([refusal, *dict.fromkeys(advice)])


def parallel_device_count(args: Sequence[str]) -> int | None:
    """Return how many GPUs the parallel sizes in `args` need, or None if `args` sets none.

    Raise ValueError if one of the sizes is not valid.
    """
    values = (flag_value(args, name, short) for name, short in _PARALLEL_SHORT_FORMS.items())
    sizes = [value for value in values if value is not None]
    if not all(map(_PARALLEL_SIZE.fullmatch, sizes)):
        raise ValueError("should give each parallel size a whole number above 0")
    return math.prod(map(int, sizes)) if sizes else None


def uses_data_parallelism(args: Sequence[str]) -> bool:
    size = flag_value(args, DATA_PARALLEL_FLAG, _PARALLEL_SHORT_FORMS[DATA_PARALLEL_FLAG])
    return (size or "1") != "1"


def is_given(args: Sequence[str], flag: str) -> bool:
    """Return whether `args` has the long flag `flag`, in any form that vLLM accepts."""
    return any(given.name == flag for given in parse(args)[1])


def chooses_compilation(args: Sequence[str]) -> bool:
    """Return whether `args` says if, or how, vLLM is to compile the model."""
    return any(_COMPILATION_FLAG.match(flag_name(word) or word) for word in args)


def _parse_flag(word: str) -> Flag | None:
    """Return the flag that `word` is, with any value that is joined to it. A value gives None."""
    if attached := _ATTACHED_VALUE.fullmatch(word):
        written, value = filter(None, attached.groups())
        return Flag(written, is_joined=True, values=[value])
    written, equals_sign, value = word.partition("=")
    if not _FLAG.fullmatch(written):
        return None
    return Flag(written, is_joined=True, values=[value]) if equals_sign else Flag(written)
