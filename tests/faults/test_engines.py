"""Engines, and their children, that are killed or hang. The processes are real."""

import asyncio
import json
import signal

import psutil
import pytest
import pytest_asyncio

from testkit.processes import alive
from testkit.stack import eventually, instant, stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

FAULTS = pytest.mark.parametrize(
    ("victim", "how"),
    [(victim, how) for victim in ("engine", "child") for how in (signal.SIGKILL, signal.SIGSTOP)],
    ids=lambda value: getattr(value, "name", value),
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    args = "--child --switch-s 0.2"
    models = {"a": instant(args=args, hang_timeout=0.6, start_timeout=2), "b": instant()}
    models["leaky"] = instant(env={"HF_TOKEN": "hf_0123456789"}, args="--api-secret=open-sesame")
    async with stack(tmp_path_factory.mktemp("faults"), models) as s:
        yield s


@pytest_asyncio.fixture(loop_scope="module")
async def s(running):
    await running.controller.admin.stop("a")  # Which also forgives its crashes.
    return running


def strike(pid, victim, how):
    tree = [engine := psutil.Process(pid), *engine.children()]
    tree[victim == "child"].send_signal(how)
    return tree


async def gone(tree):
    async def none_alive():
        return not any(map(alive, tree))

    await eventually(none_alive)


@FAULTS
@pytest.mark.parametrize("state", ["awake", "asleep"])
async def test_it_is_noticed_though_nobody_asks_for_it(s, state, victim, how):
    pid = (await s.ask("a")).json()["pid"]
    if state == "asleep":
        await s.controller.admin.sleep("a")
    await gone(strike(pid, victim, how))
    reason = (await s.until("a", state="failed")).message
    assert ("hang_timeout" in reason) == (how == signal.SIGSTOP)
    assert (await s.ask("a")).json()["pid"] != pid


@FAULTS
async def test_a_request_that_has_had_no_bytes_is_served_by_the_next_engine(s, victim, how):
    pid = (await s.ask("a")).json()["pid"]
    tree = strike(pid, victim, how)
    replies = await asyncio.gather(s.ask("a"), s.ask("a", stream=True))
    assert replies[0].json()["pid"] != pid
    assert replies[1].text.endswith("data: [DONE]\n\n")
    await gone(tree)


@FAULTS
async def test_a_stream_that_has_begun_ends_with_an_error_though_its_engine_drains(s, victim, how):
    request = {"model": "a", "stream": True, "hold": "/never"}
    async with s.http.stream("POST", "/v1/completions", json=request) as reply:
        lines = reply.aiter_lines()
        pid = json.loads((await anext(lines)).removeprefix("data: "))["pid"]
        rival = asyncio.create_task(s.ask("b"))
        await s.until("a", state="draining")
        strike(pid, victim, how)
        *_, last = [line async for line in lines if line]
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "engine_failed"
    assert (await rival).status_code == 200


@pytest.mark.parametrize(("victim", "how"), [("child", signal.SIGKILL), ("engine", signal.SIGSTOP)])
@pytest.mark.parametrize("transition", ["sleep", "wake"])
async def test_a_fault_in_a_transition_costs_its_waiter_only_time(s, transition, victim, how):
    pid = (await s.ask("a")).json()["pid"]
    if transition == "wake":
        await s.controller.admin.sleep("a")
    waiter = asyncio.create_task(s.ask("a" if transition == "wake" else "b"))
    await s.until("a", state="waking" if transition == "wake" else "draining")
    tree = strike(pid, victim, how)
    assert (await waiter).status_code == 200
    await gone(tree)


async def test_a_switch_that_is_slower_than_hang_timeout_is_no_hang(tmp_path):
    async with stack(tmp_path, {"a": instant(hang_timeout=0.4, args="--block-s 1")}) as s:
        await s.ask("a")
        await s.controller.admin.sleep("a")
        assert await s.controller.admin.wake("a") == "hot"


async def test_a_crash_loop_backs_off_and_says_why(s):
    for _ in range(3):
        strike((await s.ask("a")).json()["pid"], "engine", signal.SIGKILL)
        await s.until("a", state="failed")
    reply = await s.ask("a")
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "2")
    assert "3 engines in a row have died" in reply.json()["error"]["message"]
    assert "signal 9" in (await s.controller.admin.status()).models[0].error

    async def served():
        return (await s.ask("a")).is_success

    await eventually(served)


async def test_a_flood_of_output_is_bounded_and_a_full_disk_stops_nothing(s):
    flood = {"print": "x" * 10**5, "times": 400}
    assert (await s.ask("b", **flood)).status_code == 200
    files = list(s.folder.glob(f"fma-b-{(await s.engines())['b'].id}.log*"))
    assert 8 * 2**20 < sum(path.stat().st_size for path in files) < 17 * 2**20
    assert len(await s.log("b")) < 2**20
    current = min(files)
    current.unlink()
    current.symlink_to("/dev/full")
    assert (await s.ask("b", print="still here", times=10**4)).status_code == 200
    assert "still here" in await s.log("b")


async def test_secrets_that_an_engine_prints_are_in_no_log_error_or_status(s):
    await s.ask("leaky")
    [route] = (await s.controller.routing.routes(None)).routes["leaky"]
    hidden = ["hf_0123456789", "open-sesame", route.secret]
    await s.ask("leaky", print=f"settings: {hidden}", times=1)
    strike((await s.engines())["leaky"].pid, "engine", signal.SIGKILL)
    await s.until("leaky", state="failed")
    shown = [await s.log("leaky"), (await s.http.get("/fma/v1/status")).text]
    shown += [path.read_text() for path in s.folder.glob("fma-leaky-*")][-1:]
    assert "settings: ['***', '***', '***']" in shown[0]
    shown += [" ".join(p.cmdline()) for p in psutil.Process().children(True) if alive(p)]
    assert [secret for secret in hidden if secret in "".join(shown)] == []
