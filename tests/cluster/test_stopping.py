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
import psutil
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
    title_of,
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


def test_three_servers_in_a_row_are_stopped_by_sigterm_sigkill_and_ctrl_c(tmp_path):
    """Each server also shows what the one before has left behind."""
    with serving(tmp_path, CONFIG) as first:
        check_that_sigterm_drains(first, tmp_path / "finish")

    same_port = ("--port", str(httpx.URL(first.url).port))  # It is free at once.
    env = environment(FMA_API_KEY="infer-secret", FMA_ADMIN_KEY="admin-secret")
    with serving(tmp_path, CONFIG, *same_port, env=env) as second:
        assert [record.status for record in Client(second.url).requests()] == [503, 200]
        key = apply_and_create_a_key(second)
        check_that_sigkill_leaves_nothing(second)

    options = ("--watch", "--host", "0.0.0.0")  # The named key is enough for that.
    with serving(tmp_path, CONFIG, *options, env=environment(FMA_ADMIN_KEY="new")) as third:
        check_that_the_apply_and_the_key_are_resumed(third, key)
        check_that_an_edit_gets_a_variable_that_the_server_has_removed(third)
        check_that_ctrl_c_does_not_wait_for_half_sent_requests(third)


def check_that_sigterm_drains(server, finish):
    with (
        Client(server.url) as admin,
        httpx.Client(timeout=60) as kept_open,
        ThreadPoolExecutor() as pool,
    ):
        held = pool.submit(ask, server, "a", stream=True, hold=str(finish))
        wait_for(lambda: any(e.in_flight for e in admin.status().launchers[0].engines))
        tree = server.tree()
        server.process.terminate()
        server.expect("Requests still to finish: 1")
        assert kept_open.get(f"{server.url}/health").status_code == 503
        assert ask(server, "a").json()["error"]["message"] == "This server is stopping."
        finish.touch()
        assert held.result().text.endswith("data: [DONE]\n\n")
        assert server.process.wait(90) == 0
    assert [process for process in tree if alive(process)] == []
    assert "Traceback" not in server.output


def apply_and_create_a_key(server):
    assert ask(server, "a").status_code == 401
    assert Client(server.url, "admin-secret").wake("a") == "warm"
    more = {"models": {"a": instant(), "applied": instant()}}
    with pytest.raises(FmaError, match="FMA_ADMIN_KEY"):
        Client(server.url, "infer-secret").apply(more)
    Client(server.url).apply(more)  # With the local admin token.
    command = [FMA, "keys", "create", "team", "--models", "applied", "--url", server.url]
    key = subprocess.check_output(command, env=environment(), text=True).removesuffix("\n")
    shown = server.output
    for process in server.tree()[1:]:
        with suppress(psutil.NoSuchProcess):
            shown += str((process.cmdline(), process.environ()))
    assert not re.search("(infer|admin)-secret", shown)
    return key


def check_that_sigkill_leaves_nothing(server):
    tree, home = server.tree(), Path(server.find(LAUNCHER_TITLE).environ()["HOME"])
    server.process.kill()
    wait_for(lambda: not any(map(alive, tree)), 30)  # Ray's agents would take a minute.
    assert not home.exists()


def check_that_the_apply_and_the_key_are_resumed(server, key):
    def recorded():
        with Client(server.url) as admin:
            return [record.id for record in admin.requests(model="applied", key="team", limit=1000)]

    assert "Bearer $KEY" in server.expect("curl .*")[0]
    assert "Resuming the models of the last `fma apply`" in server.output
    assert ask(server, "applied").status_code == 401
    assert ask(server, "a", key).status_code == 404
    assert ask(server, "applied", key).is_success
    sent = ask_while_the_controller_restarts(server, "applied", key)
    wait_for(lambda: sent[-1] in recorded())  # The gateway has to find the new controller.
    assert recorded()[1:] == sent
    wait_for(lambda: revoked(server, "team"))
    wait_for(lambda: ask(server, "applied", key).status_code == 401)


def check_that_an_edit_gets_a_variable_that_the_server_has_removed(server):
    edited = instant(model="${FMA_ADMIN_KEY}")
    server.config.write_text(yaml.safe_dump({"models": {"a": instant(), "edited": edited}}))
    server.expect(r"\+ edited\n +new\n- applied", 60)


def check_that_ctrl_c_does_not_wait_for_half_sent_requests(server):
    address = ("127.0.0.1", httpx.URL(server.url).port)
    with ExitStack() as sockets:
        for length in (100, 10**6):
            sock = sockets.enter_context(socket.create_connection(address, timeout=60))
            sock.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: new\r\n")
            sock.sendall(b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % length)
            assert sock.recv(12) == b"HTTP/1.1 100"  # The gateway is reading it.
            sock.sendall(b"{")
        tree = server.tree()
        assert server.interrupt() == 0
    assert "Requests still to finish" not in server.output
    assert not list(filter(alive, tree))


def test_ctrl_c_while_ray_starts_leaves_no_process(tmp_path):
    command = [FMA, "serve", "./never-loaded", "--port", "0"]
    with running(command, tmp_path / "log", environment(), tmp_path) as server:
        wait_for(lambda: any("/gcs_server " in title_of(process) for process in server.tree()))
        os.killpg(server.process.pid, signal.SIGINT)
        seen = set()
        wait_for(lambda: seen.update(server.tree()) or server.process.poll() is not None, 120)
        assert (server.process.returncode, list(filter(alive, seen))) == (0, [])
        assert "Traceback" not in server.output
