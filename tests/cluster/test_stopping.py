"""Stopping `fma serve` in each way: nothing is lost, and no process is left."""

import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from fma_ray import Client, FmaError
from testkit.processes import (
    FMA,
    LAUNCHER_TITLE,
    alive,
    environment,
    running,
    serving,
    wait_for,
)
from testkit.stack import instant

pytestmark = pytest.mark.slow


CONFIG = {"models": {"a": instant()}}


def ask(server, model, key="", **fields):
    url, body = f"{server.url}/v1/completions", {"model": model, **fields}
    return httpx.post(url, json=body, headers={"x-api-key": key}, timeout=120)


def revoked(server, name):
    with suppress(FmaError), Client(server.url) as admin:  # The controller may be restarting.
        admin.revoke_key(name)
        return True
    return False


def ask_while_the_controller_restarts(server, model, key):
    """Kill the controller amid requests, and return their ids once the next one answers."""

    def send(count):
        return [ask(server, model, key).raise_for_status() for _ in range(count)]

    def controller_answers():
        with suppress(FmaError), Client(server.url) as admin:
            return admin.status()

    responses = send(10)
    server.find("ray::ControllerActor").kill()
    responses += send(10)
    wait_for(controller_answers)
    return [response.headers["x-request-id"] for response in responses]


def test_sigterm_drains_and_the_port_is_free_at_once_for_a_server_that_ctrl_c_stops(tmp_path):
    with (
        serving(tmp_path, CONFIG) as server,
        Client(server.url) as admin,
        httpx.Client() as kept_open,
        ThreadPoolExecutor() as pool,
    ):
        held = pool.submit(ask, server, "a", stream=True, hold=str(tmp_path / "go"))
        wait_for(lambda: any(e.in_flight for e in admin.status().launchers[0].engines))
        tree = server.tree()
        server.process.terminate()
        server.expect("Requests still to finish: 1")
        assert kept_open.get(f"{server.url}/health").status_code == 503
        assert ask(server, "a").json()["error"]["message"] == "This server is stopping."
        (tmp_path / "go").touch()
        assert held.result().text.endswith("data: [DONE]\n\n")
        assert server.process.wait(90) == 0
    assert [process for process in tree if alive(process)] == []
    assert "Traceback" not in server.output

    port = httpx.URL(server.url).port
    with serving(tmp_path, CONFIG, "--port", str(port)) as again, ExitStack() as sockets:
        assert [record.status for record in Client(again.url).requests()] == [503, 200]
        for length in (100, 10**6):  # Ctrl-C does not wait for requests that are half sent.
            sock = sockets.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            sock.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n")
            sock.sendall(b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % length)
            assert sock.recv(12) == b"HTTP/1.1 100"  # The gateway is reading it.
            sock.sendall(b"{")
        tree = again.tree()
        assert again.interrupt() == 0
    assert "Requests still to finish" not in again.output
    assert not list(filter(alive, tree))


def test_sigkill_leaves_no_process_and_loses_no_apply_and_no_key(tmp_path):
    env = environment(FMA_API_KEY="infer-secret", FMA_ADMIN_KEY="admin-secret")
    with serving(tmp_path, CONFIG, env=env) as server:
        assert ask(server, "a").status_code == 401
        assert Client(server.url, "admin-secret").wake("a") == "warm"
        more = {"models": {"a": instant(), "applied": instant()}}
        with pytest.raises(FmaError, match="FMA_ADMIN_KEY"):
            Client(server.url, "infer-secret").apply(more)
        Client(server.url).apply(more)  # With the local admin token.
        command = [FMA, "keys", "create", "team", "--models", "applied", "--url", server.url]
        key = subprocess.check_output(command, env=environment(), text=True).removesuffix("\n")
        tree = list(filter(alive, server.tree()))
        shown = [server.output, *(str((p.cmdline(), p.environ())) for p in tree[1:])]
        home = Path(server.find(LAUNCHER_TITLE).environ()["HOME"])
        assert not re.search("(infer|admin)-secret", "".join(shown))
        server.process.kill()
        wait_for(lambda: not any(map(alive, tree)), 30)  # Ray's agents would take a minute.
        assert not home.exists()

    options = ("--watch", "--host", "0.0.0.0")  # The named key is enough for that.
    with serving(tmp_path, CONFIG, *options, env=environment(FMA_ADMIN_KEY="new")) as resumed:
        assert "Bearer $KEY" in resumed.expect("curl .*")[0]
        assert "Resuming the models of the last `fma apply`" in resumed.output
        assert ask(resumed, "applied").status_code == 401
        assert ask(resumed, "a", key).status_code == 404
        assert ask(resumed, "applied", key).is_success
        sent = ask_while_the_controller_restarts(resumed, "applied", key)
        recorded = Client(resumed.url).requests(model="applied", key="team", limit=1000)
        assert [record.id for record in recorded[1:]] == sent
        wait_for(lambda: revoked(resumed, "team"))
        wait_for(lambda: ask(resumed, "applied", key).status_code == 401)

        # An edit gets the variables of the start, even one that the server has removed since.
        edited = instant(model="${FMA_ADMIN_KEY}")
        resumed.config.write_text(yaml.safe_dump({"models": {"a": instant(), "edited": edited}}))
        resumed.expect(r"\+ edited\n +new\n- applied", 60)


def test_ctrl_c_while_ray_starts_leaves_no_process(tmp_path):
    command = [FMA, "serve", "./never-loaded", "--port", "0"]
    with running(command, tmp_path / "log", environment(), tmp_path) as server:
        wait_for(lambda: len(server.tree()) > 1)
        os.killpg(server.process.pid, signal.SIGINT)
        seen = set()
        wait_for(lambda: seen.update(server.tree()) or server.process.poll() is not None, 120)
        assert (server.process.returncode, list(filter(alive, seen))) == (0, [])
        assert "Traceback" not in server.output
