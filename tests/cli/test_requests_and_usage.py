"""`fma requests` and `fma usage`, against a server that has served a few requests."""

import asyncio
import json
import sys
from subprocess import PIPE

import pytest
import pytest_asyncio

from testkit.processes import environment
from testkit.stack import instant, stack

pytestmark = pytest.mark.asyncio(loop_scope="module")

FORGED = "[red]x\n01-01 forged\x1b[2J\u202e"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory):
    # An explanation leaves out a wait that is a tiny part of the whole.
    models = {"smol": instant(args="--start-s 0.5")}
    async with stack(tmp_path_factory.mktemp("cli"), models) as running:
        body = {"model": "smol", "prompt": "one two", "chunks": 1200}
        await running.http.post("/v1/completions", json=body, headers={"x-request-id": "slow"})
        await running.ask("smol", uncounted=True)
        await running.ask(FORGED)
        yield running


@pytest.fixture
def run(s, fma):
    return lambda *arguments: asyncio.to_thread(fma, *arguments, "--url", str(s.http.base_url))


async def test_each_request_has_one_row_in_which_a_clients_text_stays_text(run):
    titles, first, second, third = (await run("requests", "--limit", "3")).output.splitlines()
    assert titles.split()[:5] == ["TIME", "KEY", "MODEL", "STATUS", "START"]
    assert first.split()[2:6] == ["-", "smol", "200", "warm"]
    assert first.split()[-3:] == ["2", "1,200", "slow"]
    assert second.split()[-3:-1] == ["-", "-"]
    assert r"[red]x\n01-01 forged\x1b[2J\u202e  404" in third
    assert titles.rindex("ID") == first.index("slow")


async def test_an_id_gets_a_sentence_or_an_error(run):
    code, output = await run("requests", "--id", "slow")
    assert code == 0
    assert output.splitlines()[-1].startswith("It took ")
    assert "waiting for an engine of 'smol' to start (a warm start)" in output
    code, output = await run("requests", "--id", "other")
    assert code == 1
    assert output.startswith("No request with the id 'other' is in the log.")


async def test_json_is_a_list_of_the_records_that_match(run):
    slow, uncounted = json.loads((await run("requests", "--model", "smol", "--json")).output)
    assert (slow["id"], slow["completion_tokens"], slow["key"]) == ("slow", 1200, None)
    assert uncounted["completion_tokens"] is None
    assert await run("requests", "--key", "nobody", "--json") == (0, "[]\n")


async def test_usage_gives_totals_by_key_or_by_model(run):
    _, row, note = (await run("usage")).output.splitlines()
    assert row.split() == ["(no", "key)", "3", "1", "2", "1,200"]
    assert note == "Note: The tokens of 1 request are not known."
    assert "GPU-SECONDS" in (await run("usage", "--by", "model", "--since", "7d")).output
    smol, unknown = json.loads((await run("usage", "--by", "model", "--json")).output)
    assert (smol["model"], smol["requests"], smol["prompt_tokens"]) == ("smol", 2, 2)
    assert smol["gpu_seconds"] > 0
    assert (unknown["model"], unknown["prompt_tokens"]) == (None, None)
    code, output = await run("usage", "--since", "yesterday")
    assert code == 2
    assert "should be a duration" in output


async def test_follow_prints_each_new_request_as_a_line(tmp_path):
    async with stack(tmp_path, {"smol": instant()}) as s:
        await s.ask("first")
        arguments = ("requests", "--follow", "--json", "--url", str(s.http.base_url))
        follower = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "fma_ray", *arguments, stdout=PIPE, env=environment()
        )
        try:
            assert json.loads(await follower.stdout.readline())["name"] == "first"
            await s.ask("second")
            assert json.loads(await follower.stdout.readline())["name"] == "second"
        finally:
            follower.kill()
            await follower.wait()
