"""Runs the installed llama-server for a moment, to ask it about itself or about some flags."""

import re
import subprocess
from collections.abc import Sequence

from fma_ray.errors import FmaError

PROGRAM = "llama-server"
NOT_INSTALLED = (
    f"{PROGRAM}, which serves GGUF models, is not on the PATH. Install llama.cpp with "
    "`conda install -c conda-forge llama.cpp`, or from https://github.com/ggml-org/llama.cpp."
)

_TIMEOUT_S = 60  # A build for CUDA initialises each GPU before it answers.


def cuda_devices(program: str) -> list[str]:
    """Return the names of the GPUs that this build can use through CUDA, or raise FmaError."""
    return re.findall(r"^\s*(CUDA\d+):", _run([program, "--list-devices"]), re.MULTILINE)


def check_flags(args: Sequence[str]) -> None:
    """Raise FmaError if llama-server is not on the PATH, does not run, or refuses these flags."""
    # It handles flags in order, and exits at --version, before it loads or downloads anything. A
    # last flag that lacks its value takes --alias instead, and the word after that is then refused.
    _run([PROGRAM, *args, "--alias", "(the last flag lacks its value)", "--version"])


def _run(argv: Sequence[str]) -> str:
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise FmaError("engine_start_failed", NOT_INSTALLED) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FmaError(
            "engine_start_failed", f"{PROGRAM} does not run.", detail=str(error)
        ) from None
    if not done.returncode:
        return done.stdout
    # What it prints may quote a flag's value, so that goes only to administrators.
    if refusal := re.search(r"^error(?::| while handling) ?(.+)", done.stderr, re.MULTILINE):
        raise FmaError("engine_start_failed", f"{PROGRAM} refuses its flags.", detail=refusal[1])
    last_line = done.stderr.strip().rpartition("\n")[2] or f"Its exit code is {done.returncode}."
    raise FmaError("engine_start_failed", f"{PROGRAM} does not run.", detail=last_line)
