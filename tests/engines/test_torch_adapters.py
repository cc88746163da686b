"""The torch engine's LoRA adapters, compared with peft."""

import asyncio
import json
import random
import shutil
import subprocess
import sys
import threading

import pytest

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import LOADED_ADAPTERS_PATH
from fma_ray.protocol.engine_http import SLEEP_PATH, WAKE_PATH
from testkit.checkpoints import make_adapter, make_base, make_fine_tune
from tests.engines.torch_engine import PROMPT, Torch, check, reference

pytestmark = pytest.mark.slow

WEIGHTS = "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, base):
    """Give adapters of several ranks, targets and formats, by name."""
    import torch
    from safetensors.torch import load_file

    root = tmp_path_factory.mktemp("adapters")
    make_adapter(base, root / "rank-1", seed=1, rank=1)
    make_adapter(base, root / "rank-600", seed=2, rank=600, targets=["up_proj", "down_proj"])
    pickled = make_adapter(base, root / "pickled", seed=3)
    torch.save(load_file(pickled / WEIGHTS), pickled / "adapter_model.bin")
    (pickled / WEIGHTS).unlink()
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
    save_with_peft(base, root / "patterns", target_modules=["q_proj", "v_proj"], **patterns)
    save_with_peft(base, root / "embeddings", target_modules=["embed_tokens", "lm_head"])
    return {directory.name: directory for directory in sorted(root.iterdir())}


@pytest.fixture
async def engine(tmp_path, base, adapters):
    engine = Torch(base, tmp_path / "images")
    await engine.set_adapters(adapters)
    await engine.open()
    return engine


def save_with_peft(base, directory, *, auto_class="AutoModelForCausalLM", **options):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5, **options)
    model = peft.get_peft_model(getattr(transformers, auto_class).from_pretrained(base), config)
    model.save_pretrained(directory)
    return model.eval()


async def loaded(engine):
    return sorted((await engine.control(LOADED_ADAPTERS_PATH))["names"])


async def test_concurrent_requests_get_their_own_weights_across_pauses_and_sleeps(
    engine, base, adapters
):
    served = {"m": None, **adapters}
    answers = {tuple(reference(base, adapter=adapter).logprobs) for adapter in served.values()}
    assert len(answers) == len(served)
    chooser = random.Random(0)
    for tier in (None, "host", "disk"):
        if tier:
            await engine.store(tier)
        names = chooser.sample([*served] * 2, k=2 * len(served))
        checks = [check(engine, name, base, served[name]) for name in names]
        if tier:
            assert await engine.pause_at_every_chance(checks)
        await asyncio.gather(*checks)
    assert await loaded(engine) == sorted(adapters)


async def test_a_swap_forgets_the_adapters_and_they_then_apply_to_the_new_base(
    engine, base, adapters, tmp_path
):
    tuned = make_fine_tune(base, tmp_path / "tuned", seed=1)
    adapter = adapters["rank-1"]
    await check(engine, "rank-1", base, adapter)
    image = await engine.store("host")
    for name, model, fields in [("tuned", tuned, {}), ("m", base, {"image": image})]:
        await engine.control(SLEEP_PATH)
        await engine.swap(name, model, **fields)
        assert await loaded(engine) == []
        await engine.set_adapters({"rank-1": adapter})
        await asyncio.gather(check(engine, "rank-1", model, adapter), check(engine, name, model))


async def test_a_paused_request_keeps_its_weights_when_its_adapter_is_replaced(
    engine, base, adapters, tmp_path
):
    directory = shutil.copytree(adapters["rank-1"], tmp_path / "changing")
    await engine.set_adapters({"a": directory})
    request = {"prompt": PROMPT, "max_tokens": 50, "temperature": 0, "stream": True}
    unbroken = await engine.infer(adapter="a", **request)
    running = engine.infer(adapter="a", **request)
    running.reading.clear()
    await engine.until(lambda counts: counts.pausable)
    assert (await engine.pause()).paused == 1
    await engine.control(SLEEP_PATH)
    await engine.set_adapters({"a": make_adapter(base, directory, seed=9)})
    await engine.control(WAKE_PATH)
    await engine.open()
    await check(engine, "a", base, directory)
    running.reading.set()
    texts = [[event["choices"] for event in call.events()] for call in (unbroken, await running)]
    assert texts[0] == texts[1]


