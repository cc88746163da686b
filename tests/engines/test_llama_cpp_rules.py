"""The llama.cpp driver reads a model's kind and memory from its header, and fits it to a share."""

import re
import subprocess
from dataclasses import replace

import pytest

from fma_ray.capacity.auto_shares import DevicePool
from fma_ray.capacity.needs import Memory
from fma_ray.engines.driver_registry import LLAMA_CPP
from fma_ray.engines.llama_cpp import estimate, flags
from fma_ray.engines.node_hardware import NodeHardware
from fma_ray.launcher.memory.share_fit import ShareFit
from fma_ray.model_files import gguf_files, summary
from fma_ray.model_files.gguf_files import GgufModel
from fma_ray.protocol.profile import CacheShape
from fma_ray.protocol.shares import DeviceCapacity, Share
from testkit import gguf_models
from testkit.processes import LLAMA_SERVER, environment, running, unused_port

GIB, MIB = 2**30, 2**20
CPU = NodeHardware(
    on_gpu=False, memory_bytes=16 * GIB, cores=8, cpu_slots=2, numa_nodes=1, has_bfloat16=False
)


def header(architecture, file_gib=1.0, tensors=(), **settings):
    """Describe a model by its header's settings, with `__` for each dot in a key."""
    metadata = {f"{architecture}.{key.replace('__', '.')}": v for key, v in settings.items()}
    metadata |= {"general.architecture": architecture, "tokenizer.ggml.tokens": 128_256}
    return GgufModel(
        metadata=metadata, tensor_names=frozenset(tensors), file_bytes=int(file_gib * GIB)
    )


def network(architecture, layers, width, heads, kv_heads, context=131_072, **more):
    sizes = {"block_count": layers, "embedding_length": width, "context_length": context}
    attention = {"attention__head_count": heads, "attention__head_count_kv": kv_heads}
    return header(architecture, **sizes, **attention, **more)


def head_lengths(key, value):
    return {"attention__key_length": key, "attention__value_length": value}


LLAMA_8B = network("llama", 32, 4096, 32, 8, feed_forward_length=14_336, file_gib=4.6)
# Each model, and what it caches for one token: in its full layers, and in those with a window.
CACHES = {
    "Llama-3.1-8B": (LLAMA_8B, 131_072, 0),
    "Qwen3-0.6B": (network("qwen3", 28, 1024, 16, 8, **head_lengths(128, 128)), 114_688, 0),
    "gemma-3-27b": (
        network(
            "gemma3", 62, 5376, 32, 16, attention__sliding_window=1024, **head_lengths(128, 128)
        ),
        10 * 8192,
        52 * 8192,
    ),
    "gpt-oss-20b": (
        network("gpt-oss", 24, 2880, 64, 8, attention__sliding_window=128, **head_lengths(64, 64)),
        12 * 2048,
        12 * 2048,
    ),
    "DeepSeek-V3": (
        network(
            "deepseek2", 61, 7168, 128, 1, attention__key_length_mla=192, **head_lengths(576, 512)
        ),
        70_272,
        0,
    ),
    "Qwen3-Next-80B": (
        network("qwen3next", 48, 2048, 16, 2, full_attention_interval=4, **head_lengths(256, 256)),
        12 * 2048,
        0,
    ),
    "Jamba-Mini": (network("jamba", 32, 4096, 32, [0, 0, 0, 0, 8, 0, 0, 0] * 4), 4 * 4096, 0),
}


@pytest.mark.parametrize(("model", "whole", "windowed"), CACHES.values(), ids=CACHES)
def test_the_cache_follows_the_architecture(model, whole, windowed):
    cache = estimate.profile(model, [], on_gpu=True).cache
    assert (cache.bytes_per_token, cache.windowed_bytes_per_token) == (whole, windowed)


@pytest.mark.parametrize(
    ("architecture", "args"),
    [
        ("llama", ""),
        ("llama", "-c 8192 -np 2 -ctk q8_0 -ctv f32 -fa on"),
        ("llama", "-c 8192 -np 2 -kvu"),
        ("gemma2", ""),
        ("gemma2", "-c 16384 -np 2"),
        ("gemma2", "--swa-full"),
    ],
)
def test_the_estimate_agrees_with_what_llama_server_allocates(tmp_path, architecture, args):
    file = gguf_models.make_chat(tmp_path / "m.gguf", context=16_384, architecture=architecture)
    profile = LLAMA_CPP.profile(summary.read(file), args.split(), CPU)
    command = [LLAMA_SERVER, "-m", file, "--port", str(unused_port()), "-lv", "4", "-fit", "off"]
    with running([*command, *args.split()], tmp_path / "log", environment()) as server:
        server.expect("server is listening")

    def logged_bytes(buffer):
        return MIB * sum(map(float, re.findall(rf"{buffer} size = +([\d.]+) MiB", server.output)))

    assert f"new slot, n_ctx = {profile.max_model_len}\n" in server.output
    estimated = profile.cache.sequence_bytes(profile.max_model_len)
    assert estimated == pytest.approx(logged_bytes("KV buffer"), rel=0.01)
    assert 0 < logged_bytes("compute buffer") < profile.overhead_bytes


@pytest.mark.parametrize(
    ("model", "args", "kind"),
    [
        (header("qwen3"), "", "generate"),
        (header("qwen3"), "--embedding", "embed"),
        (header("qwen3", pooling_type=3), "", "embed"),
        (header("qwen3", pooling_type=4), "", "rerank"),
        (header("bert", attention__causal=False), "", "embed"),
        (header("bert", attention__causal=False), "--embeddings --pooling rank", "rerank"),
        (header("bert", pooling_type=2, tensors=["cls.weight"]), "", "embed"),
        (header("jina-bert-v2", tensors=["cls.weight"]), "", "rerank"),
    ],
)
def test_the_kind_comes_from_the_flags_or_else_the_header(model, args, kind):
    assert estimate.kind_of(model, args.split()) == kind


