"""A model's `command` runs behind the gate, and whatever its server does, it leaves nothing behind.

The server is a double that shows what it was sent, and that fails on demand.
"""

import asyncio
import re
import signal
import sys

import psutil
import pytest

from fma_ray import FmaError
from fma_ray.engines.command import child, model_names, port
from fma_ray.launcher import health
from testkit.deadlines import HELD_S, hold_deadline
from testkit.doubles.command_server import command
from testkit.processes import alive, environment, running, wait_for
from testkit.stack import ADMIN, eventually, stack
from testkit.streams import open_stream

pytestmark = pytest.mark.slow

LAUNCHER_PROGRAM = """
import asyncio, pathlib, sys
from testkit.doubles.command_server import command
from testkit.stack import stack

async def main():
    async with stack(pathlib.Path(sys.argv[1]), {"a": {"command": command(sys.argv[2])}}) as s:
        print("pids", *(await s.ask("a")).json()["pids"], "end", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


def server(flags="", **fields):
    return {"command": command(flags), **fields}


async def processes_of(s, model):
    """Return the model's server, followed by its daemons."""
    return [psutil.Process(pid) for pid in (await s.ask(model)).json()["pids"]]


async def until_logged(s, model, text):
    async def is_logged():
        return text in await s.log(model)

    await eventually(is_logged)


async def test_a_server_gets_its_settings_and_requests_under_the_name_that_it_knows(tmp_path):
    weights = tmp_path / "my weights; $(touch pwned).bin"
    weights.touch()
    model = server(
        "--weights ${MODEL} --api-key sk-of-the-server --health /ready",
        model=f"./{weights.name}",
        args=["--text", "$${PORT}", "~/cache"],
        health="/ready",
        use_model_name="upstream",
        env={"GREETING": "hello"},
        aliases=["other"],
        presets={"exact": {"temperature": 0}},
    )
    keys = {"FMA_API_KEY": "key-of-the-gateway"}
    async with stack(tmp_path, {"a": model}, keys=keys, env=keys | {"HOME": "/home/me"}) as s:
        s.http.headers.update(ADMIN)
        seen = (await s.ask("other", prompt="é")).json()
        assert seen["model"] == "a"
        assert seen["request"] == {"model": "upstream", "prompt": "é"}
        assert seen["argv"][2:4] == ["--weights", str(weights)]
        assert seen["argv"][-3:] == ["--text", "${PORT}", "/home/me/cache"]
        assert seen["env"]["GREETING"] == "hello"
        assert "FMA_API_KEY" not in seen["env"]
        assert seen["headers"]["authorization"] == "Bearer sk-of-the-server"
        assert not [name for name in seen["headers"] if name.startswith("x-fma-")]
        assert (await s.ask("exact")).json()["request"] == {"model": "upstream", "temperature": 0}
        assert (await s.ask("a", status=418)).status_code == 418

        upload = await s.http.post(
            "/v1/audio/transcriptions", data={"model": "a"}, files={"file": b"sound"}
        )
        assert 'name="model"\r\n\r\nupstream\r\n' in upload.json()["request"]["form"]

        log = await s.log("a")
        assert "--api-key ***" in log
        assert "sk-of-the-server" not in log  # The server has printed its arguments.
    assert not (tmp_path / "pwned").exists()


async def test_servers_are_stopped_to_make_room_unless_their_shares_fit(tmp_path):
    halves = {name: server(gpu=0.5, env={"NAME": name}) for name in "bc"}
    async with stack(tmp_path, {"a": server("--daemon"), **halves}) as s:
        first = await processes_of(s, "a")
        assert len(first) == 2
        beside = [*await processes_of(s, "b"), *await processes_of(s, "c")]
        assert not any(map(alive, first))
        assert "The daemon got SIGTERM." in await s.log("a")
        assert all(map(alive, beside))
        assert await s.states() == {"a": "stopped", "b": "awake", "c": "awake"}
        assert (await s.ask("c")).json()["env"]["NAME"] == "c"
        assert (await s.ask("a")).headers["x-fma-start"] == "warm"


async def test_a_switch_waits_for_a_stream_and_a_disconnect_reaches_the_server(tmp_path):
    async with stack(tmp_path, {"a": server(), "b": server(max_wait=0)}) as s:
        whole = asyncio.create_task(s.ask("a", do="wait", id=1))
        await until_logged(s, "a", "Request 1 has begun.")
        whole.cancel()
        await until_logged(s, "a", "Request 1 was cancelled.")

        async with open_stream(s.http, "a", do="wait", id=2) as stream:
            assert stream.events == [{"model": "a"}]
            other = asyncio.create_task(s.ask("b"))
            await s.until("a", state="draining", in_flight=1)
            assert not other.done()
        assert (await other).status_code == 200


