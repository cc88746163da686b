"""No process of an engine outlives the engine, its supervisor or its launcher."""

import sys

import psutil
import pytest

from testkit.processes import alive, environment, running, wait_for
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow

LAUNCHER_PROGRAM = """
import asyncio, pathlib, sys
from testkit.stack import instant, stack

async def main():
    async with stack(pathlib.Path(sys.argv[1]), {"a": instant(args="--stubborn-child")}) as s:
        await s.ask("a")
        print("serving", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("killed", ["engine", "supervisor"])
async def test_when_one_process_is_killed_its_whole_tree_ends(tmp_path, killed):
    async with stack(tmp_path, {"a": instant(args="--stubborn-child")}) as s:
        engine = psutil.Process((await s.ask("a")).json()["pid"])
        [child] = engine.children()
        {"engine": engine, "supervisor": engine.parent()}[killed].kill()
        await s.until("a", state="failed")

        async def has_ended():
            return not alive(child) and not alive(engine)

        assert await eventually(has_ended)


def test_no_process_outlives_a_killed_launcher(tmp_path):
    command = [sys.executable, "-c", LAUNCHER_PROGRAM, tmp_path]
    with running(command, tmp_path / "launcher.log", environment()) as launcher:
        launcher.expect("serving")
        tree = launcher.tree()
        assert len(tree) >= 5  # The launcher, the zygote, the supervisor, the engine and its child.
        launcher.process.kill()
        wait_for(lambda: not any(map(alive, tree)))
