"""One `fma serve` on a Ray of its own, used as a newcomer would use it."""

import asyncio
import json
import os
import re
import resource
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import takewhile
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from fma_ray import Client, ports
from testkit.load import Connection, post
from testkit.processes import (
    FMA,
    LAUNCHER_TITLE,
    ROOT,
    SMOL,
    environment,
    serving,
    title_of,
    wait_for,
)
from testkit.stack import instant

pytestmark = pytest.mark.slow


def without_sampling(checkpoint, directory):
    """Link a checkpoint into `directory`, with defaults that always choose the likeliest token."""
    directory.mkdir()
    for file in Path(checkpoint).iterdir():
        (directory / file.name).symlink_to(file)
    defaults = directory / "generation_config.json"
    greedy = json.loads(defaults.read_text()) | {"do_sample": True, "top_k": 1}
    defaults.unlink()
    defaults.write_text(json.dumps(greedy))
    return str(directory)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_directory):
    directory = tmp_path_factory.mktemp("local")
    smol = without_sampling(model_directory(SMOL), directory / "smol")  # For the banner's request.
    models = {
        "smol": {"model": smol, "gpu": 1, "preload": True, "priority": 1},
        "gpt2": {"model": model_directory("distilbert/distilgpt2"), "gpu": 1, "max_wait": "2s"},
        "a": instant(),
        "[bold]b": instant(),
        "broken": instant(args="--crash-in start"),
    }
    guard = ROOT / "testkit/doubles/netguard"
    env = environment(PYTHONPATH=f"{guard}:{ROOT}", NETGUARD_LOG=str(directory / "network.log"))
    with serving(directory, {"models": models}, "--cpu-devices", "1", env=env) as program:
        yield program


@pytest.fixture
def admin(server):
    with Client(server.url) as admin:
        yield admin


@pytest.fixture
def fma(server):
    def run(*words, code=0):
        env = environment(FMA_URL=server.url, COLUMNS="200")
        done = subprocess.run([FMA, *words], env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    return run


def ask(server, model, timeout=120, **fields):
    body = {"model": model, **fields}
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=timeout)


def open_request(server, model, **fields):
    """Send a request and read no answer. Its client leaves when the block ends."""
    connection = HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps({"model": model, **fields}))
    return closing(connection)


def waiting(admin):
    return sum(model.waiting for model in admin.status().models)


def in_flight(admin):
    return sum(e.in_flight or 0 for e in admin.status().launchers[0].engines)


def test_start_up_ends_with_the_urls_and_a_request_that_works(server):
    # The model may have started before the gateway first answers.
    assert re.search("smol: (starting|asleep)", server.output.partition("Serving")[0])
    assert httpx.get(server.expect(r"Ray dashboard +(\S+)")[1], timeout=60).status_code == 200
    command = server.expect(r"(?s)(curl .*?)\n\n")[1]
    response = json.loads(subprocess.check_output(command, shell=True))
    assert response["choices"][0]["message"]["content"]


def test_the_openai_client_talks_to_two_real_models_on_one_device(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    question = [{"role": "user", "content": "What is the capital of France?"}]

    def chat():
        options = {"model": "smol", "messages": question, "temperature": 0, "stream": True}
        stream = client.chat.completions.create(**options, max_tokens=10)
        text = "".join(chunk.choices[0].delta.content for chunk in stream)
        return stream.response.headers["x-fma-start"], text

    _, text = chat()
    assert "Paris" in text
    assert client.completions.create(model="gpt2", prompt="Hello", temperature=0).choices[0].text
    assert chat() == ("hot", text)
    assert "gpt2" in [model.id for model in client.models.list()]
    with pytest.raises(openai.NotFoundError, match="Did you mean smol"):
        client.completions.create(model="smoll", prompt="Hello")


def test_a_lone_request_is_served_within_its_bound_while_another_model_is_flooded(server, admin):
    admin.wake("gpt2")
    admin.wake("smol")
    served = threading.Event()

    def flood():
        statuses = []
        while not served.is_set():
            statuses.append(ask(server, "smol", prompt="Once", max_tokens=8).status_code)
        return statuses

    # This request keeps smol from being idle, even if all the other clients stall at once.
    endless = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}
    with open_request(server, "smol", **endless), ThreadPoolExecutor(6) as pool:
        floods = [pool.submit(flood) for _ in range(6)]
        try:
            wait_for(lambda: in_flight(admin) == 7)
            before, asked_at = admin.events()[-1].number, time.time()
            lone = ask(server, "gpt2", prompt="Hello", max_tokens=1)
        finally:
            served.set()
    assert (lone.status_code, lone.headers["x-fma-start"]) == (200, "hot")
    assert {status for each in floods for status in each.result()} == {200}
    # The bound is max_wait and one switch: before gpt2 woke, smol did nothing but give way.
    events = admin.events(after=before)
    giving_way = list(takewhile(lambda event: event.model == "smol", events))
    assert giving_way[0].reason == "gpt2 has waited its max_wait"
    assert giving_way[0].time >= asked_at + 2
    assert {"sleep"} <= {event.kind for event in giving_way} <= {"drain", "sleep", "pause"}
    wake = events[len(giving_way)]
    assert (wake.kind, wake.model) == ("wake", "gpt2")