@pytest.mark.parametrize(
    "make", [gguf_models.make_chat, gguf_models.make_embedder, gguf_models.make_reranker]
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_default_flags_do_not_change_the_profile(tmp_path, make, on_gpu):
    file, hardware = make(tmp_path / "m.gguf", context=16_384), replace(CPU, on_gpu=on_gpu)
    (tmp_path / "mmproj-m.gguf").write_bytes(b"projector")
    defaults = LLAMA_CPP.default_args(hardware, file, [])
    profile = LLAMA_CPP.profile(summary.read(file), [], hardware)
    assert LLAMA_CPP.profile(summary.read(file), defaults, hardware) == profile
    assert estimate.kind_by_flags(defaults) == profile.kind
    assert flags.value(defaults, flags.PROJECTOR) == str(tmp_path / "mmproj-m.gguf")
    assert flags.number(defaults, flags.THREADS) == (None if on_gpu else 4)


@pytest.mark.parametrize(
    ("args", "has_size"),
    [("-ngl 99", True), ("-ngl all", True), ("-ngl 20", False), ("--n-cpu-moe 8", False)],
)
def test_a_model_that_its_flags_divide_between_gpu_and_host_has_no_size(args, has_size):
    assert bool(estimate.profile(LLAMA_8B, args.split(), on_gpu=True).weight_bytes) == has_size


@pytest.mark.parametrize("value", [0, -1, "many", 1.5, [], [None], 2**40])
@pytest.mark.parametrize("key", [key for key in LLAMA_8B.metadata if key.startswith("llama.")])
def test_a_senseless_number_in_the_header_gives_no_senseless_estimate(key, value):
    model = replace(LLAMA_8B, metadata={**LLAMA_8B.metadata, key: value})
    profile = estimate.profile(model, [], on_gpu=True)
    assert profile.cache.sequence_bytes(1) >= 0
    assert profile.weight_bytes or profile.cache == CacheShape()


def flags_in(share, args="", gpu_gib=80):
    """Return the flags that fit Llama-3.1-8B to a share of a GPU."""
    capacity = DeviceCapacity(memory_bytes=gpu_gib * GIB)
    pool = DevicePool(capacity=capacity, memory=Memory.of_gpu(capacity), count=2, most_together=2)
    profile = estimate.profile(LLAMA_8B, args.split(), on_gpu=True)
    fit = ShareFit(estimate=profile, profile=profile, share=share, is_automatic=True, pool=pool)
    return LLAMA_CPP.cache_args(fit.room, args.split(), {})


def test_a_model_with_room_has_its_whole_context_and_all_layers_on_the_gpu():
    assert flags_in(Share()) == ["--ctx-size", "131072", "--gpu-layers", "999"]
    assert flags_in(Share(), "-np 2")[:2] == ["--ctx-size", "262144"]
    assert flags_in(Share(), "-c 4096 -ngl all") == []


def test_a_smaller_share_lowers_the_context_first_and_then_leaves_layers_on_the_host():
    shares = [Share(size_bytes=gib * GIB) for gib in (12, 8, 6, 4, 2)]
    chosen = [flags_in(share) for share in shares]
    contexts = [flags.number(args, flags.CONTEXT) for args in chosen]
    layers = [flags.number(args, flags.GPU_LAYERS) for args in chosen]
    assert 131_072 > contexts[0] > contexts[1] > contexts[2] == contexts[4] == 4096
    assert layers[0] == layers[1] == 999
    assert 32 > layers[2] > layers[3] > layers[4] >= 0
    for share, context, count in zip(shares, contexts, layers, strict=True):
        on_gpu = (LLAMA_8B.file_bytes + 131_072 * context) * min(count, 32) / 32
        assert on_gpu + share.context_bytes < share.size_bytes


def test_a_context_that_the_flags_set_costs_layers_instead():
    [flag, layers] = flags_in(Share(size_bytes=12 * GIB), "-c 131072")
    assert (flag, 0 < int(layers) < 32) == ("--gpu-layers", True)


def test_the_files_in_flags_belong_to_the_revision():
    args = "--lora a.gguf,b.gguf --lora-scaled c.gguf:0.5 --chat-template-file t.jinja -c 9"
    assert LLAMA_CPP.input_paths(args.split()) == ["a.gguf", "b.gguf", "c.gguf", "t.jinja"]


@pytest.mark.parametrize("flag", ["--port", "-m", "-hf", "--api_key", "--alias", "--version"])
def test_a_flag_that_fma_ray_owns_is_refused(flag):
    with pytest.raises(ValueError, match=f"cannot hold {flag.replace('_', '-')}, because"):
        LLAMA_CPP.check_args([flag, "x"])


def test_llama_server_has_every_flag_that_the_driver_knows():
    usage = subprocess.run([LLAMA_SERVER, "--help"], capture_output=True, text=True).stdout
    groups = [value for value in vars(flags).values() if isinstance(value, tuple)]
    known = {spelling for group in (*groups, *flags.REFUSED.values()) for spelling in group}
    assert known - set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage)) == set()


def test_a_file_that_cannot_be_read_has_the_default_profile(tmp_path):
    assert gguf_files.describe(tmp_path / "absent.gguf") is None
    assert LLAMA_CPP.profile(summary.read(tmp_path / "absent.gguf"), [], CPU).kind is None
