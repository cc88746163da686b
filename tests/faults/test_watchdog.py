"""The watchdog kills a process whose event loop stops, and spares one whose loop runs."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

PROGRAM = """
import asyncio, os, signal, time
from fma_ray.processes.watchdog import kill_when_frozen

async def main():
    watchdog = asyncio.create_task(kill_when_frozen(timeout_s=5))
    await asyncio.sleep(0)  # The watchdog's task sets its timer.
    {statement}

asyncio.run(main())
"""


def test_only_a_frozen_process_is_killed():
    expected = {
        "os.kill(os.getpid(), signal.SIGSTOP)": -signal.SIGKILL,
        "signal.pause()": -signal.SIGKILL,
        "await asyncio.sleep(5.5)": 0,
        "watchdog.cancel(); await asyncio.wait([watchdog]); time.sleep(5.5)": 0,
    }

    def exit_code(statement):
        program = PROGRAM.format(statement=statement)
        return subprocess.run([sys.executable, "-c", program], timeout=60).returncode

    with ThreadPoolExecutor(len(expected)) as pool:
        assert dict(zip(expected, pool.map(exit_code, expected), strict=True)) == expected
