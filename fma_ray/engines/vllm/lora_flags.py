"""vLLM's flags for LoRA adapters: those that a user has given, and those that fma-ray adds.

vLLM allocates its adapter *slots* as it starts. Each slot is as large as an adapter of the highest
rank, and one batch can use as many adapters as there are slots.
"""

import json
from collections.abc import Sequence

from fma_ray.engines.vllm import flags

ENABLE_FLAG = "--enable-lora"
DISABLE_FLAG = "--no-enable-lora"
RANK_FLAG = "--max-lora-rank"
SLOTS_FLAG = "--max-loras"
LOADED_LIMIT_FLAG = "--max-cpu-loras"
MODULES_FLAG = "--lora-modules"

# The ranks that vLLM accepts, from its default on. A lower one would save little memory, and the
# next adapter would often need a restart.
RANKS = (16, 32, 64, 128, 256, 320, 512)
# The slots' ranks add up to about this, which takes 8% of the size of an 8B model's weights.
_TOTAL_RANK = 256
_FEWEST_SLOTS, _MOST_SLOTS = 2, 8
_LOADED_PER_SLOT = 8  # By default, host memory holds this many adapters for each slot.


def why_no_adapters(args: Sequence[str]) -> str | None:
    if _last_switch(args) == DISABLE_FLAG:
        return f"its args have {DISABLE_FLAG}"
    return None


def is_enabled(args: Sequence[str]) -> bool:
    return _last_switch(args) == ENABLE_FLAG


def rank_to_start_with(args: Sequence[str], highest_rank: int) -> int:
    """Return the rank for adapters of up to `highest_rank`, or 0 if the engine needs no LoRA."""
    given_rank = _number(args, RANK_FLAG)
    if given_rank and highest_rank > given_rank:
        raise ValueError(f"its args limit the rank to {given_rank} with {RANK_FLAG}")
    if highest_rank > RANKS[-1]:
        raise ValueError(f"vLLM takes ranks of up to {RANKS[-1]}")
    if not (highest_rank or is_enabled(args)):
        return 0
    return given_rank or min(rank for rank in RANKS if rank >= highest_rank)


def args_for_rank(args: Sequence[str], rank: int) -> list[str]:
    """Return the flags that an engine needs for adapters of up to `rank`, and that `args` lack."""
    if not rank:
        return []
    slots = min(max(_TOTAL_RANK // rank, _FEWEST_SLOTS), _MOST_SLOTS)
    needed = {ENABLE_FLAG: [], RANK_FLAG: [str(rank)], SLOTS_FLAG: [str(slots)]}
    given = {flag.name for flag in flags.parse(args)[1]}
    return [word for name in needed if name not in given for word in (name, *needed[name])]


def loaded_limit(args: Sequence[str]) -> int:
    """Return how many adapters an engine with these flags keeps in host memory."""
    return _number(args, LOADED_LIMIT_FLAG) or _LOADED_PER_SLOT * (_number(args, SLOTS_FLAG) or 1)


def lora_modules(args: Sequence[str]) -> dict[str, str]:
    """Return the path of each adapter in --lora-modules, by name."""
    return dict(map(_name_and_path, _values(args, MODULES_FLAG)))


def _name_and_path(lora_module: str) -> tuple[str, str]:
    """Read one value of --lora-modules, which is NAME=PATH or a JSON object."""
    try:
        fields = json.loads(lora_module)
        return str(fields["name"]), str(fields["path"])
    except (ValueError, KeyError, TypeError):
        name, _, path = lora_module.partition("=")
        return name, path


def _last_switch(args: Sequence[str]) -> str | None:
    names = (flag.name for flag in reversed(flags.parse(args)[1]))
    return next((name for name in names if name in (ENABLE_FLAG, DISABLE_FLAG)), None)


def _number(args: Sequence[str], name: str) -> int | None:
    """Return a flag's value if it is a whole number. vLLM's parser reports any other value."""
    value = "".join(_values(args, name))
    return int(value) if value.isdecimal() else None


def _values(args: Sequence[str], name: str) -> list[str]:
    """Return the values of the last flag of this name, which is the one that vLLM uses."""
    return {flag.name: flag.values for flag in flags.parse(args)[1]}.get(name, [])
