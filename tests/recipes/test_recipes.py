"""The recipes of docs/recipes.md are run as they stand, and print what the page shows."""

from contextlib import contextmanager, suppress
from itertools import dropwhile, takewhile

import httpx
import pytest
import yaml

from fma_ray import Client, FmaError
from testkit.processes import FMA, ROOT, environment, running, wait_for
from tests.docs.pages import code_blocks, examples
from tests.docs.test_examples import URL_IN_PAGES, assert_shows, run

PAGE = "docs/recipes.md"
CONFIGS = ["recipes/rag.yaml", "recipes/agent.yaml"]


@contextmanager
def followed(config, directory):
    """Serve a config, run the page's commands up to its next server, and yield the server."""
    serve, *rest = dropwhile(lambda each: each.command != f"fma serve {config}", examples(PAGE))
    steps = list(takewhile(lambda each: not each.command.startswith("fma serve"), rest))
    assert steps
    command = [FMA, "serve", config, "--port", "0", "--cpu-devices", "1"]
    with running(command, directory / "serve.log", environment(), ROOT) as server:
        server.expect("Try it")
        assert_shows(serve.output, server.output)
        for step in steps:
            script = step.command.replace(URL_IN_PAGES, server.url)
            output = run(["bash", "-c", script], ROOT, FMA_URL=server.url, COLUMNS="200")
            assert_shows(step.output, output)
        yield server


def shares_and_processes(client):
    """Return what the status says of the models and engines, or None if there is no controller."""
    with suppress(FmaError):
        status = client.status()
        models = [(each.kind, each.state, each.share, each.max_model_len) for each in status.models]
        return models, {engine.pid for launcher in status.launchers for engine in launcher.engines}


def test_the_page_shows_the_configs_as_they_are():
    shown = [yaml.safe_load(block) for block in code_blocks(PAGE, "yaml")]
    assert shown == [yaml.safe_load((ROOT / config).read_text()) for config in CONFIGS]


@pytest.mark.slow
def test_rag_with_langchain_starts_each_model_once_and_never_switches(tmp_path):
    with followed("recipes/rag.yaml", tmp_path) as server, Client(server.url) as client:
        events = [(event.kind, event.model) for event in client.events()]
        assert events == [("start", "embedder"), ("start", "reranker"), ("start", "chat")]
        listed = httpx.get(f"{server.url}/v1/models").json()["data"]
        assert [(each["kind"], each["state"], each["max_model_len"]) for each in listed] == [
            ("generate", "awake", 8192),
            ("embed", "awake", 512),
            ("rerank", "awake", 512),
        ]

        # A new controller makes the same plan, and so leaves the engines as they are.
        before = shares_and_processes(client)
        server.find("ray::ControllerActor").kill()
        wait_for(lambda: shares_and_processes(client) == before)
        run(["python", "recipes/rag.py", "Who is the captain?"], ROOT, FMA_URL=server.url)
        assert (shares_and_processes(client), client.events()) == (before, [])


@pytest.mark.slow
def test_an_agent_calls_its_tool_on_vllm(tmp_path):
    with followed("recipes/agent.yaml", tmp_path) as server, Client(server.url) as client:
        assert [model.engine for model in client.status().models] == ["vllm"]
