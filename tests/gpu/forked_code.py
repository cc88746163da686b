"""The GPU tests' models, and the code that runs in other processes so as to keep CUDA there."""

import json
import time


def import_libraries():
    import torch  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401


def initialise_cuda():
    import torch

    torch.zeros(1, device="cuda")


def run_commands(channel, device, tier, directory):
    """Build a model with random weights, and run each command that arrives on `channel`.

    A command is a line with one word. Its response is a line of JSON: the result and the seconds.
    """
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from fma_ray.engines.weights.cpu import CpuWeights
    from fma_ray.engines.weights.gpu import ContiguousGpuWeights

    on_gpu = device == "cuda"
    config = LlamaConfig(
        hidden_size=2048 if on_gpu else 64,
        num_hidden_layers=8 if on_gpu else 2,
        intermediate_size=4096,
        num_attention_heads=16,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config).eval()
    tensors = [*model.parameters(), *model.buffers()]
    weights = ContiguousGpuWeights(tensors, device) if on_gpu else CpuWeights(tensors)
    prompt = torch.arange(1, 9, device=device)[None]
    other_tier = "disk" if tier == "host" else "host"
    commands = {
        "size": lambda: sum(parameter.nbytes for parameter in model.parameters()),
        "greedy": lambda: model.generate(prompt, max_new_tokens=16, do_sample=False).tolist(),
        "store": lambda: weights.store(tier, directory),
        "move": lambda: weights.store(other_tier, directory),
        "sleep": weights.sleep,
        "wake": weights.wake,
    }
    channel.setblocking(True)
    for line in channel.makefile():
        began = time.perf_counter()
        result = commands[line.strip()]()
        channel.sendall(json.dumps([result, time.perf_counter() - began]).encode() + b"\n")


def _save_tokenizer(directory):
    """Save a tokenizer whose tokens are the words w0, w1, ..., and return its vocabulary."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"w{index}": index for index in range(512)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    return vocabulary


def save_encoder(directory):
    """Save a BERT with random weights, which is served as an embedder."""
    import torch
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(_save_tokenizer(directory)), num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    BertModel(config).save_pretrained(directory)


def save_model(directory, large):
    """Save a Llama with random weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=len(_save_tokenizer(directory)),
        hidden_size=2048 if large else 64,
        intermediate_size=8192 if large else 256,
        num_hidden_layers=16 if large else 4,
        num_attention_heads=16,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if large else "cpu"):
        LlamaForCausalLM(config).save_pretrained(directory)


def preload_as_if_on_a_gpu():
    """Fail if one of the torch engine's imports would initialise CUDA. This needs no GPU."""
    import traceback

    import torch

    from fma_ray.engines.torch.server import TorchServer

    callers = []

    def initialise():
        # The call is recorded as well, because the caller may catch the error.
        callers.append("".join(traceback.format_stack(limit=6)))
        raise RuntimeError("CUDA was initialised")

    torch.cuda.is_available = lambda: True
    torch.cuda._lazy_init = initialise
    TorchServer.preload()
    assert not callers, callers[0]
