"""GGUF models are served by the real llama-server, with no setting but their name."""

import asyncio
import json
import subprocess
from functools import partial

import httpx
import pytest

from fma_ray.engines.command.driver import EXITED_PREFIX
from fma_ray.engines.driver_registry import LLAMA_CPP
from fma_ray.engines.llama_cpp import flags
from testkit import gguf_models
from testkit.doubles.hub import model_hub
from testkit.metrics import scrape, total
from testkit.processes import LLAMA_SERVER, unused_port, wait_for
from testkit.stack import eventually, stack
from tests.engines.llama_servers import llama_servers

pytestmark = pytest.mark.slow

QUESTION = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "temperature": 0}


async def chat(server, model, **fields):
    return await server.http.post(
        "/v1/chat/completions", json={"model": model, **QUESTION, **fields}
    )


async def answer(server, model):
    response = await chat(server, model)
    assert response.status_code == 200, response.text
    assert response.json()["model"] == model
    return response.json()["choices"][0]["message"]["content"]


async def described(server):
    return {entry["id"]: entry for entry in (await server.http.get("/v1/models")).json()["data"]}


async def test_a_chat_model_an_embedder_and_a_reranker_are_awake_together(tmp_path, monkeypatch):
    for module in ("launcher.engine_load", "controller.observability.scraper"):
        monkeypatch.setattr(f"fma_ray.{module}.LOAD_TIMEOUT_S", 60)
    models = {
        "chat": str(gguf_models.make_chat(tmp_path / "chat.gguf")),
        "embed": str(gguf_models.make_embedder(tmp_path / "embed.gguf", context=1024)),
        "rerank": str(gguf_models.make_reranker(tmp_path / "rerank.gguf")),
    }
    async with stack(tmp_path, models) as server:

        async def embed(text):
            return await server.http.post("/v1/embeddings", json={"model": "embed", "input": text})

        text = await answer(server, "chat")
        stream = (await chat(server, "chat", stream=True)).text
        events = [json.loads(line[6:]) for line in stream.splitlines() if line[:7] == "data: {"]
        assert "".join(e["choices"][0]["delta"].get("content") or "" for e in events) == text

        async def respond(**fields):
            body = {"model": "chat", "input": "Hi", "max_output_tokens": 4, "temperature": 0}
            body |= fields
            return (await server.http.post("/v1/responses", json=body)).raise_for_status().json()

        earlier = f"/v1/responses/{(await respond(background=True))['id']}"
        assert "response.completed" in (await server.http.get(f"{earlier}?stream=true")).text
        first = (await server.http.get(earlier)).json()
        second = await respond(previous_response_id=first["id"])
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]

        # This has more tokens than llama-server takes by default.
        [vector] = (await embed("a " * 700)).json()["data"]
        assert len(vector["embedding"]) == gguf_models.WIDTH
        too_long = await embed("a " * 1100)
        assert too_long.status_code == 400
        assert too_long.json()["error"]["code"] == "context_length_exceeded"

        for path in ("/v1/rerank", "/v2/rerank"):
            fields = {"model": "rerank", "query": "a", "documents": ["b", "c d"]}
            first, second = (await server.http.post(path, json=fields)).json()["results"]
            assert first["relevance_score"] > second["relevance_score"]

        samples = await scrape(server)
        for name in ("fma_engine_running_requests", "fma_engine_waiting_requests"):
            assert total(samples, name, model="chat") == 0

        assert (await chat(server, "embed")).status_code == 400
        entries = (await described(server)).values()
        assert [(e["kind"], e["state"], e["max_model_len"]) for e in entries] == [
            ("generate", "awake", 512),
            ("embed", "awake", 1024),
            ("rerank", "awake", 512),
        ]


async def test_models_that_take_turns_are_stopped_and_started(tmp_path):
    files = {
        "a": gguf_models.make_chat(tmp_path / "a.gguf", seed=1),
        "b": tmp_path / "b-00002-of-00003.gguf",  # Any part stands for the model.
    }
    gguf_models.make_chat(tmp_path / "b.gguf", seed=2, parts=3)
    models = {name: {"model": str(file), "gpu": 1} for name, file in files.items()}
    async with stack(tmp_path, models) as server:
        a, b, *again = [await answer(server, name) for name in "abababa"]
        assert a != b
        assert again == [a, b, a, b, a]
        [process] = llama_servers()
        port = flags.value(process.cmdline(), ("--port",))
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", verify=False) as direct:
            assert (await direct.post("/v1/chat/completions", json=QUESTION)).status_code == 401
        process.kill()
        assert await answer(server, "a") == a
    assert llama_servers() == []


