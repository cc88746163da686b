"""The torch engine with real models, called through the real `openai` client.

The tests share one stack with one CPU slot. A request wakes its model from any state, and a test
that needs more than that first brings the model to the state that it needs.
"""

import asyncio
import json

import httpx
import openai
import psutil
import pytest
import pytest_asyncio

from fma_ray.protocol.engine_http import SECRET_HEADER
from testkit.processes import SMOL
from testkit.stack import stack

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

GPT2 = "distilbert/distilgpt2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL_MESSAGE = {"role": "tool", "content": "4", "tool_call_id": "1"}
REMOVE = "Remove it from the request, or install vLLM"
PROMPT = "The quick brown fox"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory, model_directory):
    models = {
        "smol": {"model": model_directory(SMOL)},
        "bfloat16": {"model": model_directory(SMOL), "args": "--dtype bfloat16", "sleep_level": 2},
        "gpt2": {"model": model_directory(GPT2)},
        "embed": {
            "model": model_directory("sentence-transformers/all-MiniLM-L6-v2"),
            "max_wait": 0,
        },
        "rerank": {"model": model_directory("cross-encoder/ms-marco-MiniLM-L6-v2")},
        "bad-flag": {"model": model_directory(GPT2), "args": "--quantization awq"},
    }
    models = {name: model | {"engine": "torch", "gpu": 1} for name, model in models.items()}
    directory = tmp_path_factory.mktemp("torch")
    async with stack(directory, models, env={"XDG_CACHE_HOME": str(directory)}) as running:
        yield running


@pytest_asyncio.fixture(loop_scope="module")
async def client(s):
    url = f"{s.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def complete(client):
    """Give a function that returns the text of a completion, by default from gpt2."""

    async def complete(**options):
        options = {"model": "gpt2", "prompt": PROMPT, "max_tokens": 12, **options}
        return (await client.completions.create(**options)).choices[0].text

    return complete


async def test_chat_is_the_same_streamed_or_not(client):
    request = {"model": "smol", "messages": QUESTION, "temperature": 0}
    whole = await client.chat.completions.create(**request)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    options = {"stream": True, "stream_options": {"include_usage": True}}
    stream = await client.chat.completions.create(**request, **options)
    *chunks, usage_chunk = [chunk async for chunk in stream]
    assert len(chunks) > 3
    assert chunks[0].choices[0].delta.role == "assistant"
    streamed_text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert streamed_text == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert usage_chunk.usage == whole.usage


async def test_a_level_2_sleep_frees_the_weights_and_changes_no_output(s, complete):
    request = {"model": "bfloat16", "temperature": 0, "max_tokens": 4}
    before = await complete(**request)
    engine = psutil.Process((await s.engines())["bfloat16"].pid)
    for _ in range(2):
        awake_bytes = engine.memory_info().rss
        await s.controller.admin.sleep("bfloat16")
        freed_mib = (awake_bytes - engine.memory_info().rss) / 2**20
        assert freed_mib > 0.9 * 256  # The weights take 256 MiB in bfloat16.
        assert await complete(**request) == before


async def test_greedy_text_and_usage_are_what_transformers_gives_after_a_sleep(
    s, client, model_directory
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_directory(GPT2))
    inputs = tokenizer(PROMPT, return_tensors="pt")
    network = AutoModelForCausalLM.from_pretrained(model_directory(GPT2))
    tokens = network.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
    await s.controller.admin.wake("gpt2")
    await s.controller.admin.sleep("gpt2")
    response = await client.completions.create(model="gpt2", prompt=PROMPT, temperature=0)
    assert PROMPT + response.choices[0].text == tokenizer.decode(tokens)
    assert (response.usage.completion_tokens, response.usage.total_tokens) == (16, len(tokens))
    assert response.choices[0].finish_reason == "length"


async def test_a_stop_string_may_span_tokens(client, complete):
    text = await complete(temperature=0)
    stop = text[8:16]
    request = {"model": "gpt2", "prompt": PROMPT, "temperature": 0, "stop": ["never", stop]}
    chunks = [c.choices[0] async for c in await client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].finish_reason == "stop"


async def test_a_seed_repeats_its_output_even_beside_other_requests(complete):
    alone = await complete(seed=7)
    together = await asyncio.gather(*(complete(seed=seed) for seed in (7, 8, 7, None, None)))
    assert together[0] == together[2] == alone
    assert len(set(together)) == 4


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
async def test_each_filter_at_its_narrowest_is_greedy(complete, option):
    filtered, greedy = await asyncio.gather(
        complete(temperature=2, seed=1, extra_body=option), complete(temperature=0)
    )
    assert filtered == greedy


