"""Forking, its fallback, and that no process outlives its owner."""

import gc
import os
import signal
import sys

import psutil
import pytest

from fma_ray.launcher.zygote_pool import MAX_ZYGOTES
from fma_ray.processes.log import Log
from testkit.processes import alive, environment, running, wait_for
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow

OWNER = """
import asyncio, pathlib, sys
from testkit.stack import instant, stack

async def main():
    async with stack(pathlib.Path(sys.argv[1]), {"a": instant(args="--stubborn-child")}) as s:
        await s.ask("a")
        print("serving", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_an_engine_is_a_fork_of_the_zygote_and_holds_none_of_the_launchers_files(tmp_path):
    async with stack(tmp_path, {"a": instant()}, env={"FMA_API_KEY": "k", "RAY_X": "1"}) as s:
        reply = (await s.ask("a", echo=True)).json()
        engine = psutil.Process(reply["pid"])
        assert engine.parent().ppid() == reply["preloaded_in"]
        assert reply["spec"]["forked"]
        listening = [c.laddr.port for c in engine.net_connections() if c.status == "LISTEN"]
        assert len(set(listening)) == 1
        assert s.http.base_url.port not in listening
        assert not {"FMA_API_KEY", "RAY_X"} & reply["env"].keys()
        assert reply["headers"]["x-fma-secret"] not in f"{engine.cmdline()}{reply['env']}"


async def test_a_variable_that_is_read_at_import_takes_effect(tmp_path):
    names = [str(number) for number in range(MAX_ZYGOTES + 1)]
    async with stack(tmp_path, {n: instant(env={"INSTANT_SETTING": n}) for n in names}) as s:
        replies = [await s.ask(name, echo=True) for name in names]
        assert [reply.json()["seen_at_import"] for reply in replies] == names
        assert [r.headers["x-fma-start"] for r in replies] == ["warm"] * MAX_ZYGOTES + ["cold"]


async def test_without_a_zygote_it_starts_fresh_and_says_so(tmp_path):
    async with stack(tmp_path, {"a": instant(env={"INSTANT_BREAK_PRELOAD": "1"})}) as s:
        reply = await s.ask("a", echo=True)
        assert (reply.headers["x-fma-start"], reply.json()["spec"]["forked"]) == ("cold", False)
        for text in (await s.log("a"), *(await s.controller.admin.status()).notes):
            assert "as a fresh process" in text
            assert "injected fault in preload" in text


async def test_engines_outlive_their_zygote_and_it_comes_back(tmp_path):
    async with stack(tmp_path, {"a": instant(), "b": instant()}) as s:
        zygote = psutil.Process((await s.ask("a", echo=True)).json()["preloaded_in"])
        zygote.kill()
        wait_for(lambda: not alive(zygote))
        assert [(await s.ask(m)).headers["x-fma-start"] for m in "ba"] == ["warm", "hot"]


async def test_an_interpreter_that_is_not_there_is_named(tmp_path):
    engines = {"vllm": {"python": "no/python"}}
    async with stack(tmp_path, {"a": "m"}, engines=engines) as s:
        assert "Python does not run" in (await s.ask("a")).json()["error"]["message"]
        assert (
            f"Cannot run {tmp_path}/no/python"
            in (await s.controller.admin.status()).models[0].error
        )


async def test_an_engine_may_live_beside_the_config(tmp_path):
    (tmp_path / "mine.py").write_text("from testkit.doubles.instant import InstantEngine as Mine")
    async with stack(tmp_path, {"a": instant(engine="mine.Mine")}) as s:
        assert (await s.ask("a")).status_code == 200


@pytest.mark.parametrize("victim", ["engine", "keeper"])
async def test_when_one_process_is_killed_its_whole_tree_goes(tmp_path, victim):
    async with stack(tmp_path, {"a": instant(args="--stubborn-child")}) as s:
        engine = psutil.Process((await s.ask("a")).json()["pid"])
        [child] = engine.children()
        (engine if victim == "engine" else engine.parent()).kill()
        await s.until("a", state="failed")

        async def gone():
            return not alive(child) and not alive(engine)

        assert await eventually(gone)


def test_no_process_outlives_a_killed_launcher(tmp_path):
    command = [sys.executable, "-c", OWNER, tmp_path]
    with running(command, tmp_path / "owner.log", environment()) as owner:
        owner.expect("serving")
        tree = owner.tree()
        assert len(tree) >= 5  # The launcher, zygote, keeper, engine and its child.
        os.kill(owner.process.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(alive, tree)))


def test_a_flooded_log_stays_bounded_and_keeps_its_end(tmp_path):
    log = Log(tmp_path / "engine.log")
    for _ in range(40):
        log.write(b"x" * 2**20)
    log.write(b"\nlast words\n")
    assert len(log.read()[0]) <= 2**18
    assert log.tail(1) == "last words"
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 18 * 2**20


def test_a_postmortem_digs_out_the_cause_that_a_later_traceback_buried(tmp_path):
    log = Log(tmp_path / "absent" / "engine.log")
    log.write(b"(Worker) ValueError: too little memory\n" + b"  File x\n" * 99 + b"see above\n")
    assert log.postmortem().startswith("ValueError: too little memory\n...\n")
    assert log.postmortem().endswith("see above")


async def test_a_download_that_has_ended_leaves_no_process_whenever_garbage_is_collected(tmp_path):
    async with stack(tmp_path, {"a": instant()}) as s:
        await s.controller.admin.wake("a")
        before = psutil.Process().children()
        await s.launcher.fetch(s.controller.roster.revisions["a"], None)
        gc.collect()

        async def has_gone():
            return set(psutil.Process().children()) <= set(before)

        assert await eventually(has_gone, 10)
