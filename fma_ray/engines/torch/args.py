"""The built-in engine's flags. They mean what they mean to vLLM, so that one config serves both."""

import argparse
from collections.abc import Sequence

from fma_ray.errors import FmaError

_TAKEN = "--dtype, --max-model-len, --revision, --trust-remote-code and --enforce-eager"


def parse_args(args: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    dtypes = ["auto", "float32", "float16", "bfloat16"]
    parser.add_argument("--dtype", choices=dtypes, default="auto")
    parser.add_argument("--max-model-len", "--max_model_len", type=int)
    parser.add_argument("--revision")  # Already used, by the download.
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--enforce-eager", action="store_true")  # It always is.
    try:
        known, others = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        message = f"The torch engine cannot read {error.argument_name}."
        raise FmaError("engine_start_failed", message, detail=error.message) from None
    if others:
        unknown = others[0].partition("=")[0]
        message = f"The torch engine has no flag {unknown}. It takes {_TAKEN}."
        raise FmaError("engine_start_failed", message)
    return known
