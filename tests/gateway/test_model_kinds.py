"""A request on a route that its model's kind cannot serve is refused, and wakes nothing."""

import pytest
import pytest_asyncio

from fma_ray.gateway import model_kinds
from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.protocol.profile import ModelKind
from fma_ray.protocol.routing import ModelTraits
from testkit.processes import SMOL
from testkit.stack import eventually, instant, stack
from testkit.vllm_scripts import run_in_vllm

MODELS = {
    ModelKind.GENERATE: SMOL,
    ModelKind.EMBED: "sentence-transformers/all-MiniLM-L6-v2",
    ModelKind.RERANK: "cross-encoder/ms-marco-MiniLM-L6-v2",
}
CHAT = "/v1/chat/completions"
# This runs under vLLM's interpreter. It prints the routes of vLLM's server for each kind of model.
ROUTES_SCRIPT = """
import json
from argparse import Namespace
from functools import partial
from fastapi import FastAPI
from vllm.config import ModelConfig, PoolerConfig
from vllm.entrypoints.launchers.api_server.routers import register_api_routers

def routes(*tasks, labels=2):
    model = Namespace(
        pooler_config=None if tasks[0] in ("generate", "transcription") else PoolerConfig(),
        architectures=[],
        hf_config=Namespace(num_labels=labels),
    )
    model.get_pooling_task = partial(ModelConfig.get_pooling_task, model)
    app = FastAPI()
    app.state.args = args = Namespace(profiler_config=None, enable_scale_out=True)
    register_api_routers(args, app, tasks, model)
    return list(app.openapi()["paths"])

print(json.dumps({
    "generate": routes("generate"),
    "embed": routes("embed", "token_embed"),
    "rerank": routes("classify", "token_classify", labels=1),
    "classify": routes("classify", "token_classify"),
    "transcribe": routes("transcription"),
}))
"""


@pytest.mark.slow
def test_each_kind_serves_exactly_the_routes_that_vllm_gives_it():
    in_vllm = run_in_vllm(ROUTES_SCRIPT)
    # vLLM has these only if Cohere's SDK is installed.
    in_vllm["generate"] += ["/cohere/v2/chat", "/cohere/v2/chat/render"]
    for kind in ("embed", "rerank", "transcribe"):  # For these, vLLM answers it with a 501.
        in_vllm[kind].remove("/v1/systemone")
    ours = {
        kind: {path for path in INFERENCE_PATHS if kind in model_kinds.serving(path)}
        for kind in ModelKind
    }
    assert ours == {kind: INFERENCE_PATHS & set(paths) for kind, paths in in_vllm.items()}


def test_a_refusal_suggests_only_a_few_of_many_suitable_models():
    models = {f"m{number}": ModelTraits(kind=ModelKind.GENERATE) for number in range(5000)}
    assert model_kinds.refusal("whisper", ModelKind.TRANSCRIBE, CHAT, models).message == (
        "Model 'whisper' is a speech-to-text model and cannot generate text. It serves "
        f"/v1/audio/transcriptions. For {CHAT}, use one of 'm0', 'm1', 'm2' and 4997 more."
    )


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory, model_directory):
    models = {str(kind): {"model": model_directory(name)} for kind, name in MODELS.items()}
    models["generate"] |= {"aliases": ["alias"], "presets": {"cold": {"temperature": 0}}}
    models["any"] = instant()
    # None of the real models is started, so no zygote has to import torch.
    engines = {"torch": {"fork": False}}
    async with stack(tmp_path_factory.mktemp("kinds"), models, engines=engines) as running:

        async def are_all_known():
            known = (await running.controller.admin.status()).models
            return {model.kind for model in known} >= MODELS.keys()

        await eventually(are_all_known)
        yield running


@pytest.mark.slow
@pytest.mark.asyncio(loop_scope="module")
class TestOnRealModels:
    async def test_every_wrong_route_is_refused_and_the_awake_model_stays_awake(self, server):
        await server.ask("any")
        events = await server.controller.admin.events(0, None)
        for kind in MODELS:
            for path in INFERENCE_PATHS:
                if kind not in model_kinds.serving(path):
                    response = await server.http.post(path, json={"model": kind})
                    assert response.status_code == 400
                    assert response.json()["error"]["message"].startswith(f"Model '{kind}' is a")
        assert await server.controller.admin.events(0, None) == events
        assert list(await server.engines()) == ["any"]

    @pytest.mark.parametrize("name", ["generate", "alias", "cold"])
    async def test_the_error_says_what_the_model_serves_and_which_to_use(self, server, name):
        await server.http.get("/v1/models")
        response = await server.http.post("/v1/rerank", json={"model": name})
        assert response.json()["error"]["message"] == (
            f"Model '{name}' is a chat model and cannot rerank. It serves {CHAT} and "
            "/v1/completions. For /v1/rerank, use 'rerank'."
        )

    async def test_a_form_is_refused_too(self, server):
        form = {"data": {"model": "generate"}, "files": {"file": b"RIFF"}}
        response = await server.http.post("/v1/audio/transcriptions", **form)
        assert "cannot transcribe audio" in response.json()["error"]["message"]

    async def test_anthropics_and_coheres_clients_get_their_own_fields(self, server):
        anthropic = (await server.http.post("/v1/messages", json={"model": "embed"})).json()
        assert (anthropic["type"], anthropic["error"]["type"]) == ("error", "invalid_request_error")
        cohere = (await server.http.post("/v2/embed", json={"model": "rerank"})).json()
        assert "cannot make embeddings" in cohere["message"]

    async def test_the_list_has_each_names_kind_state_and_context(self, server):
        await server.ask("any")
        listed = (await server.http.get("/v1/models")).json()["data"]
        chat = ("generate", "stopped", 8192)
        assert {m["id"]: (m["kind"], m["state"], m["max_model_len"]) for m in listed} == {
            **dict.fromkeys(["generate", "alias", "cold"], chat),
            "embed": ("embed", "stopped", 512),
            "rerank": ("rerank", "stopped", 512),
            "any": (None, "awake", None),
        }
        await server.controller.admin.sleep("any")
        assert (await server.http.get("/v1/models/any")).json()["state"] == "asleep"