async def test_a_server_that_does_not_start_gives_the_cause_and_holds_no_device(
    tmp_path, monkeypatch
):
    pass_deadline = hold_deadline(monkeypatch)
    causes = {
        "exits": (server("--exit 3"), "its server exited with code 3 before it was healthy"),
        "forks": (server("--daemon --exit 0"), "has to keep running in the foreground"),
        "absent": ({"command": "no-such-server ${PORT}"}, "program no-such-server was not found"),
        "unhealthy": (
            server("--health-status 503", start_timeout=HELD_S),
            "its server is not healthy: GET /health answers with HTTP 503",
        ),
        "exposed": (server("--bind 0.0.0.0"), "its server listens on all interfaces"),
    }
    models = {name: model for name, (model, _) in causes.items()}
    async with stack(tmp_path, {"good": server("--health /x", health="none"), **models}) as s:
        assert (await s.ask("good")).status_code == 200
        for name, (_, cause) in causes.items():
            response = asyncio.create_task(s.ask(name))
            if name == "unhealthy":
                await until_logged(s, name, "answers with HTTP 503")
                pass_deadline()
            error = (await response).json()["error"]
            assert error["code"] == "engine_start_failed"
            assert cause in error["message"]
            pids = re.findall(r"Process (\d+)", await s.log(name))
            assert pids or name == "absent"
            assert not any(psutil.pid_exists(int(pid)) for pid in pids)
        assert (await s.ask("good")).status_code == 200


def test_a_server_without_the_default_health_route_is_given_up_early(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "_WRONG_ROUTE_S", 0)
    reserved = port.reserve()
    argv = command("--health /other").replace("${PORT}", str(reserved.number)).split()
    with (
        reserved.lock,
        running(argv, tmp_path / "server.log", environment()),
        pytest.raises(FmaError, match=r"HTTP 404\. Set the model's `health`"),
    ):
        child._wait_until_healthy(child.ServerCommand(argv=argv, model_name="a"), reserved.number)


@pytest.mark.parametrize("chunk_bytes", [1, 7, 1000])
def test_only_the_models_name_changes_in_a_stream_however_it_is_split(chunk_bytes):
    stream = (
        b": ping\r\n\r\n"
        b'data: {"model":"NAME","text":"\\"model\\":\\"x\\" \xc3\xa9","p":1.10}\r\n\r\n'
        b'event: message_start\ndata:{"message":{"model":"NAME"}}\n\n'
        b'data: {"model": broken\n\ndata: [DONE]'
    )
    sent = stream.replace(b"NAME", b"/models/weights.bin")
    renamer = model_names.EventRenamer("a")
    chunks = [sent[start : start + chunk_bytes] for start in range(0, len(sent), chunk_bytes)]
    assert b"".join(map(renamer.feed, chunks)) + renamer.rest == stream.replace(b"NAME", b"a")


async def test_a_server_that_fails_while_it_serves_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_CHECK_INTERVAL_S", 0.2)
    async with stack(tmp_path, {"a": server("--daemon")}) as s:
        first = await processes_of(s, "a")
        dropped = await s.ask("a", do="drop")
        assert dropped.status_code == 502
        assert "The server of model 'a' dropped the connection." in dropped.text
        async with open_stream(s.http, "a", do="drop") as stream:
            assert await stream.end() == "engine_failed"
        assert all(map(alive, first))

        crashed = await s.ask("a", do="crash")
        assert crashed.status_code == 502
        assert "crashed on this request" in crashed.text
        second = await processes_of(s, "a")
        assert not any(map(alive, first))
        assert "The server has ended: it exited with code 7." in await s.log("a")

        # Only this step has a limit so short that a server on a busy machine could miss it.
        (await s.apply({"a": server("--daemon", hang_timeout=1)})).raise_for_status()
        await s.ask("a", do="hang")
        await until_logged(s, "a", "did not answer for 1.0 s (hang_timeout)")
        assert not any(map(alive, second))
        (await s.apply({"a": server("--daemon")})).raise_for_status()
        assert (await s.ask("a")).status_code == 200


async def test_a_server_that_ignores_sigterm_is_killed_before_the_next_one_starts(tmp_path):
    async with stack(tmp_path, {"a": server("--ignore-sigterm"), "b": server()}) as s:
        [stubborn] = await processes_of(s, "a")
        assert (await s.ask("b")).status_code == 200
        assert not alive(stubborn)
        assert "still running 3 s after SIGTERM. Sending SIGKILL." in await s.log("a")


async def test_an_apply_finds_a_missing_program_and_keeps_a_server_that_works(tmp_path):
    async with stack(tmp_path, {"a": server()}) as s:
        before = await processes_of(s, "a")
        refused = await s.apply({"a": server(), "b": {"command": "no-such-server ${PORT}"}})
        assert "b: no-such-server is not a program on any launcher's node." in refused.text
        assert await processes_of(s, "a") == before

        failed = await s.apply({"a": server("--exit 3 --api-key sk-of-the-server")})
        assert "exited with code 3" in failed.text
        assert "sk-of-the-server" not in failed.text
        assert "--exit" not in (await s.ask("a")).json()["argv"]

        assert (await s.apply({"a": server("--new")})).status_code == 200
        assert "--new" in (await s.ask("a")).json()["argv"]


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_a_server_does_not_outlive_a_killed_launcher(tmp_path, with_supervisor):
    # A daemon is beyond reach once both the launcher and the supervisor are gone.
    flags = "" if with_supervisor else "--daemon"
    program = [sys.executable, "-c", LAUNCHER_PROGRAM, tmp_path, flags]
    with running(program, tmp_path / "launcher.log", environment()) as launcher:
        pids = launcher.expect(r"pids (.*) end")[1].split()
        processes = [psutil.Process(int(pid)) for pid in pids]
        supervisor = processes[0].parent().parent()
        if with_supervisor:
            launcher.process.send_signal(signal.SIGSTOP)
            supervisor.kill()
        launcher.process.kill()
        wait_for(lambda: not any(map(alive, processes)))
