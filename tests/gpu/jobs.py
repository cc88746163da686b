"""What the GPU tests run in forked workers, so that the tests' own process never touches CUDA."""

import json
import time


def import_libraries():
    import torch  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401


def initialise_cuda():
    import torch

    torch.zeros(1, device="cuda")


def obey(channel, device, tier, folder):
    """Hold a model with random weights. For each order, act, and answer with a line of JSON."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from fma_ray.engines.weights.cpu import CpuWeights
    from fma_ray.engines.weights.gpu import ContiguousGpuWeights

    size = {"hidden_size": 2048, "num_hidden_layers": 8} if device == "cuda" else {}
    small = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 4096}
    config = LlamaConfig(**small | size, num_attention_heads=16, tie_word_embeddings=True)
    model = LlamaForCausalLM(config).eval()
    tensors = [*model.parameters(), *model.buffers()]
    weights = ContiguousGpuWeights(tensors, device) if device == "cuda" else CpuWeights(tensors)
    prompt = torch.arange(1, 9, device=device)[None]
    orders = {
        "size": lambda: sum(parameter.nbytes for parameter in model.parameters()),
        "greedy": lambda: model.generate(prompt, max_new_tokens=16, do_sample=False).tolist(),
        "store": lambda: weights.store(tier, folder),
        "move": lambda: weights.store({"host": "disk", "disk": "host"}[tier], folder),
        "sleep": weights.sleep,
        "wake": weights.wake,
    }
    channel.setblocking(True)
    for line in channel.makefile():
        began = time.perf_counter()
        result = orders[line.strip()]()
        channel.sendall(json.dumps([result, time.perf_counter() - began]).encode() + b"\n")


def preload_as_if_on_a_gpu():
    """Fail if one of the torch engine's imports would initialise CUDA. Needs no GPU."""
    import traceback

    import torch

    from fma_ray.engines.torch import TorchServer

    callers = []

    def initialise():
        callers.append("".join(traceback.format_stack(limit=6)))  # The caller may catch the error.
        raise RuntimeError("CUDA was initialised")

    torch.cuda.is_available = lambda: True
    torch.cuda._lazy_init = initialise
    TorchServer.preload()
    assert not callers, callers[0]