@pytest.mark.parametrize(
    "option", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}]
)
async def test_each_penalty_reduces_repetition(complete, option):
    looping = {"prompt": "I am. I am. I", "temperature": 0, "max_tokens": 30}
    plain, penalised = await asyncio.gather(
        complete(**looping), complete(**looping, extra_body=option)
    )
    assert len(set(penalised.split())) > len(set(plain.split()))


async def test_logit_bias_can_force_the_end_and_ignore_eos_goes_past_it(client):
    only_eos = {"50256": 100}
    request = {"model": "gpt2", "prompt": PROMPT, "max_tokens": 3, "logit_bias": only_eos}
    assert (await client.completions.create(**request)).usage.completion_tokens == 1
    endless = await client.completions.create(**request, extra_body={"ignore_eos": True})
    assert endless.usage.completion_tokens == 3


async def test_each_prompt_gets_n_different_choices(client):
    response = await client.completions.create(model="gpt2", prompt=["A", "B"], n=2, seed=1)
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in response.choices}) == 4


async def test_a_short_request_overtakes_a_long_one_and_a_disconnect_stops_the_long_one(
    s, complete
):
    await s.controller.admin.wake("gpt2")
    [route] = (await s.controller.routing.routes(None)).routes["gpt2"]
    request = {"model": "gpt2", "prompt": "A", "max_tokens": 1000, "ignore_eos": True, "n": 16}
    async with httpx.AsyncClient(headers={SECRET_HEADER: route.secret}, timeout=None) as http:
        long = asyncio.create_task(http.post(f"{route.url}/v1/completions", json=request))
        await s.until("gpt2", in_flight=1)
        assert await complete(temperature=0, max_tokens=2)
        assert not long.done()
        long.cancel()
    await s.until("gpt2", in_flight=0)
    # A sleep waits for the last step, so it would time out if the choices had kept running.
    assert await asyncio.wait_for(s.controller.admin.sleep("gpt2"), 30) == "asleep"


async def test_another_model_answers_in_the_middle_of_a_long_stream(s, client, complete):
    await s.controller.admin.wake("embed")
    unbroken = await complete(seed=7, max_tokens=20, extra_body={"ignore_eos": True})
    request = {"model": "gpt2", "prompt": PROMPT, "max_tokens": 20, "seed": 7, "stream": True}
    # All of its choices would take very long, and the first is the one that is compared.
    endless = request | {"prompt": [PROMPT] * 16, "n": 16, "ignore_eos": True}
    [route] = (await s.controller.routing.routes(None)).routes["gpt2"]
    async with (
        httpx.AsyncClient(headers={SECRET_HEADER: route.secret}, timeout=None) as http,
        http.stream("POST", f"{route.url}/v1/completions", json=endless) as response,
    ):
        await s.until("gpt2", in_flight=1)
        assert (await client.embeddings.create(model="embed", input="Hello")).data
        assert await s.reasons("gpt2", "pause")
        text = ""
        async for line in response.aiter_lines():
            if line.startswith("data: "):
                [choice] = json.loads(line.removeprefix("data: "))["choices"]
                if choice["index"] == 0:
                    text += choice["text"]
                    if choice["finish_reason"]:
                        break
        assert text == unbroken
    await s.until("gpt2", in_flight=0)


@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("completions", {"prompt": "A", "echo": True}, "'echo'"),
        ("completions", {"prompt": "A", "logprobs": 21}, "logprobs"),
        ("completions", {"prompt": "A", "suffix": "B"}, "'suffix'"),
        ("completions", {"prompt": "A", "temprature": 1}, "'temprature'"),
        ("completions", {"prompt": "A", "temperature": -1}, "temperature"),
        ("completions", {"prompt": "A", "top-k": 1}, "'top-k'"),
        ("completions", {"prompt": "A " * 10**6}, "far longer"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": [10**6]}, "tokens from 0 to 50256"),
        ("completions", {"prompt": "A", "logit_bias": {"-1": 1}}, "tokens from 0"),
        ("completions", {"prompt": "A", "max_tokens": 1024, "stream": True}, "context of 1024"),
        ("chat/completions", {"messages": QUESTION, "tools": [{}]}, f"'tools'. {REMOVE}"),
        ("chat/completions", {"messages": QUESTION, "tool_choice": "required"}, "'tool_choice'"),
        ("chat/completions", {"messages": [TOOL_MESSAGE]}, REMOVE),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [IMAGE_PART]}]},
            REMOVE,
        ),
        ("chat/completions", {"messages": QUESTION}, "no chat template"),
        ("embeddings", {"input": "A"}, "It serves /v1/chat/completions"),
        ("responses", {"input": "A"}, "does not support /v1/responses. For that, install vLLM"),
        ("completions", {"model": "embed", "prompt": "A"}, "It serves /v1/embeddings"),
    ],
)
async def test_a_request_that_it_cannot_serve_is_a_400_that_says_why(s, route, fields, message):
    response = await s.http.post(f"/v1/{route}", json={"model": "gpt2", **fields})
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


