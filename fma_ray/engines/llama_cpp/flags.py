"""Reads llama-server's flags. Each has several spellings, and its value is always the next word."""

import re
from collections.abc import Sequence
from itertools import pairwise

from fma_ray.cli_flags import flag_name

Flag = tuple[str, ...]  # Its spellings. fma-ray writes the first.

CONTEXT = ("--ctx-size", "-c")  # For all of the slots together.
SLOTS = ("--parallel", "-np")
UNIFIED_CACHE = ("--kv-unified", "-kvu")
SEPARATE_CACHES = ("--no-kv-unified", "-no-kvu")
KEY_TYPE = ("--cache-type-k", "-ctk")
VALUE_TYPE = ("--cache-type-v", "-ctv")
FULL_WINDOWS = ("--swa-full",)
BATCH = ("--batch-size", "-b")
MICRO_BATCH = ("--ubatch-size", "-ub")
THREADS = ("--threads", "-t")
WARM_UP = ("--no-warmup", "--warmup")
DEVICE = ("--device", "-dev")
GPU_LAYERS = ("--gpu-layers", "--n-gpu-layers", "-ngl")
EMBED = ("--embeddings", "--embedding")
RERANK = ("--reranking", "--rerank")
POOLING = ("--pooling",)
PROJECTOR = ("--mmproj", "-mm")
NO_PROJECTOR = ("--no-mmproj", "--no-mmproj-auto")
LORA = ("--lora", "--lora-scaled")
DRAFT_MODEL = (
    *("--model-draft", "--spec-draft-model", "-md"),
    *("--hf-repo-draft", "--spec-draft-hf", "-hfd", "-hfrd"),
)
# With these, what a model takes of a GPU does not follow from its header.
PLACEMENT = (
    *("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe", "--override-tensor", "-ot"),
    *("--no-kv-offload", "-nkvo", "--tensor-split", "-ts", "--split-mode", "-sm"),
    *("--fit", "-fit", "--fit-target", "-fitt", "--fit-ctx", "-fitc"),
    *DEVICE,
)
# Their values are files, with commas between several, that affect a model's output.
INPUT_FILES = (
    *LORA,
    *("--control-vector", "--control-vector-scaled"),
    *("--chat-template-file", "--grammar-file", "--json-schema-file", "-jf"),
    *PROJECTOR,
    *DRAFT_MODEL,
)
# The flags that a model's `args` may not have, by the reason.
REFUSED = {
    "fma-ray sets it": (
        *("--host", "--port", "--api-prefix", "--api-key", "--api-key-file"),
        *("--ssl-key-file", "--ssl-cert-file"),
    ),
    "the key `model` says what to serve": (
        *("--model", "-m", "--model-url", "-mu", "--docker-repo", "-dr"),
        *("--hf-repo", "-hf", "-hfr", "--hf-file", "-hff", "--models-dir", "--models-preset"),
    ),
    "further names belong in the key `aliases`": ("--alias", "-a"),
    "llama-server would exit without serving": (
        *("--help", "-h", "--usage", "--version", "--license", "--list-devices"),
        *("--cache-list", "-cl", "--completion-bash"),
    ),
}

ALL_LAYERS = 999  # Older builds do not take the word `all`.
DEFAULT_SLOTS = 4
DEFAULT_MICRO_BATCH = 512
_MAX_DIGITS = 9


def spelling_of(word: str) -> str:
    """Return the flag that a word stands for. llama-server reads `_` as `-` in a long one."""
    return flag_name(word) or word


def is_given(args: Sequence[str], flag: Flag) -> bool:
    return any(spelling_of(word) in flag for word in args)


def values(args: Sequence[str], flag: Flag) -> list[str]:
    return [following for word, following in pairwise(args) if spelling_of(word) in flag]


def value(args: Sequence[str], flag: Flag) -> str:
    """Return the flag's last value, or an empty string."""
    return ["", *values(args, flag)][-1]


def paths(args: Sequence[str], flag: Flag) -> list[str]:
    """Return the files that the flag names, without the scale that may follow each."""
    words = (word for text in values(args, flag) for word in text.split(","))
    return [re.sub(r":-?[\d.]+$", "", word) for word in words]


def number(args: Sequence[str], flag: Flag) -> int | None:
    """Return the flag's value if that is a whole number. A negative one means `auto` or `all`."""
    text = value(args, flag)
    return int(text) if text.isdecimal() and len(text) <= _MAX_DIGITS else None


def unless_given(args: Sequence[str], flag: Flag, *words: object) -> list[str]:
    """Return the flag with these values, or nothing if `args` has it."""
    return [] if is_given(args, flag) else [flag[0], *map(str, words)]


def slots(args: Sequence[str]) -> int:
    """Return the number of requests that llama-server runs at once."""
    return number(args, SLOTS) or DEFAULT_SLOTS


def cache_count(args: Sequence[str]) -> int:
    """Return the number of equal caches into which --ctx-size is divided.

    The slots share one by default. If their number is given, each has its own.
    """
    is_divided = number(args, SLOTS) and not is_given(args, UNIFIED_CACHE)
    return slots(args) if is_divided or is_given(args, SEPARATE_CACHES) else 1
