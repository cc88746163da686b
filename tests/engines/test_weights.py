"""Images of weights. The GPU's classes run on CPU tensors here; tests/gpu has them on a card."""

import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu_switch
from fma_ray.engines import cpu_linear
from fma_ray.engines.weights.cpu import CpuWeights
from fma_ray.engines.weights.gpu import ContiguousGpuWeights
from fma_ray.launcher import host_memory

pytestmark = pytest.mark.slow

MIB = 2**20
KINDS = {"cpu": CpuWeights, "gpu": lambda tensors: ContiguousGpuWeights(tensors, "cpu")}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def tensors():
    """With the forms that real models have: tied, transposed, a view, odd sizes and odd types."""
    torch.manual_seed(0)
    embedding, fused = torch.randn(1024, 2048), torch.randn(33, 7).bfloat16()
    packed = torch.randint(255, (1001,), dtype=torch.uint8)
    plain = [embedding, embedding, fused.t(), fused[5:9], packed, torch.tensor(1.5), torch.empty(0)]
    return [torch.nn.Parameter(tensor, requires_grad=False) for tensor in plain]


def are_intact(held):
    pairs = zip(held, tensors(), strict=True)
    return all(torch.equal(a, b) and a.stride() == b.stride() for a, b in pairs)


def open_images(folder):
    """The size of each image that this process has open, by its tier."""
    found = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        target = str(link.readlink()) if link.exists() else ""
        if target.startswith(("/memfd:fma-weights", str(folder))):
            found[link.stat().st_ino] = (
                "host" if "memfd" in target else "disk",
                link.stat().st_size,
            )
    return sorted(found.values())


def test_every_byte_comes_back_from_each_tier_and_only_one_image_is_held(kind, tmp_path):
    weights = kind(held := tensors())
    assert weights.image_bytes == 8 * MIB + 512 + 1024 + 64  # Each storage once, padded to 64.
    for tier in ("host", "disk", "host"):
        assert "id" in weights.store(tier, tmp_path)
        for _ in range(2):
            weights.sleep()
            weights.wake()
            assert are_intact(held)
        assert open_images(tmp_path) == [(tier, weights.image_bytes)]
        assert list(tmp_path.iterdir()) == []
        weights.sleep()  # A sleeper's image is what moves.
    assert held[0].data_ptr() == held[1].data_ptr()


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_equal_weights_share_an_image_and_one_other_byte_gets_its_own(kind, tmp_path, tier):
    tuned = tensors()
    tuned[4][-1] += 1
    first, replica, other = kind(tensors()), kind(held := tensors()), kind(tuned)
    ids = [weights.store(tier, tmp_path)["id"] for weights in (first, replica, other)]
    assert ids[0] == ids[1] != ids[2]
    del first
    replica.sleep()
    replica.wake()
    assert are_intact(held)
    assert len(open_images(tmp_path)) == 2


def test_a_stray_write_reaches_no_other_engine(tmp_path):
    careless, held = tensors(), tensors()
    engines = [CpuWeights(careless), CpuWeights(held)]
    assert len({weights.store("host", tmp_path)["id"] for weights in engines}) == 1
    careless[0].zero_()
    assert are_intact(held)


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "said"),
    [
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * MIB), "has 100 MiB free"),
        (os, "posix_fallocate", no_space, "No space left"),
        (os, "fdatasync", no_space, "No space left"),
    ],
)
def test_a_full_disk_leaves_the_weights_where_they_were(
    kind, tmp_path, monkeypatch, owner, name, fault, said
):
    weights = kind(held := tensors())
    weights.store("host", tmp_path)
    weights.sleep()
    monkeypatch.setattr(owner, name, fault)
    assert said in weights.store("disk", tmp_path)["error"]
    weights.wake()
    assert are_intact(held)
    assert open_images(tmp_path) == [("host", weights.image_bytes)]


def test_a_gpu_sleep_frees_the_device_and_is_refused_without_an_image(tmp_path):
    weights = ContiguousGpuWeights(held := tensors(), "cpu")
    with pytest.raises(RuntimeError, match="in no image"):
        weights.sleep()
    weights.store("host", tmp_path)
    weights.sleep()
    assert held[0].untyped_storage().nbytes() == 0


def test_a_host_image_is_not_charged_to_its_process_as_well(tmp_path):
    before = host_memory.held_bytes([os.getpid()])
    weights = CpuWeights([torch.ones(64 * MIB, dtype=torch.uint8)])
    assert host_memory.held_bytes([os.getpid()]) - before > 48 * MIB
    weights.store("host", tmp_path)
    assert host_memory.held_bytes([os.getpid()]) - before < 16 * MIB


@pytest.mark.parametrize("shape", [(0,), (1,), (2,), (1, 7), (32,), (33,), (3, 20)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_cpus_linear_layer_is_torchs(shape, has_bias):
    torch.manual_seed(0)
    x, weight = torch.randn(*shape, 96)[..., :48], torch.randn(19, 48)
    bias = torch.randn(19) if has_bias else None
    product = cpu_linear.linear(x, weight, bias)
    torch.testing.assert_close(product, torch.nn.functional.linear(x, weight, bias))
    assert product.is_contiguous()


def test_the_gpu_benchmark_runs_and_misses_when_nothing_is_freed():
    switch, freed = gpu_switch.compare(4 * MIB, "cpu", lambda: 0)
    assert (switch.value > 0, freed.met) == (True, False)
