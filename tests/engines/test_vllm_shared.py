"""Shared engines and adapters on real vLLM, under a real launcher, controller and gateway."""

import asyncio
import random

import openai
import psutil
import pytest
import pytest_asyncio

from fma_ray.engines.vllm.swap_rules import ARCHITECTURES
from testkit import checkpoints
from testkit.stack import eventually, instant, stack
from testkit.timing import long_timeouts  # noqa: F401
from tests.engines.vllm_engine import ONE_THREAD, assert_answer, completion, reference
from tests.scheduling.costs import assume_slow_starts

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

# The name that transformers has for each architecture.
MODEL_TYPES = {
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3_text",
    "GemmaForCausalLM": "gemma",
    "GPT2LMHeadModel": "gpt2",
    "GraniteForCausalLM": "granite",
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Phi3ForCausalLM": "phi3",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
TYPES = [MODEL_TYPES[architecture] for architecture in ARCHITECTURES]
SETTINGS = {"engine": "vllm", "args": "--dtype float32 --max-model-len 256"}
# The groups have automatic shares. These models are never called, but fill the slot. So on a
# machine of any size the groups' members take turns, each in the part that the smaller one leaves.
OTHER_MODELS = {"larger": instant(gpu=0.6), "smaller": instant(gpu=0.4)}


class Group:
    """A tiny base with fine-tunes, and the answer that each of their names has to give."""

    def __init__(self, directory, model_type):
        base = checkpoints.make_base(directory / model_type, model_type, shard_size="100KB")
        paths = {model_type: base}
        for seed in (1, 2):
            name = f"{model_type}-{seed}"
            paths[name] = checkpoints.make_fine_tune(base, directory / name, seed=seed)
        self.models = {name: {"model": str(path)} | SETTINGS for name, path in paths.items()}
        self.answers = {name: reference(path) for name, path in paths.items()}
        if model_type == "gpt2":  # vLLM has no adapters for it, and the group has to serve anyway.
            path = checkpoints.make_adapter(base, directory / "unusable", seed=0, targets=["c_fc"])
            self.models[model_type]["adapters"] = {"unusable": str(path)}
            return
        targets = ["o_proj", "v_proj", "qkv_proj", *(["lm_head"] if model_type == "llama" else [])]
        for seed, model in enumerate(list(paths)[:2]):
            name = f"{model}-lora"
            path = checkpoints.make_adapter(
                paths[model], directory / name, seed=seed, targets=targets
            )
            self.models[model]["adapters"] = {name: str(path)}
            self.answers[name] = reference(paths[model], adapter=path)

    async def check(self, running, name):
        response = await running.http.post("/v1/completions", json=completion(name))
        assert_answer(response, name, self.answers[name])

    async def engines(self, running):
        engines = await running.engines()
        return [engines[name] for name in self.models if name in engines]


def core_of(engine):
    children = psutil.Process(engine.pid).children(recursive=True)
    [core] = [child for child in children if child.name().startswith("VLLM::EngineCor")]
    return core


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    return {model_type: Group(directory, model_type) for model_type in TYPES}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory, groups, vllm_python):
    models = {name: model for group in groups.values() for name, model in group.models.items()}
    directory, engines = tmp_path_factory.mktemp("shared"), {"vllm": {"python": vllm_python}}
    with pytest.MonkeyPatch.context() as patch:
        assume_slow_starts(patch)
        async with stack(directory, models | OTHER_MODELS, env=ONE_THREAD, engines=engines) as s:
            s.http.timeout = 300
            yield s


@pytest.mark.parametrize("model_type", TYPES)
async def test_one_engine_gives_the_answers_of_transformers_for_every_member(
    running, groups, model_type
):
    group, shuffler = groups[model_type], random.Random(0)
    await group.check(running, model_type)
    [first] = await group.engines(running)
    assert first.share == pytest.approx(0.6, abs=0.01)
    for sleeps in (False, True, False):
        for name in shuffler.sample(list(group.answers), len(group.answers)):
            await group.check(running, name)
            [engine] = await group.engines(running)
            assert engine.pid == first.pid
            if sleeps:
                await running.controller.admin.sleep(engine.model)


async def test_an_adapter_of_an_architecture_without_lora_fails_alone(running, groups):
    response = await running.http.post("/v1/completions", json=completion("unusable"))
    assert "no LoRA support for its base's architecture" in response.json()["error"]["message"]
    await groups["gpt2"].check(running, "gpt2")


async def test_concurrent_requests_for_all_members_each_get_their_own_weights(running, groups):
    group = groups["llama"]

    async def client(seed):
        for name in random.Random(seed).choices(list(group.answers), k=6):
            await group.check(running, name)

    await asyncio.gather(*map(client, range(6)))


async def test_after_a_kill_in_the_middle_of_a_swap_every_answer_is_right(running, groups):
    group = groups["qwen3"]
    for name in ("qwen3-1", "qwen3"):
        await group.check(running, name)
    [engine] = await group.engines(running)
    core = core_of(engine)
    earlier_swaps = len(await running.reasons("qwen3-1", "swap"))

    async def is_swapping():
        return len(await running.reasons("qwen3-1", "swap")) > earlier_swaps

    core.suspend()  # The swap begins, and cannot end.
    waiting = asyncio.create_task(group.check(running, "qwen3-1"))
    await eventually(is_swapping)
    core.kill()
    await waiting
    for name in ("qwen3-1-lora", "qwen3", "qwen3-2"):
        await group.check(running, name)
    assert engine.pid not in [other.pid for other in await group.engines(running)]


def responses_of(running):
    url = str(running.http.base_url.join("/v1"))
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0).responses


async def test_a_response_outlives_swaps_and_sleeps_and_only_its_model_continues_it(running):
    responses, options = responses_of(running), {"max_output_tokens": 4, "temperature": 0}
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "42"}
    asked = [{"role": "user", "content": "One"}]
    first = await responses.create(model="llama-1-lora", input=asked, **options)
    other = await responses.create(model="llama", input="One", **options)
    await running.controller.admin.sleep("llama")
    assert await responses.retrieve(first.id) == first
    with pytest.raises(openai.BadRequestError, match="another model"):
        await responses.create(model="llama", input="Two", previous_response_id=first.id)
    assert (await running.states())["llama"] == "asleep"

    options |= {"model": "llama-1-lora"}
    second = await responses.create(input=[call, result], previous_response_id=first.id, **options)
    resent = await responses.create(input=[*asked, *first.output, call, result], **options)
    assert second.output_text == resent.output_text
    assert second.usage.input_tokens == resent.usage.input_tokens > first.usage.input_tokens
    assert await responses.retrieve(other.id) == other


async def test_a_background_response_is_streamed_again_and_cancelled(running, groups):
    responses = responses_of(running)
    options = {"model": "llama", "input": "Hi", "temperature": 0, "background": True}
    started = await responses.create(
        max_output_tokens=8, extra_body={"ignore_eos": True}, **options
    )
    events = [e async for e in await responses.retrieve(started.id, stream=True, starting_after=1)]
    assert [event.sequence_number for event in events] == list(range(2, len(events) + 2))
    assert (await responses.retrieve(started.id)).output == events[-1].response.output
    assert events[-1].response.usage.output_tokens == 8

    core = core_of((await running.engines())["llama"])
    core.suspend()  # The response begins, and cannot end.
    try:
        held = await responses.create(**options)
        await running.until("llama", in_flight=1)
        assert (await responses.cancel(held.id)).status == "cancelled"
        await running.until("llama", in_flight=0)
    finally:
        core.resume()
    await groups["llama"].check(running, "llama-2")
