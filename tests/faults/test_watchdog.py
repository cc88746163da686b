"""A process whose event loop stops is killed, and one whose loop runs is not."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, time
from fma_ray.processes.watchdog import kill_when_frozen

async def main():
    watchdog = asyncio.create_task(kill_when_frozen(1))
    await asyncio.sleep(0.01)
    {}

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("then", "exit_code"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", -signal.SIGKILL),
        ("signal.pause()", -signal.SIGKILL),
        ("await asyncio.sleep(1.5)", 0),
        ("watchdog.cancel(); await asyncio.wait([watchdog]); time.sleep(1.5)", 0),
    ],
)
def test_only_a_frozen_process_is_killed(then, exit_code):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(then)], timeout=60)
    assert done.returncode == exit_code
