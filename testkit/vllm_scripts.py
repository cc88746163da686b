"""Runs tests' scripts under vLLM's interpreter.

Importing vLLM takes 10 s or more. So one process imports it, and each script runs in a fork.
"""

import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from fma_ray.engines.vllm import driver
from testkit.processes import ROOT, VLLM_PYTHON, environment

_ENDED = "script ended with "
# It ends when its input does, which is when the tests' process ends.
_FORK_SERVER = f"""
import gc, json, os, sys
gc.disable()
import vllm.entrypoints.launchers.api_server.routers, vllm.entrypoints.launchers.cli_args

for line in sys.stdin:
    source, sys.argv[1:], directory, output, errors = json.loads(line)
    if not os.fork():
        os.chdir(directory)
        os.dup2(os.open(output, os.O_WRONLY), 1)
        os.dup2(os.open(errors, os.O_WRONLY), 2)
        exec(source, {{"__name__": "__main__"}})
        sys.stdout.flush()
        os._exit(0)
    print({_ENDED!r} + str(os.wait()[1]), flush=True)
"""


def run_in_vllm(source: str, *args: str, cwd: Path | str = ROOT) -> Any:
    """Run a script, and return the JSON value on the last line that it prints."""
    server = _fork_server()
    assert server.stdin
    assert server.stdout
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        call = [source, args, str(cwd), output.name, errors.name]
        print(json.dumps(call), file=server.stdin, flush=True)
        ending = next(line for line in server.stdout if line.startswith(_ENDED))
        assert ending == f"{_ENDED}0\n", errors.read()
        return json.loads(output.read().splitlines()[-1])


@cache
def _fork_server() -> subprocess.Popen[str]:
    assert VLLM_PYTHON.exists(), "Run `make install-vllm` first."
    return subprocess.Popen(
        [VLLM_PYTHON, "-c", _FORK_SERVER],
        env=environment(**driver.CPU_ENV),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
