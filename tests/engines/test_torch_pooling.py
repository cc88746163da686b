"""The torch engine's reranks, scores and classifications, and the models that it refuses."""

import asyncio
import json

import pytest
import pytest_asyncio

from fma_ray.engines.driver import INFO_PATH
from fma_ray.engines.torch.driver import TorchDriver
from fma_ray.engines.torch.server import TorchServer
from fma_ray.errors import FmaError
from fma_ray.protocol.engine_http import QUEUED_HEADER
from testkit.checkpoints import make_base
from tests.engines.torch_engine import Torch
from tests.engines.usage_client import stated, tokens

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# This example and its scores are published on the model's card.
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
    "Berlin is well known for its museums.",
]
SCORES = [8.607138, -4.320078]
LONG = "Berlin has many people. " * 200


async def start(model):
    engine = Torch(model, model)
    await engine.open()
    return engine


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reranker(model_directory):
    return await start(model_directory(RERANKER))


def scores(call):
    assert call.status == 200, call.body
    return [item["score"] for item in call.json()["data"]]


def reference_logits(directory, *texts, **options):
    """Return what transformers gives for one text or one pair."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    inputs = tokenizer(*([text] for text in texts), return_tensors="pt", **options)
    return network(**inputs).logits[0].detach()


def make_classifier(directory, **config):
    import torch
    import transformers

    make_base(directory)
    torch.manual_seed(0)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(directory, **config)
    network.score.weight.data.normal_(std=0.2)
    network.save_pretrained(directory)
    return directory


def change_config(directory, **changes):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return directory


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
async def test_a_rerank_gives_the_published_scores_best_first(reranker, path):
    documents = [DOCUMENTS[1], "", DOCUMENTS[0]]
    fields = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    call = await reranker.infer(path, usage=True, **fields)
    assert tokens(call.report) == stated(call.body)
    assert call.json()["results"] == [
        {
            "index": index,
            "document": {"text": documents[index], "multi_modal": None},
            "relevance_score": pytest.approx(score, abs=1e-3),
        }
        for index, score in zip([2, 0], SCORES, strict=True)
    ]
    assert call.json().keys() == {"id", "model", "usage", "results"}
    assert QUEUED_HEADER in call.headers
    info = await reranker.control(INFO_PATH)
    assert (info["kind"], info["max_model_len"]) == ("rerank", 512)


@pytest.mark.parametrize(
    "fields",
    [
        {"text_1": QUERY, "text_2": DOCUMENTS},
        {"queries": [QUERY, QUERY], "documents": DOCUMENTS},
        {"queries": [QUERY], "items": DOCUMENTS},
        {"data_1": QUERY, "data_2": DOCUMENTS},
    ],
)
async def test_a_score_takes_each_of_vllms_spellings(reranker, fields):
    assert scores(await reranker.infer("/v1/score", **fields)) == pytest.approx(SCORES, abs=1e-3)


async def test_concurrent_requests_share_steps_and_keep_their_scores_across_pauses(reranker):
    requests = [
        {"queries": QUERY, "documents": [DOCUMENTS[n % 2] * size for size in (5, 1, n + 1, 2)]}
        for n in range(6)
    ]
    alone = [
        [scores(await reranker.infer("/score", queries=QUERY, documents=text))[0] for text in texts]
        for texts in (request["documents"] for request in requests)
    ]
    rows = []
    with reranker.network.classifier.register_forward_hook(lambda *a: rows.append(len(a[2]))):
        calls = [reranker.infer("/score", **request) for request in requests]
        assert await reranker.pause_at_every_chance(calls)
    assert [scores(call) for call in calls] == [pytest.approx(each, abs=1e-4) for each in alone]
    assert max(rows) > 4


async def test_a_long_document_is_refused_unless_the_request_truncates_it(
    reranker, model_directory
):
    pair = {"queries": QUERY, "documents": LONG}
    refused = await reranker.infer("/score", **pair)
    assert (refused.status, b"truncate_prompt_tokens" in refused.body) == (400, True)
    expected = reference_logits(model_directory(RERANKER), QUERY, LONG, truncation=True).tolist()
    for document in (LONG, LONG * 100):
        cut = await reranker.infer(
            "/score", queries=QUERY, documents=document, truncate_prompt_tokens=-1
        )
        assert scores(cut) == pytest.approx(expected, abs=1e-4)
    short = await reranker.infer("/score", queries=QUERY, documents="Berlin has many people.")
    assert scores(await reranker.infer("/score", **pair, max_tokens_per_doc=5)) == scores(short)


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/rerank", {"query": "A", "documents": []}, "documents"),
        ("/rerank", {"query": "A", "documents": [{"content": []}]}, "documents.0"),
        ("/rerank", {"query": "A", "documents": "B", "top_n": -1}, "top_n"),
        ("/rerank", {"query": "A", "documents": "B", "instruction": "C"}, "install vLLM"),
        ("/rerank", {"query": "A", "documents": "B", "truncate_prompt_tokens": 2}, "4 to 512"),
        ("/score", {"queries": ["A", "B"], "documents": ["C"]}, "2 queries and 1 documents"),
        ("/v1/embeddings", {"input": "A"}, "It serves /v1/rerank"),
        ("/pooling", {"input": "A"}, "install vLLM"),
    ],
)
async def test_a_bad_request_is_a_400_that_says_why(reranker, path, fields, message):
    call = await reranker.infer(path, **fields)
    assert call.status == 400
    assert message in call.json()["error"]["message"]


async def test_an_embedding_model_scores_by_the_cosine_and_keeps_its_dimensions(model_directory):
    engine = await start(model_directory("sentence-transformers/all-MiniLM-L6-v2"))
    embedded = await engine.infer("/v1/embeddings", input=[QUERY, *DOCUMENTS], dimensions=384)
    query, *documents = (item["embedding"] for item in embedded.json()["data"])
    cosines = [sum(a * b for a, b in zip(query, each, strict=True)) for each in documents]
    scored = await engine.infer("/score", queries=QUERY, documents=DOCUMENTS)
    assert scores(scored) == pytest.approx(cosines, abs=1e-5)
    assert b"gives 384" in (await engine.infer("/v1/embeddings", input="A", dimensions=8)).body


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_lasttoken": True}, {"pooling_mode": "lasttoken"}], ids=["old", "new"]
)
async def test_a_decoder_embeds_as_its_pooling_config_says_and_keeps_no_cache(tmp_path, pooling):
    make_base(tmp_path)
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
    engine = await start(tmp_path)
    outputs = []
    engine.network.register_forward_hook(lambda _, __, output: outputs.append(output))
    [item] = (await engine.infer("/v1/embeddings", input=QUERY)).json()["data"]
    [output] = outputs
    last = output.last_hidden_state[0, -1]
    assert item["embedding"] == pytest.approx((last / last.norm()).tolist(), abs=1e-5)
    assert list(output) == ["last_hidden_state"]


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"id2label": {0: "no", 1: "maybe", 2: "yes"}}, lambda logits: logits.softmax(0)),
        ({"problem_type": "multi_label_classification", "pad_token_id": 0}, lambda x: x.sigmoid()),
        ({"problem_type": "regression", "num_labels": 1}, lambda logits: logits),
        ({"num_labels": 1, "pad_token_id": 0}, lambda logits: logits.sigmoid()),
    ],
    ids=["labels", "several labels", "regression", "one label"],
)
async def test_a_classifier_gives_the_scores_that_its_config_asks_for(tmp_path, config, activation):
    engine = await start(make_classifier(tmp_path, **config))
    texts = ["A longer text.", "Some text."]
    activated, raw = await asyncio.gather(
        *(engine.infer("/classify", input=texts, use_activation=on) for on in (True, False))
    )
    for index, text in enumerate(texts):
        logits = reference_logits(tmp_path, text)
        assert raw.json()["data"][index]["probs"] == pytest.approx(logits.tolist(), abs=1e-4)
        assert activated.json()["data"][index] == {
            "index": index,
            "label": engine.network.config.id2label[int(logits.argmax())],
            "probs": pytest.approx(activation(logits).tolist(), abs=1e-4),
            "num_classes": len(logits),
        }


async def test_a_classifier_without_its_head_does_not_start(tmp_path):
    change_config(make_base(tmp_path), architectures=["LlamaForSequenceClassification"])
    with pytest.raises(FmaError, match=r"lacks score\.weight"):
        await start(tmp_path)


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"architectures": ["WhisperForConditionalGeneration"]}, "transcribe speech"),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, "encoder-"),
        ({"architectures": ["BertForTokenClassification"]}, "each token"),
    ],
)
async def test_a_model_that_needs_vllm_is_refused_before_it_takes_a_device(tmp_path, config, task):
    change_config(make_base(tmp_path), **config)
    with pytest.raises(FmaError, match=f"{task}.*install vLLM"):
        TorchServer.fetch(str(tmp_path), [], lambda *_: None)


async def test_an_architecture_that_cannot_be_loaded_for_text_points_to_vllm(tmp_path):
    import transformers

    config = transformers.LlavaConfig(architectures=["LlavaForConditionalGeneration"])
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="configuration class") as failure:
        await start(tmp_path)
    assert "install vLLM" in TorchDriver().explain_failure(str(failure.value))
