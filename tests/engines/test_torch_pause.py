"""The torch engine's requests across pauses, with tiny models and with published ones.

The engines run in this process, so that a test can pause at every chance and inspect the tensors.
"""

import asyncio
import gc
import threading

import pytest
import pytest_asyncio

from fma_ray.protocol.engine_http import SLEEP_PATH, WAKE_PATH
from fma_ray.protocol.memory import Tier
from testkit.checkpoints import make_base
from testkit.processes import SMOL
from tests.engines.torch_engine import PROMPT, Torch
from tests.engines.usage_client import WITH_USAGE, stated, tokens

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

EIGHT_SEQUENCES = ["--max-num-seqs", "8"]
ENDLESS = {"prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True, "n": 16, "stream": True}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def load(tmp_path_factory):
    async def load(model):
        engine = Torch(model, tmp_path_factory.mktemp("images"), args=EIGHT_SEQUENCES)
        await engine.open()
        return engine

    return load


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), max_position_embeddings=8192)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tiny(load, base):
    return await load(base)


def output(call):
    """Return all of a response that does not differ from one request to the next."""
    assert call.status == 200
    bodies = call.events() or [call.json()]
    return [(body["choices"], body.get("usage")) for body in bodies]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}},
        {"seed": 3, "top_p": 0.9, "stream": True},
        {"seed": 3, "prompt": ["A", "B"], "n": 2},
        {"temperature": 0, "frequency_penalty": 1, "presence_penalty": 1, "prompt": "I am. I am."},
        {"temperature": 0, "repetition_penalty": 2, "prompt": "I am. I am."},
    ],
    ids=["plain", "stream", "seeded", "choices", "penalties", "repetition_penalty"],
)
async def test_many_pauses_change_no_completion(tiny, fields):
    request = {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True} | fields
    unbroken = await tiny.infer(**request)
    call = tiny.infer(**request)
    assert await tiny.pause_at_every_chance([call]) > 2
    assert output(call) == output(unbroken)


async def test_the_tokens_are_those_of_the_usage_across_pauses_and_after_a_disconnect(tiny):
    request = {"prompt": ["A", PROMPT], "n": 2, "max_tokens": 5, "ignore_eos": True, "usage": True}
    calls = [tiny.infer(**request | options) for options in ({}, WITH_USAGE, {"stream": True})]
    assert await tiny.pause_at_every_chance(calls)
    assert stated(calls[0].body) == stated(calls[1].body) == (20, 20)
    assert [tokens(call.report) for call in calls] == [(20, 20)] * 3
    assert b"usage" not in calls[2].body

    call = tiny.infer(**ENDLESS | {"n": 1}, usage=True, request_id="left")
    await call.until_it_has(b"data: ", times=3)
    call.leave()
    report = await tiny.look_up("left")
    assert report.prompt_tokens == len(PROMPT)
    assert len(call.events()) <= report.completion_tokens < 8000


async def test_a_stop_string_may_span_a_pause(tiny):
    request = {"prompt": PROMPT, "max_tokens": 50, "seed": 3, "ignore_eos": True}
    text = (await tiny.infer(**request)).json()["choices"][0]["text"]
    stop = text[-35:-5]
    call = tiny.infer(**request, stop=stop, stream=True)
    assert await tiny.pause_at_every_chance([call]) > 2
    assert "".join(e["choices"][0]["text"] for e in call.events()) == text[: text.index(stop)]


async def test_many_pauses_change_no_chat(load, model_directory):
    smol = await load(model_directory(SMOL))
    request = {"messages": [{"role": "user", "content": "Count."}], "max_tokens": 8, "seed": 1}
    unbroken = await smol.infer("/v1/chat/completions", **request, stream=True)
    call = smol.infer("/v1/chat/completions", **request, stream=True)
    assert await smol.pause_at_every_chance([call]) > 2
    assert output(call) == output(unbroken)


