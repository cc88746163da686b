"""The checks of test_swapping.py. They run in a process of their own, which may use CUDA."""

import gc
import random
import time
from pathlib import Path

import torch
import transformers

from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import SwapCommand
from fma_ray.engines.torch.lora import load_adapter
from fma_ray.engines.torch.network import Network
from testkit.checkpoints import make_adapter, make_base, make_fine_tune

LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}


def start(directory, device):
    """Return a base's directory, and a network that has started from it."""
    size = LARGE if device == "cuda" else {}
    base = make_base(Path(directory, "base"), tie_word_embeddings=True, dtype="bfloat16", **size)
    spec = EngineSpec(names=["m"], model=str(base), args=["--dtype", "float32"], device=device)
    return base, Network(spec, transformers.AutoModelForCausalLM)


@torch.no_grad()
def logprobs(module):
    prompt = torch.arange(2, 18, device=module.device)[None]
    return module(input_ids=prompt).logits.log_softmax(-1).cpu()


def expected_logprobs(model, device, adapter=None):
    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        import peft

        module = peft.PeftModel.from_pretrained(module, adapter, torch_device="cpu")
    return logprobs(module.to(device))


def assert_matches(module, expected, name):
    """Assert that the module's output is close to that of `name`, and to no other's."""
    actual = logprobs(module)
    close = [each for each in expected if torch.allclose(actual, expected[each], atol=0.01)]
    assert close == [name], (name, close, (actual - expected[name]).abs().max())


def device_bytes(device):
    """Return what tensors take on the GPU, without the workspaces of cuBLAS."""
    if device != "cuda":
        return 0
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


def check_swaps(directory, device):
    base, network = start(directory, device)
    members = {"base": base}
    for seed, tier in enumerate(["host", "disk"]):
        members[tier] = make_fine_tune(base, Path(directory, tier), seed=seed)
    expected = {name: expected_logprobs(model, device) for name, model in members.items()}
    images = {"base": network.weights.store("host", directory)["id"]}
    awake_bytes = device_bytes(device)
    steps = [(name, sleeps) for name in members for sleeps in (False, True)] * 2
    random.Random(0).shuffle(steps)
    for name, sleeps in steps:
        if sleeps:
            network.weights.sleep()
        kind = "kept image" if name in images else "first load"
        command = SwapCommand(
            names=[name],
            model=str(members[name]),
            image=images.get(name, ""),
            tier="disk" if name == "disk" else "host",
            directory=directory,
        )
        began_s = time.perf_counter()
        images[name] = network.swap(command)
        taken_ms = (time.perf_counter() - began_s) * 1000
        print(f"{name} on {device}, {kind}, {'asleep' if sleeps else 'awake'}: {taken_ms:.1f} ms")
        assert_matches(network.module, expected, name)
        assert device_bytes(device) <= awake_bytes
    network.swap(SwapCommand(names=["base"], model="", image=images["base"]))
    network.weights.drop(images["host"])  # On a GPU, this also unpins it.
    assert_matches(network.module, expected, "base")


def check_adapters(directory, device):
    base, network = start(directory, device)
    paths = {
        rank: make_adapter(base, Path(directory, str(rank)), seed=rank, rank=rank)
        for rank in (4, 64)
    }
    expected = {rank: expected_logprobs(base, device, path) for rank, path in paths.items()}
    expected["base"] = expected_logprobs(base, device)
    base_bytes = device_bytes(device)
    adapters = {rank: load_adapter(network, path) for rank, path in paths.items()}
    network.weights.store("host", directory)
    for _ in range(2):
        for rank, adapter in adapters.items():
            with adapter.on_device():
                assert_matches(adapter.module, expected, rank)
            assert_matches(network.module, expected, "base")
        assert device_bytes(device) <= base_bytes  # An idle adapter takes none of the GPU.
        network.weights.sleep()
        network.weights.wake()