def test_apply_shows_the_difference_and_outlives_the_controller(server, fma, tmp_path):
    original = server.config
    config = yaml.safe_load(original.read_text())
    config["models"] |= {"new": instant(), "a": instant(priority=-1)}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    shown = "~ a (its engines keep running)\n    priority: 0 -> -1\n+ new\n    none\n"
    assert fma("apply", tmp_path / "c.yaml", "--dry-run").startswith(f"{shown}Dry run")
    assert ask(server, "new").status_code == 404
    assert fma("apply", tmp_path / "c.yaml") == f"{shown}Applied 2 changes.\n"
    pid = ask(server, "new").json()["pid"]
    assert re.search(r"start +new \(.*\): 1 request waits", fma("events", "new"))
    server.find("ray::ControllerActor").kill()
    ask(server, "a")
    assert ask(server, "new").json()["pid"] == pid
    wait_for(lambda: "differs from what is served: it changes a; removes new" in fma("status"))
    config["models"]["new"]["args"] = "--crash-in start"
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    assert "injected fault in start" in fma("apply", tmp_path / "c.yaml", code=1)
    assert ask(server, "new").json()["pid"] == pid
    assert "- new" in fma("apply", original)
    assert "differs" not in fma("status")
    assert ask(server, "new").status_code == 404


def test_wake_status_sleep_logs_and_stop_print_what_happened(fma, admin):
    admin.stop("[bold]b")
    assert "[bold]b is awake (warm" in fma("wake", "[bold]b")
    assert re.search(r"\[bold\]b +awake +CPU slot 0", fma("status"))
    [launcher] = json.loads(fma("status", "--json"))["launchers"]
    [engine] = [engine for engine in launcher["engines"] if engine["model"] == "[bold]b"]
    assert (engine["state"], engine["in_flight"]) == ("awake", 0)
    assert launcher.keys() >= {"id", "node", "devices"}
    assert fma("sleep", "[bold]b") == "[bold]b is asleep.\n"
    assert "instant engine for [bold]b" in fma("logs", "[bold]b")
    assert fma("stop", "[bold]b") == "[bold]b is stopped.\n"
    assert not psutil.pid_exists(engine["pid"])
    assert "injected fault in start" in fma("wake", "broken", code=1)
    assert "injected fault in start" in fma("status")
    assert "Did you mean smol?" in fma("sleep", "smal", code=1)


def test_clients_that_leave_give_up_their_count_and_their_place(server, admin):
    admin.wake("gpt2")
    admin.wake("a")

    def last_events():
        return [event.kind for event in admin.events("a")][-2:]

    with open_request(server, "a", stream=True, hold="/never"):
        wait_for(lambda: in_flight(admin) == 1)
        with open_request(server, "gpt2"):
            wait_for(lambda: last_events()[-1] == "drain")
            assert waiting(admin) == 1
        wait_for(lambda: waiting(admin) == 0)
        wait_for(lambda: last_events() == ["drain", "reopen"])
    wait_for(lambda: in_flight(admin) == 0)


async def test_more_waiters_than_any_of_rays_hidden_caps(server, admin, tmp_path):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    holder, *waiters = [await Connection.open(server.url) for _ in range(1101)]
    hold = post("/v1/completions", {"model": "a", "hold": str(tmp_path / "go")})
    held = asyncio.create_task(holder.send(hold))
    await asyncio.to_thread(wait_for, lambda: in_flight(admin) == 1)
    request = post("/v1/completions", {"model": "[bold]b"})
    answers = asyncio.gather(held, *(waiter.send(request) for waiter in waiters))
    await asyncio.to_thread(wait_for, lambda: waiting(admin) == len(waiters))
    (tmp_path / "go").touch()
    await answers
    assert len({json.loads(waiter.body)["pid"] for waiter in waiters}) == 1
    for connection in (holder, *waiters):
        connection.close()


def test_an_awake_model_is_served_while_both_actors_are_frozen(server):
    ask(server, "a")
    actors = [server.find(title) for title in ("ray::ControllerActor", LAUNCHER_TITLE)]
    ask(server, "a")
    try:
        for actor in actors:
            actor.suspend()
        assert ask(server, "a", timeout=10).headers["x-fma-start"] == "awake"
    finally:
        for actor in actors:
            actor.resume()


def test_it_listens_on_loopback_and_calls_nobody(server):
    tree, sockets = server.tree(), []
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    addresses = {c.laddr.ip for c in sockets} | {c.raddr.ip for c in sockets if c.raddr}
    assert all(ports.is_loopback(address.removeprefix("::ffff:")) for address in addresses)
    log = server.log.with_name("network.log").read_text()
    [dashboard] = [p for p in tree if "/dashboard.py " in title_of(p)]
    assert f"watching {dashboard.pid}\n" in log
    assert "blocked" not in log


def test_engines_have_the_users_home(server):
    env = ask(server, "a", echo=True).json()["env"]
    assert env["HOME"] == os.environ["HOME"]
    assert env.get("OMP_NUM_THREADS") == os.environ.get("OMP_NUM_THREADS")


def test_a_port_in_use_is_one_clear_line(server, fma):
    port = httpx.URL(server.url).port
    said = fma("serve", "some/model", "--port", str(port), code=1)
    assert said == f"Port {port} is already in use on 127.0.0.1. Choose another with --port.\n"
