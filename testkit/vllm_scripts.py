"""Runs tests' scripts under vLLM's interpreter.

Importing vLLM takes 10 s or more. So one process imports it, and runs each script in a fork, one at
a time.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from fma_ray.engines.vllm import driver
from testkit.processes import ROOT, VLLM_PYTHON, environment

_REPORT = "fork server: "
# It reports each script's pid and then its status. It ends when the tests' process does.
_FORK_SERVER = f"""
import gc, json, os, sys
gc.disable()
import vllm.entrypoints.launchers.api_server.routers, vllm.entrypoints.launchers.cli_args
gc.freeze()
gc.enable()

for line in sys.stdin:
    source, sys.argv[1:], directory, output, errors = json.loads(line)
    if not (pid := os.fork()):
        os.chdir(directory)
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
        os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)
        exec(source, {{"__name__": "__main__"}})
        sys.stdout.flush()
        os._exit(0)
    print({_REPORT!r} + str(pid), flush=True)
    print({_REPORT!r} + str(os.waitpid(pid, 0)[1]), flush=True)
"""


def run_in_vllm(source: str, *args: str, cwd: Path | str = ROOT) -> Any:
    """Run a script, and return the JSON value on the last line that it prints."""
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        _fork(source, args, cwd, output.name, errors.name)
        assert _next_report() == 0, errors.read()
        return json.loads(output.read().splitlines()[-1])


@contextmanager
def running_in_vllm(source: str, *args: str, log: Path) -> Iterator[psutil.Process]:
    """Run a script for the duration of the block. Afterwards, kill it and all that it started."""
    log.touch()
    process = psutil.Process(_fork(source, args, ROOT, str(log), str(log)))
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for started in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    started.kill()
        _next_report()


def _fork(source: str, args: Sequence[str], cwd: Path | str, output: str, errors: str) -> int:
    """Start a script with its output in these two files, and return its pid."""
    call = [source, args, str(cwd), output, errors]
    print(json.dumps(call), file=_fork_server().stdin, flush=True)
    return _next_report()


def _next_report() -> int:
    lines = _fork_server().stdout
    assert lines
    return int(next(line for line in lines if line.startswith(_REPORT)).removeprefix(_REPORT))


@cache
def _fork_server() -> subprocess.Popen[str]:
    assert VLLM_PYTHON.exists(), "Run `make install-vllm` first."
    return subprocess.Popen(
        [VLLM_PYTHON, "-u", "-c", _FORK_SERVER],
        env=environment(**driver.CPU_ENV, **driver.LOCAL_ENV, OMP_NUM_THREADS="1"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
