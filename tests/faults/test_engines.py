"""Engines, or their child processes, are killed or hang, and the platform recovers.

The processes are real. The tests share one stack, and each begins with every model stopped.
"""

import asyncio
import json
import os
import signal
import time
from unittest.mock import Mock, patch

import psutil
import pytest
import pytest_asyncio

from fma_ray.controller import controller
from fma_ray.launcher import health
from fma_ray.launcher.engine import EngineHandle
from fma_ray.processes import linux
from fma_ray.tasks import HeartbeatTimer
from testkit.processes import alive, title_of
from testkit.stack import eventually, instant, stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

MIB = 2**20
MODELS = {
    "a": instant(args="--child --switch-s 0.2"),
    "b": instant(),
    "secretive": instant(env={"HF_TOKEN": "hf_0123456789"}, args="--api-secret=open-sesame"),
}

# SIGKILL stands for a crash, and SIGSTOP for a hang.
every_fault = pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("engine", signal.SIGKILL),
        ("engine", signal.SIGSTOP),
        ("child", signal.SIGKILL),
        ("child", signal.SIGSTOP),
    ],
    ids=lambda value: getattr(value, "name", value),
)


class HangTimer(HeartbeatTimer):
    """Counts `hang_timeout` fast, but only once a process is stopped. A slow engine is spared."""

    async def wait_expired(self, timeout_s):
        while not any(map(linux.is_stopped, linux.descendants(os.getpid()))):
            await asyncio.sleep(0.1)
        await super().wait_expired(timeout_s / 400)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_stack(tmp_path_factory):
    async with stack(tmp_path_factory.mktemp("faults"), MODELS) as s:
        yield s


@pytest_asyncio.fixture(loop_scope="module")
async def s(shared_stack, monkeypatch):
    monkeypatch.setattr(health, "HeartbeatTimer", HangTimer)
    monkeypatch.setattr(health, "_CHECK_INTERVAL_S", 0.2)
    for model in MODELS:
        await shared_stack.controller.admin.stop(model)  # A stop also resets the model's back-off.
    return shared_stack


async def start(s, model):
    """Send the model a request, and return the process id of the engine that answered."""
    return (await s.ask(model)).json()["pid"]


def inject(engine_pid, target, fault):
    """Send a signal to the engine or to its child, and return all of the engine's processes."""
    engine = psutil.Process(engine_pid)
    children = engine.children()
    process = children[0] if target == "child" else engine
    process.send_signal(fault)
    return [engine, *children]


async def wait_until_gone(processes):
    async def none_is_alive():
        return not any(map(alive, processes))

    await eventually(none_is_alive)


def event_data(line):
    return json.loads(line.removeprefix("data: "))


@every_fault
@pytest.mark.parametrize("state", ["awake", "asleep"])
async def test_a_fault_is_noticed_although_no_request_arrives(s, state, target, fault):
    pid = await start(s, "a")
    if state == "asleep":
        await s.controller.admin.sleep("a")
    await wait_until_gone(inject(pid, target, fault))
    failed = await s.until("a", state="failed")
    assert ("hang_timeout" in failed.message) == (fault == signal.SIGSTOP)
    assert await start(s, "a") != pid


@every_fault
async def test_a_request_whose_response_has_not_begun_goes_to_the_next_engine(s, target, fault):
    pid = await start(s, "a")
    processes = inject(pid, target, fault)
    whole, streamed = await asyncio.gather(s.ask("a"), s.ask("a", stream=True))
    assert whole.json()["pid"] != pid
    assert streamed.text.endswith("data: [DONE]\n\n")
    await wait_until_gone(processes)


@every_fault
async def test_a_stream_that_has_begun_ends_with_an_error_even_during_a_drain(s, target, fault):
    request = {"model": "a", "stream": True, "hold": "/never"}
    async with s.http.stream("POST", "/v1/completions", json=request) as response:
        lines = response.aiter_lines()
        pid = event_data(await anext(lines))["pid"]
        preemptor = asyncio.create_task(s.ask("b"))
        await s.until("a", state="draining")
        inject(pid, target, fault)
        *_, last_line = [line async for line in lines if line]
    assert event_data(last_line)["error"]["code"] == "engine_failed"
    assert (await preemptor).status_code == 200


@pytest.mark.parametrize(
    ("target", "fault"), [("child", signal.SIGKILL), ("engine", signal.SIGSTOP)]
)
@pytest.mark.parametrize("transition", ["sleep", "wake"])
async def test_a_fault_in_a_transition_only_delays_its_waiter(
    s, monkeypatch, transition, target, fault
):
    pid = await start(s, "a")
    if transition == "wake":
        await s.controller.admin.sleep("a")
    monkeypatch.setattr(EngineHandle, "switch_timeout_s", 2)
    waiter = asyncio.create_task(s.ask("a" if transition == "wake" else "b"))
    await s.until("a", state="waking" if transition == "wake" else "draining")
    processes = inject(pid, target, fault)
    assert (await waiter).status_code == 200
    await wait_until_gone(processes)


async def test_a_switch_that_is_slower_than_hang_timeout_is_not_taken_for_a_hang(tmp_path):
    async with stack(tmp_path, {"a": instant(hang_timeout=0.4, args="--block-s 1")}) as s:
        await s.ask("a")
        await s.controller.admin.sleep("a")
        assert await s.controller.admin.wake("a") == "hot"


async def test_a_crash_loop_backs_off_and_says_why(s):
    async def crash():
        inject(await start(s, "a"), "engine", signal.SIGKILL)
        await s.until("a", state="failed")

    await crash()
    await crash()
    await start(s, "a")
    # The scheduler's clock stands still, so that the back-off cannot end before the request.
    with patch.object(controller, "time", Mock(monotonic=Mock(return_value=time.monotonic()))):
        await crash()
        response = await s.ask("a")
    assert response.status_code == 503
    assert response.headers["retry-after"] == "2"
    assert "3 engines in a row have died" in response.json()["error"]["message"]
    assert "signal 9" in (await s.controller.admin.status()).models[0].error

    async def is_served():
        return (await s.ask("a")).is_success

    await eventually(is_served)


async def test_a_flood_of_output_is_bounded_and_a_full_disk_stops_nothing(s):
    assert (await s.ask("b", print="x" * 10**5, times=400)).status_code == 200
    current_file = s.directory / f"fma-b-{(await s.engines())['b'].id}.log"
    files = s.directory.glob(f"{current_file.name}*")
    assert 8 * MIB < sum(path.stat().st_size for path in files) < 17 * MIB
    assert len(await s.log("b")) < MIB

    current_file.unlink(missing_ok=True)  # It is missing if it has just been rotated.
    current_file.symlink_to("/dev/full")
    assert (await s.ask("b", print="still here", times=10**4)).status_code == 200
    assert "still here" in await s.log("b")


async def test_secrets_that_an_engine_prints_are_in_no_log_error_or_status(s):
    pid = await start(s, "secretive")
    [route] = (await s.controller.routing.routes(None)).routes["secretive"]
    secrets = ["hf_0123456789", "open-sesame", route.secret]
    await s.ask("secretive", print=f"settings: {secrets}", times=1)
    inject(pid, "engine", signal.SIGKILL)
    await s.until("secretive", state="failed")

    log = await s.log("secretive")
    assert "settings: ['***', '***', '***']" in log
    status = (await s.http.get("/fma/v1/status")).text
    files = [path.read_text() for path in s.directory.glob("fma-secretive-*")]
    command_lines = map(title_of, psutil.Process().children(recursive=True))
    shown = "".join([log, status, *files, *command_lines])
    assert [secret for secret in secrets if secret in shown] == []
