"""The recipes of docs/recipes.md are run as they stand, and print what the page shows."""

import asyncio
import shutil
from contextlib import suppress
from itertools import dropwhile, takewhile

import httpx
import pytest
import yaml

from fma_ray import Client, FmaError
from fma_ray.config import load
from testkit.processes import FMA, ROOT, environment, running, wait_for
from testkit.stack import stack
from testkit.timing import long_timeouts  # noqa: F401
from tests.docs.pages import code_blocks, examples
from tests.docs.test_examples import URL_IN_PAGES, assert_shows, run
from tests.engines.vllm_engine import ONE_THREAD

PAGE = "docs/recipes.md"
CONFIGS = ["recipes/rag.yaml", "recipes/agent.yaml"]


def examples_of(config):
    """Return the page's command that serves a config, and those up to its next server."""
    serve, *rest = dropwhile(lambda each: each.command != f"fma serve {config}", examples(PAGE))
    steps = list(takewhile(lambda each: not each.command.startswith("fma serve"), rest))
    assert steps
    return serve, steps


def follow(step, url):
    script = step.command.replace(URL_IN_PAGES, url)
    assert_shows(step.output, run(["bash", "-c", script], ROOT, FMA_URL=url, COLUMNS="200"))


def shares_and_processes(client):
    """Return what the status says of the models and engines, or None while it is incomplete."""
    with suppress(FmaError):
        status = client.status()
        models = [(each.kind, each.state, each.share, each.max_model_len) for each in status.models]
        engines = [engine for launcher in status.launchers for engine in launcher.engines]
        if all(engine.pid for engine in engines):
            return models, {engine.pid for engine in engines}
    return None


def test_the_page_shows_the_configs_as_they_are():
    shown = [yaml.safe_load(block) for block in code_blocks(PAGE, "yaml")]
    assert shown == [yaml.safe_load((ROOT / config).read_text()) for config in CONFIGS]


@pytest.mark.slow
def test_rag_with_langchain_starts_each_model_once_and_never_switches(tmp_path):
    serve, steps = examples_of("recipes/rag.yaml")
    command = [FMA, "serve", "recipes/rag.yaml", "--port", "0", "--cpu-devices", "1"]
    with (
        running(command, tmp_path / "serve.log", environment(**ONE_THREAD), ROOT) as server,
        Client(server.url) as client,
    ):
        server.expect("Try it")
        assert_shows(serve.output, server.output)
        for step in steps:
            follow(step, server.url)
        events = [(event.kind, event.model) for event in client.events()]
        assert events == [("start", "embedder"), ("start", "reranker"), ("start", "chat")]
        listed = httpx.get(f"{server.url}/v1/models").json()["data"]
        assert [(each["kind"], each["state"], each["max_model_len"]) for each in listed] == [
            ("generate", "awake", 8192),
            ("embed", "awake", 512),
            ("rerank", "awake", 512),
        ]

        # A new controller makes the same plan, and so leaves the engines as they are.
        before = wait_for(lambda: shares_and_processes(client))
        server.find("ray::ControllerActor").kill()
        wait_for(lambda: shares_and_processes(client) == before)
        for path, fields in [
            ("embeddings", {"model": "embedder", "input": "Hi"}),
            ("rerank", {"model": "reranker", "query": "Hi", "documents": ["Hi"]}),
            ("completions", {"model": "chat", "prompt": "Hi", "max_tokens": 1}),
        ]:
            httpx.post(f"{server.url}/v1/{path}", json=fields, timeout=120).raise_for_status()
        assert wait_for(lambda: shares_and_processes(client)) == before
        assert client.events() == []


@pytest.mark.slow
async def test_an_agent_calls_its_tool_on_vllm(tmp_path):
    _, steps = examples_of("recipes/agent.yaml")
    # The config's paths start from its directory, in which the stack also writes its logs.
    directory = shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    (tmp_path / ".venv-vllm").symlink_to(ROOT / ".venv-vllm")
    async with stack(directory, env=ONE_THREAD, **load(directory / "agent.yaml").model_dump()) as s:
        for step in steps:
            await asyncio.to_thread(follow, step, str(s.http.base_url))
        assert [model.engine for model in (await s.controller.admin.status()).models] == ["vllm"]