async def test_unsupported_options_are_accepted_when_they_are_off(complete):
    assert await complete(temperature=0, echo=False, best_of=1, logprobs=None, user="someone")


async def test_the_harmless_fields_of_real_clients_change_nothing(client):
    earlier = {"role": "assistant", "content": "", "refusal": None, "annotations": []}
    earlier["provider_specific_fields"] = {"refusal": None}  # LiteLLM adds this.
    [question] = QUESTION
    block = {"type": "text", "text": question["content"], "id": "lc_1"}  # As LangChain sends it.
    request = {"model": "smol", "temperature": 0, "max_tokens": 4}
    plain = await client.chat.completions.create(
        **request, messages=[*QUESTION, {"role": "assistant", "content": ""}, *QUESTION]
    )
    verbose = await client.chat.completions.create(
        **request,
        messages=[
            question | {"content": [block]},
            earlier | {"content": None, "tool_calls": []},
            question | {"content": [question["content"]]},
        ],
        metadata={"run": "1"},
        store=True,
        tool_choice="auto",
        parallel_tool_calls=True,
        service_tier="auto",
        prompt_cache_key="a",
        prompt_cache_options={"mode": "implicit"},
        safety_identifier="b",
        modalities=["text"],
        logprobs=False,
    )
    assert (verbose.choices, verbose.usage) == (plain.choices, plain.usage)


async def test_a_chat_reports_the_same_logprobs_streamed_or_not(client):
    request = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 4}
    request |= {"logprobs": True, "top_logprobs": 2}
    [choice] = (await client.chat.completions.create(**request)).choices
    tokens = choice.logprobs.content
    assert "".join(token.token for token in tokens) == choice.message.content
    for token in tokens:
        best, second = token.top_logprobs
        assert (best.token, best.bytes) == (token.token, list(token.token.encode()))
        assert 0 > token.logprob == best.logprob > second.logprob
    stream = await client.chat.completions.create(**request, stream=True)
    pieces = [chunk.choices[0].logprobs async for chunk in stream]
    assert [token for piece in pieces if piece for token in piece.content] == tokens


async def test_a_cross_encoder_reranks_and_a_sleep_changes_no_score(s):
    documents = ["Interest rates rose.", "Paris is the capital of France."]
    request = {"model": "rerank", "query": QUESTION[0]["content"], "documents": documents}
    results = (await s.http.post("/v1/rerank", json=request)).json()["results"]
    assert [result["index"] for result in results] == [1, 0]
    await s.controller.admin.sleep("rerank")
    assert (await s.http.post("/v1/rerank", json=request)).json()["results"] == results


async def test_similar_texts_get_similar_embeddings_in_either_encoding(s, client):
    texts = ["A cat sits on the mat.", "A kitten rests on the rug.", "Interest rates rose."]
    response = await client.embeddings.create(model="embed", input=texts)
    cat, kitten, rates = (item.embedding for item in response.data)

    def similarity(a, b):
        return sum(x * y for x, y in zip(a, b, strict=True))

    assert len(cat) == 384
    assert similarity(cat, cat) == pytest.approx(1)
    assert similarity(cat, kitten) > 0.5 > 0.2 > similarity(cat, rates)
    await s.controller.admin.sleep("embed")
    floats = await client.embeddings.create(model="embed", input=texts[0], encoding_format="float")
    assert floats.data[0].embedding == pytest.approx(cat, abs=1e-6)  # `cat` was in a batch.


async def test_an_unknown_flag_fails_the_start_and_is_named(complete):
    with pytest.raises(openai.APIStatusError, match="has no flag --quantization"):
        await complete(model="bad-flag")
