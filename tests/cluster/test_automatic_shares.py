"""A chat model, an embedder and a reranker with no settings, under one `fma serve`."""

from contextlib import suppress

import httpx
import pytest

from fma_ray import Client, FmaError
from testkit.processes import SMOL, serving, wait_for

pytestmark = pytest.mark.slow

MODELS = {
    "chat": SMOL,
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUESTION = "What is the capital of France?"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France."]
REQUESTS = {
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": QUESTION}]}),
    "embed": ("/v1/embeddings", {"input": DOCUMENTS}),
    "rerank": ("/v1/rerank", {"query": QUESTION, "documents": DOCUMENTS}),
}


def test_the_three_stay_awake_together_also_after_the_controller_dies(tmp_path):
    with (
        serving(tmp_path, {"models": MODELS}, "--cpu-devices", "1") as server,
        Client(server.url) as admin,
        httpx.Client(base_url=server.url, timeout=180) as http,
    ):

        def ask(model):
            path, fields = REQUESTS[model]
            more = {"max_tokens": 12, "temperature": 0} if model == "chat" else {}
            response = http.post(path, json={"model": model, **fields, **more})
            assert response.is_success, response.text
            return response

        def starts():
            return {ask(model).headers["x-fma-start"] for model in MODELS}

        def described():
            with suppress(FmaError):
                status = admin.status()
                models = [(m.kind, m.state, m.share, m.max_model_len) for m in status.models]
                pids = {engine.pid for launcher in status.launchers for engine in launcher.engines}
                return models, pids

        assert "Paris" in ask("chat").json()["choices"][0]["message"]["content"]
        assert len(ask("embed").json()["data"][0]["embedding"]) == 384
        assert ask("rerank").json()["results"][0]["index"] == 1
        assert starts() == {"awake"}
        assert [event.kind for event in admin.events()] == ["start"] * 3
        listed = http.get("/v1/models").json()["data"]
        assert [(each["kind"], each["state"], each["max_model_len"]) for each in listed] == [
            ("generate", "awake", 8192),
            ("embed", "awake", 512),
            ("rerank", "awake", 512),
        ]

        before = described()
        server.find("ray::ControllerActor").kill()
        wait_for(lambda: described() == before)
        assert starts() == {"awake"}
        assert described() == before
        assert admin.events() == []
