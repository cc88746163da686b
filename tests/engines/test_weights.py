"""Weight images: storing, moving, sharing, and a disk that fails.

The GPU's classes run on CPU tensors here. tests/gpu runs them on a real GPU.
"""

import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fma_ray.engines.weights.cpu import CpuWeights
from fma_ray.engines.weights.gpu import ContiguousGpuWeights
from fma_ray.launcher.memory import host
from fma_ray.protocol.memory import HOST_IMAGE_NAME

pytestmark = pytest.mark.slow

MIB = 2**20


@pytest.fixture(params=["cpu", "gpu"])
def make_weights(request):
    if request.param == "cpu":
        return CpuWeights
    return lambda tensors: ContiguousGpuWeights(tensors, "cpu")


def make_parameters():
    """Return the same tensors each time: tied, transposed, a view, and of odd sizes and types."""
    torch.manual_seed(0)
    embedding = torch.randn(1024, 2048)
    fused = torch.randn(33, 7).bfloat16()
    packed = torch.randint(255, (1001,), dtype=torch.uint8)
    plain = [embedding, embedding, fused.t(), fused[5:9], packed, torch.tensor(1.5), torch.empty(0)]
    return [torch.nn.Parameter(tensor, requires_grad=False) for tensor in plain]


def are_intact(parameters):
    pairs = zip(parameters, make_parameters(), strict=True)
    return all(torch.equal(a, b) and a.stride() == b.stride() for a, b in pairs)


def open_images(directory):
    """Return the tier and the size of each image that this process has open."""
    by_inode = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        target = str(link.readlink()) if link.exists() else ""
        if target.startswith((f"/memfd:{HOST_IMAGE_NAME}", str(directory))):
            tier = "host" if "memfd" in target else "disk"
            by_inode[link.stat().st_ino] = (tier, link.stat().st_size)
    return sorted(by_inode.values())


def test_every_byte_comes_back_from_each_tier_and_only_one_image_is_held(make_weights, tmp_path):
    parameters = make_parameters()
    weights = make_weights(parameters)
    # The image holds each storage once, padded to a multiple of 64 bytes.
    assert weights.image_bytes == 8 * MIB + 512 + 1024 + 64
    for tier in ("host", "disk", "host"):
        assert "id" in weights.store(tier, tmp_path)
        for _ in range(2):
            weights.sleep()
            weights.wake()
            assert are_intact(parameters)
        assert open_images(tmp_path) == [(tier, weights.image_bytes)]
        assert list(tmp_path.iterdir()) == []
        weights.sleep()  # The next store then moves a sleeper's image.
    assert parameters[0].data_ptr() == parameters[1].data_ptr()  # The tied weights are still tied.


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_equal_weights_share_an_image_and_weights_that_differ_by_a_byte_do_not(
    make_weights, tmp_path, tier
):
    tuned = make_parameters()
    tuned[4][-1] += 1
    parameters = make_parameters()
    first = make_weights(make_parameters())
    replica = make_weights(parameters)
    other = make_weights(tuned)
    ids = [weights.store(tier, tmp_path)["id"] for weights in (first, replica, other)]
    assert ids[0] == ids[1] != ids[2]
    del first  # The image has to outlive the engine that made it.
    replica.sleep()
    replica.wake()
    assert are_intact(parameters)
    assert len(open_images(tmp_path)) == 2


def test_a_stray_write_reaches_no_other_engine(tmp_path):
    overwritten = make_parameters()
    parameters = make_parameters()
    engines = [CpuWeights(overwritten), CpuWeights(parameters)]
    assert len({weights.store("host", tmp_path)["id"] for weights in engines}) == 1
    overwritten[0].zero_()
    assert are_intact(parameters)


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("module", "function", "replacement", "message"),
    [
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * MIB), "has 100 MiB free"),
        (os, "posix_fallocate", no_space, "No space left"),
        (os, "fdatasync", no_space, "No space left"),
    ],
)
def test_a_full_disk_leaves_the_weights_where_they_were(
    make_weights, tmp_path, monkeypatch, module, function, replacement, message
):
    parameters = make_parameters()
    weights = make_weights(parameters)
    weights.store("host", tmp_path)
    weights.sleep()
    monkeypatch.setattr(module, function, replacement)
    assert message in weights.store("disk", tmp_path)["error"]
    weights.wake()
    assert are_intact(parameters)
    assert open_images(tmp_path) == [("host", weights.image_bytes)]


def test_a_gpu_sleep_frees_the_device_and_is_refused_without_an_image(tmp_path):
    parameters = make_parameters()
    weights = ContiguousGpuWeights(parameters, "cpu")
    with pytest.raises(RuntimeError, match="in no image"):
        weights.sleep()
    weights.store("host", tmp_path)
    weights.sleep()
    assert parameters[0].untyped_storage().nbytes() == 0


def test_a_host_image_does_not_count_as_process_memory_too(tmp_path):
    before = host.held_bytes([os.getpid()])
    weights = CpuWeights([torch.ones(64 * MIB, dtype=torch.uint8)])
    assert host.held_bytes([os.getpid()]) - before > 48 * MIB
    weights.store("host", tmp_path)
    assert host.held_bytes([os.getpid()]) - before < 16 * MIB
