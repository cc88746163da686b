"""The watchdog kills a process whose event loop stops, and spares one whose loop runs."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, time
from fma_ray.processes.watchdog import kill_when_frozen

async def main():
    watchdog = asyncio.create_task(kill_when_frozen(timeout_s=1))
    await asyncio.sleep(0)  # The watchdog's task sets its timer.
    {statement}

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("statement", "exit_code"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", -signal.SIGKILL),
        ("signal.pause()", -signal.SIGKILL),
        ("await asyncio.sleep(1.5)", 0),
        ("watchdog.cancel(); await asyncio.wait([watchdog]); time.sleep(1.5)", 0),
    ],
    ids=["stopped", "blocked", "running", "blocked after cancelling"],
)
def test_only_a_frozen_process_is_killed(statement, exit_code):
    program = PROGRAM.format(statement=statement)
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == exit_code
