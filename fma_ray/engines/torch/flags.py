"""The torch engine's flags. They mean the same as in vLLM, so one config suits both engines."""

import argparse
from collections.abc import Sequence

from fma_ray.engines.torch.support import USE_VLLM
from fma_ray.errors import FmaError

_DTYPES = ["auto", "float32", "float16", "bfloat16"]
_SUPPORTED_FLAGS = (
    "--dtype, --max-model-len, --max-num-seqs, --kv-cache-memory-bytes, --revision, "
    "--trust-remote-code and --enforce-eager"
)


def parse_args(args: Sequence[str]) -> argparse.Namespace:
    """Parse a model's `args`. Raise FmaError for an unknown flag or an invalid value."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--dtype", choices=_DTYPES, default="auto")
    parser.add_argument("--max-model-len", "--max_model_len", type=int)
    parser.add_argument("--max-num-seqs", "--max_num_seqs", type=_positive)
    parser.add_argument("--kv-cache-memory-bytes", type=_positive)
    parser.add_argument("--revision")  # Only the download uses this flag.
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--enforce-eager", action="store_true")  # This engine never compiles.
    try:
        parsed, unknown_words = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        message = (
            f"The torch engine does not accept the value of {error.argument_name}. "
            "Correct it in the model's args."
        )
        raise FmaError("engine_start_failed", message, detail=error.message) from None
    if unknown_words:
        flag = unknown_words[0].partition("=")[0]
        message = (
            f"The torch engine has no flag {flag}. It takes {_SUPPORTED_FLAGS}. "
            f"Remove the flag from the model's args, or {USE_VLLM}."
        )
        raise FmaError("engine_start_failed", message)
    return parsed


def _positive(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError("it has to be at least 1")
    return int(word)
