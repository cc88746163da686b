"""The built-in engine with real models, through the real `openai` client."""

import asyncio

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
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
PROMPT = "The quick brown fox"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def s(tmp_path_factory, model_folder):
    models = {
        "smol": {"model": model_folder(SMOL)},
        "narrow": {"model": model_folder(SMOL), "args": "--dtype bfloat16", "sleep_level": 2},
        "gpt2": {"model": model_folder(GPT2)},
        "embed": {"model": model_folder("sentence-transformers/all-MiniLM-L6-v2")},
        "bad-flag": {"model": model_folder(GPT2), "args": "--quantization awq"},
    }
    models = {name: model | {"engine": "torch"} for name, model in models.items()}
    folder = tmp_path_factory.mktemp("torch")
    async with stack(folder, models, env={"XDG_CACHE_HOME": str(folder)}) as running:
        yield running


@pytest.fixture
def client(s):
    return openai.AsyncOpenAI(base_url=f"{s.http.base_url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def complete(client):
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
    *chunks, last = [c async for c in await client.chat.completions.create(**request, **options)]
    assert len(chunks) > 3
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("stop", whole.usage)


async def test_a_level_2_sleep_frees_the_weights_and_changes_no_output(s, complete):
    before = await complete(model="narrow", temperature=0)
    engine = psutil.Process((await s.engines())["narrow"].pid)
    for _ in range(2):
        awake_bytes = engine.memory_info().rss
        await s.controller.admin.sleep("narrow")
        assert (awake_bytes - engine.memory_info().rss) / 2**20 > 0.9 * 256
        assert await complete(model="narrow", temperature=0) == before


async def test_greedy_text_and_usage_are_what_transformers_gives_after_a_sleep(
    s, client, model_folder
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_folder(GPT2))
    inputs = tokenizer(PROMPT, return_tensors="pt")
    network = AutoModelForCausalLM.from_pretrained(model_folder(GPT2))
    tokens = network.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
    await s.controller.admin.wake("gpt2")
    await s.controller.admin.sleep("gpt2")
    reply = await client.completions.create(model="gpt2", prompt=PROMPT, temperature=0)
    assert PROMPT + reply.choices[0].text == tokenizer.decode(tokens)
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (16, len(tokens))
    assert reply.choices[0].finish_reason == "length"


async def test_a_stop_string_may_span_tokens(client, complete):
    text = await complete(temperature=0)
    stop = text[8:16]
    request = {"model": "gpt2", "prompt": PROMPT, "temperature": 0, "stop": ["never", stop]}
    chunks = [c.choices[0] async for c in await client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].finish_reason == "stop"


async def test_a_seed_repeats_even_beside_other_requests(complete):
    alone = await complete(seed=7)
    together = await asyncio.gather(*(complete(seed=seed) for seed in (7, 8, 7, None, None)))
    assert together[0] == together[2] == alone
    assert len(set(together)) == 4


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
async def test_each_filter_at_its_narrowest_is_greedy(complete, option):
    assert await complete(temperature=2, extra_body=option) == await complete(temperature=0)


@pytest.mark.parametrize(
    "option", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 5}]
)
async def test_each_penalty_breaks_a_loop(complete, option):
    looping = {"prompt": "I am. I am. I", "temperature": 0, "max_tokens": 30}
    plain, penalised = await complete(**looping), await complete(**looping, extra_body=option)
    assert len(set(penalised.split())) > len(set(plain.split()))


async def test_logit_bias_and_ignore_eos(client):
    request = {"model": "gpt2", "prompt": PROMPT, "max_tokens": 3, "logit_bias": {"50256": 100}}
    assert (await client.completions.create(**request)).usage.completion_tokens == 1
    endless = await client.completions.create(**request, extra_body={"ignore_eos": True})
    assert endless.usage.completion_tokens == 3


async def test_several_prompts_and_several_choices(client):
    reply = await client.completions.create(model="gpt2", prompt=["A", "B"], n=2, seed=1)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4


async def test_a_short_request_overtakes_a_long_one_and_a_disconnect_stops_that(s, complete):
    await s.controller.admin.wake("gpt2")
    [route] = (await s.controller.routing.routes(None)).routes["gpt2"]
    request = {"model": "gpt2", "prompt": "A", "max_tokens": 1000, "ignore_eos": True, "n": 16}
    async with httpx.AsyncClient(headers={SECRET_HEADER: route.secret}, timeout=None) as http:
        long = asyncio.create_task(http.post(f"{route.url}/v1/completions", json=request))
        await s.until("gpt2", in_flight=1)
        assert await complete()
        assert not long.done()
        long.cancel()
    await s.until("gpt2", in_flight=0)
    # A sleep waits for every generating thread, so it would wait for one that had gone on.
    assert await asyncio.wait_for(s.controller.admin.sleep("gpt2"), 15) == "asleep"


@pytest.mark.parametrize(
    ("route", "fields", "said"),
    [
        ("completions", {"prompt": "A", "logprobs": 0}, "'logprobs'"),
        ("completions", {"prompt": "A", "suffix": "B"}, "'suffix'"),
        ("completions", {"prompt": "A", "temprature": 1}, "'temprature'"),
        ("completions", {"prompt": "A", "temperature": -1}, "temperature"),
        ("completions", {"prompt": "A", "top-k": 1}, "'top-k'"),
        ("completions", {"prompt": "A " * 10**6}, "far longer"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": [10**6]}, "tokens from 0 to 50256"),
        ("completions", {"prompt": "A", "logit_bias": {"-1": 1}}, "tokens from 0"),
        ("completions", {"prompt": "A", "max_tokens": 1024, "stream": True}, "holds 1024 tokens"),
        ("chat/completions", {"messages": QUESTION, "tools": [{}]}, "'tools'"),
        ("chat/completions", {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        ("chat/completions", {"messages": QUESTION}, "no chat template"),
        ("embeddings", {"input": "A"}, "lacks /v1/embeddings"),
        ("responses", {"input": "A"}, "lacks /v1/responses"),
    ],
)
async def test_what_it_cannot_do_is_a_400(s, route, fields, said):
    reply = await s.http.post(f"/v1/{route}", json={"model": "gpt2", **fields})
    assert reply.status_code == 400
    assert said in reply.json()["error"]["message"]


async def test_options_that_ask_for_nothing_are_taken(complete):
    assert await complete(echo=False, best_of=1, logprobs=None, user="someone")


async def test_embeddings_place_like_with_like_in_either_encoding(s, client):
    texts = ["A cat sits on the mat.", "A kitten rests on the rug.", "Interest rates rose."]
    reply = await client.embeddings.create(model="embed", input=texts)
    cat, kitten, rates = (item.embedding for item in reply.data)

    def similarity(a, b):
        return sum(x * y for x, y in zip(a, b, strict=True))

    assert (len(cat), similarity(cat, cat)) == (384, pytest.approx(1))
    assert similarity(cat, kitten) > 0.5 > 0.2 > similarity(cat, rates)
    await s.controller.admin.sleep("embed")
    floats = await client.embeddings.create(model="embed", input=texts[0], encoding_format="float")
    assert floats.data[0].embedding == cat


async def test_a_bad_flag_fails_the_start_by_name(complete):
    with pytest.raises(openai.APIStatusError, match="has no flag --quantization"):
        await complete(model="bad-flag")