async def test_more_adapters_than_stay_loaded_all_answer(base, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("fma_ray.engines.torch.control.MAX_LOADED_ADAPTERS", 2)
    engine = Torch(base, tmp_path)
    await engine.set_adapters(adapters)
    await engine.open()
    for _ in range(2):
        await asyncio.gather(*(check(engine, name, base, path) for name, path in adapters.items()))
    assert len(await loaded(engine)) == 2


async def test_an_adapter_outlasts_the_last_step_of_a_request_that_has_left(base, adapters):
    import transformers

    from fma_ray.engines.torch.lora import PeftLoader, load_adapter
    from fma_ray.engines.torch.network import Network

    network = Network(EngineSpec(names=["m"], model=str(base)), transformers.AutoModelForCausalLM)
    adapter = load_adapter(network, adapters["rank-1"])
    may_go_on = threading.Event()

    def step():
        may_go_on.wait()
        return all(parameter.numel() for parameter in adapter.module.parameters())

    had_its_tensors = network.thread.submit(step)
    unloading = asyncio.create_task(PeftLoader(network).unload(adapter))
    asyncio.get_running_loop().call_soon(may_go_on.set)
    await unloading
    assert had_its_tensors.result()


def break_adapter(directory, fault):
    import torch
    from safetensors.torch import load, save

    tensors = load((directory / WEIGHTS).read_bytes())
    config = json.loads((directory / "adapter_config.json").read_text())
    if fault == "shape":
        tensors[f"{LAYER}.lora_A.weight"] = torch.ones(8, 65)
    elif fault == "missing":
        del tensors[f"{LAYER}.lora_B.weight"]
    elif fault == "extra":
        tensors["base_model.model.model.layers.7.mlp.lora_A.weight"] = torch.ones(8, 64)
    elif fault == "base":
        tensors[f"{LAYER}.base_layer.weight"] = torch.ones(64, 64)
    elif fault == "targets":
        config["target_modules"] = ["c_attn"]
    elif fault == "pissa":
        config["init_lora_weights"] = "pissa"
    (directory / WEIGHTS).write_bytes(save(tensors)[: -9 if fault == "truncated" else None])
    (directory / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "do not fit"),
        ("targets", "do not fit"),
        ("missing", "lacks the weights for model.layers.0.self_attn.q_proj"),
        ("extra", "has weights for model.layers.7.mlp"),
        ("base", "replaces its base's model.layers.0.self_attn.q_proj.weight"),
        ("pissa", "init_lora_weights: pissa"),
        ("truncated", "cut short"),
    ],
)
async def test_a_bad_adapter_says_why_and_harms_nothing(
    engine, base, adapters, tmp_path, fault, message
):
    bad = make_adapter(base, tmp_path / "bad", seed=1)
    break_adapter(bad, fault)
    await engine.set_adapters(adapters | {"bad": bad})
    error = (await engine.infer(adapter="bad", prompt=PROMPT)).json()["error"]
    assert error["code"] == "adapter_failed"
    assert message in error["message"]
    await asyncio.gather(
        check(engine, "m", base), check(engine, "rank-1", base, adapters["rank-1"])
    )


async def test_an_embedding_model_has_adapters_too(tmp_path, model_directory):
    import torch
    import transformers

    encoder = model_directory("sentence-transformers/all-MiniLM-L6-v2")
    adapted = save_with_peft(encoder, tmp_path / "a", auto_class="AutoModel")
    tokens = transformers.AutoTokenizer.from_pretrained(encoder)(PROMPT, return_tensors="pt")
    expected = torch.nn.functional.normalize(adapted(**tokens)[0][0].mean(0), dim=0).tolist()
    engine = Torch(encoder, tmp_path)
    await engine.set_adapters({"a": tmp_path / "a"})
    await engine.open()
    for adapter in ("a", ""):
        body = (await engine.infer("/v1/embeddings", adapter=adapter, input=PROMPT)).json()
        assert body["model"] == (adapter or "m")
        assert (body["data"][0]["embedding"] == pytest.approx(expected, abs=1e-4)) == bool(adapter)


_IMPORT_CHECK = """
import asyncio, sys
from pathlib import Path
from tests.engines.torch_engine import Torch

async def main(base, adapter):
    engine = Torch(base, base)
    await engine.set_adapters({})
    await engine.open()
    assert (await engine.infer(prompt="A")).status == 200
    assert "peft" not in sys.modules
    await engine.set_adapters({"a": Path(adapter)})
    while "peft" not in sys.modules:
        await asyncio.sleep(0.01)

asyncio.run(main(*sys.argv[1:]))
"""


def test_peft_is_imported_once_there_is_an_adapter_and_not_before(base, adapters):
    command = [sys.executable, "-c", _IMPORT_CHECK, base, adapters["rank-1"]]
    subprocess.run(command, check=True, timeout=120)
