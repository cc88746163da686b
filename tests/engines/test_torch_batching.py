"""The torch engine's batches, compared with requests that run alone and with transformers."""

import asyncio
import random
import time
from dataclasses import replace

import pytest

from fma_ray.engines.driver import INFO_PATH, CacheRoom
from fma_ray.engines.torch import packed_attention
from fma_ray.engines.torch.driver import TorchDriver
from fma_ray.engines.torch.estimate import cache_shape
from fma_ray.engines.torch.packed_attention import BATCHED_MODEL_TYPES, KvCache
from fma_ray.launcher.engine_load import parse
from fma_ray.model_files import summary
from fma_ray.model_files.network_shape import shape_of
from fma_ray.protocol.engine_http import PAUSE_COMMENT, QUEUED_HEADER
from fma_ray.protocol.engine_load import METRICS_PATH, EngineLoad
from testkit.checkpoints import make_base
from tests.engines.torch_engine import PROMPT, Torch, check

pytestmark = pytest.mark.slow

TOKEN_BYTES = 2 * 2 * 32 * 4  # The tiny model's keys and values, in its two layers.
ENDLESS = {"prompt": PROMPT, "max_tokens": 8000, "ignore_eos": True, "stream": True}
UNBATCHED = ("bloom", "deepseek_v3", "gemma2", "lfm2", "mamba")
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
WINDOW = {"sliding_window": 6}
SOME_WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
ALL_HEADS = {"num_key_value_heads": 2}  # For the types in which every head has its own keys.
LATENT = ALL_HEADS | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 32}
CONFIGS = {
    **dict.fromkeys(["ministral", "mistral", "mixtral", "phi3", "starcoder2"], WINDOW),
    **dict.fromkeys(["cohere2", "exaone4", "gemma2", "gemma3_text", "olmo3"], SOME_WINDOWS),
    **dict.fromkeys(["qwen2", "qwen3"], SOME_WINDOWS | {"use_sliding_window": True}),
    **dict.fromkeys(["olmoe", "qwen2_moe", "qwen3_moe"], EXPERTS | {"num_experts": 4}),
    "deepseek_v3": ROUTED | LATENT | {"first_k_dense_replace": 1},
    "glm4_moe": ROUTED,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    **dict.fromkeys(["gpt2", "gpt_neox"], ALL_HEADS),
    "opt": ALL_HEADS | {"ffn_dim": 32, "word_embed_proj_dim": 64},
}
# Its rotary embedding changes for a whole sequence when that passes 24 tokens.
LONG_ROPE = {
    "original_max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 16, "long_factor": [4] * 16},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), max_position_embeddings=8192)


async def start(model, *args):
    engine = Torch(model, model, args=args)
    await engine.open()
    return engine


async def load_of(engine):
    return parse((await engine.call_control(METRICS_PATH)).body.decode())


async def until_one_waits(engine):
    while not (await load_of(engine)).waiting:
        pass


def choices(call):
    assert call.status == 200, call.body
    return call.json()["choices"]


@pytest.mark.parametrize(
    ("model_type", "config", "is_batched"),
    [
        *((name, CONFIGS.get(name, {}), True) for name in sorted(BATCHED_MODEL_TYPES)),
        *((name, CONFIGS.get(name, {}), False) for name in UNBATCHED),
        ("phi3", LONG_ROPE, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_concurrent_requests_get_what_generate_gives_each(
    tmp_path, monkeypatch, model_type, config, is_batched
):
    import torch
    import transformers

    monkeypatch.setattr("fma_ray.engines.torch.loaded_model.STEP_TOKENS", {"cpu": 24})
    engine = await start(make_base(tmp_path, model_type, **config))
    assert bool((await engine.control(INFO_PATH))["notes"]) != is_batched
    token_bytes, store = {}, KvCache.store

    def record(cache, name, slots, states):
        token_bytes[name] = states[0].nbytes
        return store(cache, name, slots, states)

    monkeypatch.setattr(KvCache, "store", record)
    prompts = [random.Random(size).choices(range(2, 90), k=size) for size in (1, 3, 9, 9, 22, 90)]
    prompts += [prompts[-1][:30] + [7] * 4, prompts[-1][:30] + [7] * 9]  # They share prefixes.
    fields = {"max_tokens": 5, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    calls = await asyncio.gather(*(engine.infer(prompt=prompt, **fields) for prompt in prompts))
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    for prompt, call in zip(prompts, calls, strict=True):
        output = network.generate(torch.tensor([prompt]), max_new_tokens=5, **options)
        expected = [float(logits.log_softmax(-1).max()) for logits in output.logits]
        assert choices(call)[0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    if is_batched:  # Its cache has to stay within the size that was planned.
        planned = cache_shape(shape_of(summary.read(tmp_path).settings()), value_bytes=4)
        assert sum(token_bytes.values()) <= planned.bytes_per_token


@pytest.mark.parametrize("cache_tokens", [10_000, 150], ids=["roomy", "with preemption"])
async def test_requests_that_join_and_leave_a_batch_get_what_they_get_alone(
    base, monkeypatch, cache_tokens
):
    engine = await start(base, "--kv-cache-memory-bytes", str(cache_tokens * TOKEN_BYTES))
    chooser = random.Random(0)
    options = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 2, "logit_bias": {"40": 3}},
        {"top_p": 0.9, "frequency_penalty": 1, "n": 3},
        {"top_k": 5, "stop": ["a", "e", "1"]},
    ]
    requests = [
        {"prompt": PROMPT[seed:] * chooser.randint(1, 3), "max_tokens": chooser.randint(1, 60)}
        | {"seed": seed, **options[seed % len(options)]}
        for seed in range(12)
    ]
    alone = [choices(await engine.infer(**request)) for request in requests]
    assert {each[0]["finish_reason"] for each in alone} == {"stop", "length"}

    stored_tokens, rows = [], []
    store = KvCache.store

    def record(*arguments):
        stored = store(*arguments)
        stored_tokens.append(len(stored))
        return stored

    monkeypatch.setattr(KvCache, "store", record)
    engine.network.lm_head.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    calls = [engine.infer(**request) for request in requests[:8]]
    leaver = engine.infer(prompt=PROMPT, max_tokens=100, stream=True)
    await leaver.until_it_has(b"data:")
    calls += [engine.infer(**request) for request in requests[8:]]
    leaver.leave()
    assert list(map(choices, await asyncio.gather(*calls))) == alone
    assert max(rows) >= 3
    assert max(stored_tokens) <= cache_tokens


async def test_attention_copies_only_so_much_of_a_large_batchs_cache(base, monkeypatch):
    engine = await start(base)
    request = {"prompt": [[7] * 20] * 8, "max_tokens": 10, "temperature": 0, "ignore_eos": True}
    expected = choices(await engine.infer(**request))
    shapes, attend = [], packed_attention.sdpa_attention_forward

    def record(layer, queries, keys, *rest, **options):
        shapes.append((keys.shape[0], keys.shape[2]))
        return attend(layer, queries, keys, *rest, **options)

    monkeypatch.setattr(packed_attention, "ATTENDED_TOKENS", 64)
    monkeypatch.setattr(packed_attention, "sdpa_attention_forward", record)
    assert choices(await engine.infer(**request)) == expected
    assert 32 < max(sequences * tokens for sequences, tokens in shapes) <= 64


async def test_a_prefix_that_several_choices_share_is_computed_once(base):
    engine = await start(base)
    prompts = [PROMPT, PROMPT + " jumps", PROMPT + " jumps high", "A" + PROMPT]
    fields = {"max_tokens": 1, "temperature": 0, "logprobs": 0}
    alone = [choices(await engine.infer(prompt=prompt, **fields))[0] for prompt in prompts]
    widths = []
    engine.network.model.norm.register_forward_hook(lambda _, __, out: widths.append(out.shape[1]))
    together = choices(await engine.infer(prompt=prompts, n=2, **fields))
    assert widths == [len(prompts[2]) + len(prompts[3]) + len(prompts)]
    for choice in together:
        expected = alone[choice["index"] // 2]["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


async def test_the_context_is_lowered_to_what_the_cache_holds(base):
    flags = {"is_lowered": True, "is_automatic": True, "on_gpu": False}
    room = CacheRoom(size_bytes=50 * TOKEN_BYTES, max_model_len=50, **flags)
    engine = await start(base, *TorchDriver().cache_args(room, [], {}))
    info = await engine.control(INFO_PATH)
    assert (info["kind"], info["max_model_len"]) == ("generate", 50)
    assert b"context of 50" in (await engine.infer(prompt=PROMPT, max_tokens=40)).body
    messages = [{"role": "user", "content": "A"}]
    chat = await engine.infer("/v1/chat/completions", messages=messages, ignore_eos=True)
    assert chat.json()["usage"]["total_tokens"] == 50
    assert not TorchDriver().cache_args(replace(room, is_automatic=False), [], {})


@pytest.mark.parametrize("stream", [False, True])
async def test_the_time_in_the_queue_is_reported(base, stream):
    engine = await start(base, "--max-num-seqs", "1")
    first = engine.infer(**ENDLESS)
    await first.until_it_has(b"data:")
    began_s = time.monotonic()
    second = engine.infer(prompt=PROMPT, max_tokens=1, stream=stream)
    await until_one_waits(engine)
    queued_by_s = time.monotonic()
    await first.until_it_has(b"data:", times=len(first.events()) + 20)
    least_ms = int((time.monotonic() - queued_by_s) * 1000)
    assert second.status is None
    first.leave()
    queued_ms = int((await second).headers[QUEUED_HEADER])
    assert least_ms <= queued_ms <= (time.monotonic() - began_s) * 1000
    assert QUEUED_HEADER in (await first).headers


async def test_its_metrics_count_the_requests_that_run_and_wait_and_the_cache(base):
    engine = await start(base, "--max-num-seqs", "1")
    first = engine.infer(**ENDLESS)
    await first.until_it_has(b"data:")
    second = engine.infer(prompt=PROMPT, max_tokens=1)
    await until_one_waits(engine)
    busy = await load_of(engine)
    assert (busy.running, busy.waiting) == (1, 1)
    assert 0 < busy.cache_usage < 1
    first.leave()
    await second
    assert await load_of(engine) == EngineLoad(running=0, waiting=0, cache_usage=0)


async def test_a_stream_that_is_paused_in_the_queue_is_kept_alive(base):
    engine = await start(base, "--max-num-seqs", "1")
    first = engine.infer(**ENDLESS)
    await first.until_it_has(b"data:")
    queued = engine.infer(prompt=PROMPT, max_tokens=1, ignore_eos=True, stream=True)
    await engine.until(lambda counts: counts.pausable == 2)
    assert (await engine.pause()).paused == 2
    await queued.until_it_has(PAUSE_COMMENT)
    first.leave()
    await engine.open()
    assert (await queued).events()[-1]["choices"][0]["finish_reason"] == "length"


async def test_a_request_with_many_choices_leaves_room_for_others(base):
    engine = await start(base)
    crowd = engine.infer(**ENDLESS | {"prompt": [PROMPT] * 64, "n": 16, "max_tokens": 400})
    await crowd.until_it_has(b"data:")
    await check(engine, "m", base)
    assert b'"length"' not in crowd.body
    crowd.leave()
    await crowd


@pytest.mark.parametrize("fault", ["error", "NaN"])
async def test_a_request_on_which_the_model_fails_harms_no_other_in_its_batch(base, fault):
    engine = await start(base)
    bad_token = 95

    def fail(_, inputs, output):
        is_bad = inputs[0] == bad_token
        if fault == "error" and is_bad.any():
            raise RuntimeError("a kernel failed")
        return output.masked_fill(is_bad[..., None], float("nan"))

    request = {"prompt": PROMPT, "max_tokens": 60, "seed": 1, "logit_bias": {bad_token: -100}}
    expected = await engine.infer(**request, stream=True)
    engine.network.model.embed_tokens.register_forward_hook(fail)
    good = engine.infer(**request, stream=True)
    await good.until_it_has(b"data:")
    bad = await engine.infer(prompt=[bad_token] * 3)
    assert (bad.status, bad.json()["error"]["code"]) == (500, "internal_error")
    texts = [[event["choices"] for event in call.events()] for call in (expected, await good)]
    assert texts[0] == texts[1]
