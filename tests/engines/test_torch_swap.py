"""The torch engine's swaps between fine-tunes, compared with transformers."""

import asyncio
import gc
import json
import random
import shutil
from pathlib import Path

import pytest

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import DROP_PATH, INFO_PATH, SwapCommand
from fma_ray.engines.torch.driver import SWAPPABLE_MODEL_TYPES, TorchDriver
from fma_ray.protocol.engine_http import SLEEP_PATH, WAKE_PATH
from testkit.checkpoints import make_base, make_fine_tune
from tests.engines.torch_engine import PROMPT, Torch, check, reference

pytestmark = pytest.mark.slow

ENCODERS = {"bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta"}
SMALL_CONFIGS = {
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
}


def change_tensors(directory, change):
    from safetensors.torch import load_file, save_file

    file = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


@pytest.mark.parametrize(
    "options",
    [{"tie_word_embeddings": True, "dtype": "bfloat16"}, {"shard_size": "100KB"}],
    ids=["tied and converted", "sharded"],
)
async def test_every_member_answers_as_transformers_does_in_any_order(tmp_path, options):
    base = make_base(tmp_path / "base", **options)
    members = {
        f"m{seed}": make_fine_tune(base, tmp_path / f"m{seed}", seed=seed) for seed in range(4)
    }
    assert len({tuple(reference(member).logprobs) for member in members.values()}) == len(members)
    engine = Torch(members["m0"], tmp_path / "images", name="m0")
    images = {"m0": await engine.store("host")}
    previous = "m0"
    chooser = random.Random(0)
    for name in chooser.choices(list(members), k=30):
        await engine.drain()
        if is_asleep := chooser.random() < 0.5:
            await engine.control(SLEEP_PATH)
        wakes = not (is_asleep and name in images and chooser.random() < 0.5)
        tier = chooser.choice(["host", "disk"])
        # A swap to a kept image reads no file.
        directory = tmp_path / "absent" if name in images else members[name]
        images[name] = await engine.swap(
            name, directory, image=images.get(name, ""), tier=tier, wake=wakes
        )
        if not wakes:
            images[name] = await engine.store(tier)
            await engine.control(WAKE_PATH)
        await engine.open()
        checks = [check(engine, name, members[name]) for _ in range(2)]
        if previous != name:
            assert (await engine.infer(model=previous, prompt=PROMPT)).status == 404
            if chooser.random() < 0.2:
                await engine.control(DROP_PATH, id=images.pop(previous))
        await asyncio.gather(*checks)
        previous = name


async def test_a_swapped_in_model_no_longer_needs_its_files(tmp_path):
    base = make_base(tmp_path / "base")
    tuned = make_fine_tune(base, tmp_path / "tuned", seed=1)
    copy = shutil.copytree(tuned, tmp_path / "copy")
    engine = Torch(base, tmp_path)
    await engine.store("host")
    image = await engine.swap("copy", copy)
    assert str(copy) not in Path("/proc/self/maps").read_text()
    (copy / "model.safetensors").write_bytes(b"")
    await engine.open()
    await check(engine, "copy", tuned)
    assert await engine.swap("tuned", tuned) == image


def save_random_model(directory, model_type, seed):
    """Save a tiny model in which every float differs by seed, also in its persistent buffers."""
    import torch
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}
    more = {"intermediate_size": 32, "num_key_value_heads": 2, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, **more, **SMALL_CONFIGS.get(model_type, {})
    )
    is_encoder = model_type in ENCODERS
    auto_class = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    model = auto_class.from_config(config)
    torch.manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.3)
    model.to(torch.bfloat16).save_pretrained(directory)
    return auto_class


@pytest.mark.parametrize("model_type", sorted(SWAPPABLE_MODEL_TYPES))
def test_a_swap_gives_exactly_what_a_start_does_for_each_type_that_may_share(tmp_path, model_type):
    import torch

    from fma_ray.engines.torch.network import Network

    def start(seed):
        auto_class = save_random_model(tmp_path / str(seed), model_type, seed)
        spec = EngineSpec(names=["m"], model=str(tmp_path / str(seed)), args=["--dtype", "float32"])
        return Network(spec, auto_class)

    def output(network):
        return network.module(input_ids=torch.arange(2, 12)[None])[0]

    network = start(0)
    gc.freeze()  # As an engine does. Otherwise each first load searches all of this process.
    first, second = output(network), output(start(1))
    assert network.can_swap
    assert TorchDriver().why_no_swap(tmp_path / "1", []) is None
    assert not torch.equal(first, second)
    image = network.weights.store("host", tmp_path)["id"]
    network.swap(SwapCommand(names=["m"], model=str(tmp_path / "1")))
    assert torch.equal(output(network), second)
    network.swap(SwapCommand(names=["m"], model="", image=image))
    assert torch.equal(output(network), first)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing tensor", "lacks model.norm.weight"),
        ("other shape", "could not be loaded"),
        ("untied", "ties lm_head.weight"),
        ("truncated", "could not be loaded"),
        ("deleted", "could not be loaded"),
        ("unknown image", "keeps no weight image"),
    ],
)
async def test_a_bad_checkpoint_fails_the_swap_and_the_engine_answers_no_more(
    tmp_path, fault, message
):
    base = make_base(tmp_path / "base", tie_word_embeddings=True)
    bad = make_fine_tune(base, tmp_path / "bad", seed=1)
    file, norm, embedding = (
        bad / "model.safetensors",
        "model.norm.weight",
        "model.embed_tokens.weight",
    )
    if fault == "missing tensor":
        change_tensors(bad, lambda tensors: tensors.pop(norm))
    elif fault == "other shape":
        change_tensors(bad, lambda tensors: tensors.update({norm: tensors[norm][:1]}))
    elif fault == "untied":
        change_tensors(bad, lambda tensors: tensors.update({"lm_head.weight": -tensors[embedding]}))
    elif fault == "truncated":
        file.write_bytes(file.read_bytes()[:-100])
    elif fault == "deleted":
        file.unlink()
    engine = Torch(base, tmp_path)
    await engine.store("host")
    with pytest.raises(AssertionError, match=message):
        await engine.swap("bad", bad, image="1" if fault == "unknown image" else "")
    await engine.open()
    for name in ("m", "bad"):
        assert (await engine.infer(model=name, prompt=PROMPT)).status == 404


async def test_an_engine_whose_checkpoint_lacked_a_tensor_does_not_swap(tmp_path):
    base = make_base(tmp_path / "base")
    assert (await Torch(base, tmp_path).control(INFO_PATH))["can_swap"]
    change_tensors(base, lambda tensors: tensors.pop("model.norm.weight"))
    assert not (await Torch(base, tmp_path).control(INFO_PATH))["can_swap"]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"auto_map": {"AutoModel": "model.Model"}}, "its own code"),
        ({"model_type": "rwkv"}, "of the type rwkv"),
    ],
)
def test_a_model_for_which_swaps_are_not_shown_to_be_right_does_not_share(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    assert reason in TorchDriver().why_no_swap(tmp_path, ["--trust-remote-code"])