async def test_a_context_that_does_not_fit_is_lowered_unless_the_flags_set_it(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("fma_ray.capacity.needs._CPU_CACHE_FRACTION", 0)
    monkeypatch.setattr("fma_ray.capacity.needs._CPU_CACHE_FLOOR_BYTES", 2**20)
    file = str(gguf_models.make_chat(tmp_path / "m.gguf", context=8192))
    models = {"lowered": file, "set": {"model": file, "args": ["-c", "4096"]}}
    async with stack(tmp_path, models) as server:
        long = {"messages": [{"role": "user", "content": "x" * 3000}]}
        assert (await chat(server, "lowered", **long)).status_code == 400
        assert (await chat(server, "set", **long)).status_code == 200
        assert [e["max_model_len"] for e in (await described(server)).values()] == [2048, 4096]


async def test_a_hub_name_downloads_one_quantization_and_serves_it_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("fma_ray.controller.apply.preflight.INSPECT_TIMEOUT_S", 60)
    source, cache = tmp_path / "repository", tmp_path / "cache"
    gguf_models.make_chat(source / "m-Q4_K_M.gguf", seed=1)
    gguf_models.make_chat(source / "m-F16.gguf", seed=2)
    local = gguf_models.make_chat(source / "m-Q8_0.gguf", seed=3, parts=2)
    async with model_hub(cache) as hub:
        commit = hub.push_directory("org/m-GGUF", source)
        models = {
            "default": "org/m-GGUF",
            "tagged": {"model": "org/m-GGUF:Q8_0", "args": ["--revision", commit]},
            "local": str(local),
        }
        async with stack(tmp_path, models, env=hub.env) as server:

            async def have_kinds():
                return all(entry["kind"] for entry in (await described(server)).values())

            await eventually(have_kinds)
            assert not list(cache.rglob("*.gguf"))
            default, tagged, expected = [await answer(server, name) for name in models]
            assert default != tagged == expected
            refused = await server.apply(models | {"wrong": "org/m-GGUF:Q2_K"})
            assert "has no tag Q2_K. Its tags are F16, Q4_K_M, Q8_0" in refused.text
        assert "m-F16.gguf" not in {file.name for file in cache.rglob("*.gguf")}
        hub.failure = 503
        # A file in the cache is a link to a blob, beside which its other parts are not found.
        models["local"] = str(next(cache.rglob(local.name)))
        async with stack(tmp_path, models, env=hub.env) as server:
            assert [await answer(server, name) for name in models] == [default, tagged, tagged]


async def test_a_model_that_cannot_start_says_why(tmp_path):
    good = gguf_models.make_chat(tmp_path / "good.gguf")
    (tmp_path / "cut.gguf").write_bytes(good.read_bytes()[:-5000])
    failures = {
        "cut.gguf is incomplete": {"model": str(tmp_path / "cut.gguf")},
        "Its file does not exist": {"model": str(tmp_path / "absent.gguf")},
        "refuses its flags": {"args": ["--max-model-len", "9"]},
        "conda install -c conda-forge llama.cpp": {"env": {"PATH": str(tmp_path)}},
        "good.gguf, in its --lora, is not a GGUF adapter": {"args": ["--lora", str(good)]},
        "failed to start: ": {"args": ["--mmproj", str(good)]},
    }
    models = {f"m{n}": {"model": str(good), **keys} for n, keys in enumerate(failures.values())}
    async with stack(tmp_path, models) as server:
        responses = await asyncio.gather(*(chat(server, name) for name in models))
        for cause, response in zip(failures, responses, strict=True):
            assert (response.status_code, cause in response.text) == (503, True), response.text
            assert str(tmp_path) not in response.text
    assert llama_servers() == []


def test_the_log_of_a_failed_start_is_explained(tmp_path):
    good = gguf_models.make_chat(tmp_path / "good.gguf")
    unknown = gguf_models.make_chat(tmp_path / "unknown.gguf", architecture="from-next-year")
    failures = {
        "does not know its architecture": [unknown],
        "its vision projector cannot be loaded": [good, "--mmproj", good],
        "the adapter in its --lora cannot be loaded": [good, "--lora", good],
        "cannot parse its chat template": [good, "--chat-template", "{% if <|im_start|>"],
    }

    def is_explained(cause, args):
        command = [LLAMA_SERVER, "--host", "127.0.0.1", "--port", str(unused_port()), "-m", *args]
        log = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
        return cause in LLAMA_CPP.explain_failure(f"{log}\n{EXITED_PREFIX}has failed.")

    for cause, args in failures.items():
        # llama-server logs from a thread, for which it does not wait. Its last lines can be lost.
        assert wait_for(partial(is_explained, cause, args), timeout_s=20)