async def test_many_pauses_change_no_embedding(load, model_directory):
    encoder = await load(model_directory("sentence-transformers/all-MiniLM-L6-v2"))
    texts = [f"This is text number {number}. " * 10 for number in range(30)]
    unbroken = await encoder.infer("/v1/embeddings", input=texts)
    call = encoder.infer("/v1/embeddings", input=texts)
    assert await encoder.pause_at_every_chance([call]) > 2
    assert call.json()["data"] == unbroken.json()["data"]


async def test_requests_beyond_the_batch_all_finish_unchanged(tiny):
    requests = [{"prompt": PROMPT, "max_tokens": 20, "seed": seed} for seed in range(11)]
    unbroken = await asyncio.gather(*(tiny.infer(**request) for request in requests))
    calls = [tiny.infer(**request) for request in requests]
    assert await tiny.pause_at_every_chance(calls) > 2
    assert list(map(output, calls)) == list(map(output, unbroken))


async def test_queued_requests_delay_neither_the_next_pause_nor_the_launchers_check(tiny):
    calls = [tiny.infer(**ENDLESS)]
    await calls[0].until_it_has(b"data:")  # Among the others, it could be one that has to queue.
    calls += [tiny.infer(**ENDLESS) for _ in range(9)]
    await tiny.until(lambda counts: counts.pausable == 10)
    assert (await tiny.pause()).paused == 10
    assert await tiny.control("/v1/completions", model="m", prompt="Hello", max_tokens=2)
    await tiny.open()
    await tiny.until(lambda counts: counts.pausable == 10)
    assert (await tiny.pause()).paused == 10
    assert sum(not call.events() for call in calls) >= 2
    for call in calls:
        call.leave()
    await tiny.until(lambda counts: counts.in_flight == 0)
    await tiny.open()
    assert (await tiny.infer(prompt=PROMPT, max_tokens=1)).status == 200


async def test_a_request_stays_paused_while_the_image_is_made_and_moved(load, base):
    engine = await load(base)
    request = {"prompt": PROMPT, "max_tokens": 40, "seed": 5, "ignore_eos": True, "stream": True}
    unbroken = await engine.infer(**request)
    call = engine.infer(**request)
    await call.until_it_has(b"data:")
    assert (await engine.pause()).paused == 1
    await engine.store(Tier.HOST)
    await engine.control(SLEEP_PATH)
    await engine.store(Tier.DISK)
    await engine.control(WAKE_PATH)
    assert not call.task.done()
    await engine.open()
    assert output(await call) == output(unbroken)


async def test_a_pause_frees_every_tensor_of_its_requests(tiny):
    import torch

    def tensors():
        return {id(value) for value in gc.get_objects() if type(value) is torch.Tensor}

    await tiny.control(SLEEP_PATH)  # This waits for the last step of earlier requests.
    await tiny.control(WAKE_PATH)
    gc.collect()
    before = tensors()
    gc.disable()  # A sleep on a CPU does not collect garbage.
    try:
        calls = [tiny.infer(**ENDLESS) for _ in range(2)]
        await asyncio.gather(*(call.until_it_has(b"data:") for call in calls))
        assert tensors() - before
        await tiny.pause()
        assert not tensors() - before
    finally:
        gc.enable()
        await tiny.drain()
        await tiny.open()


async def test_a_pause_does_not_wait_for_the_end_of_a_prefill(tiny):
    first_layer, *_, last_layer = tiny.network.model.layers
    is_prefilling, may_go_on, reached_end = (threading.Event() for _ in range(3))

    def hold(*_):
        is_prefilling.set()
        may_go_on.wait()

    with (
        first_layer.register_forward_hook(hold),
        last_layer.register_forward_hook(lambda *_: reached_end.set()),
    ):
        call = tiny.infer(prompt=PROMPT, max_tokens=1)
        await asyncio.to_thread(is_prefilling.wait)
        pausing = asyncio.create_task(tiny.pause())
        await asyncio.to_thread(tiny.is_pausing.wait)
        may_go_on.set()
        assert (await pausing).paused == 1
        assert not reached_end.is_set()
    await tiny.open()
    assert (await call).json()["usage"]["completion_tokens"] == 1
