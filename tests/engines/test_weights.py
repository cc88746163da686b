"""Weight images: storing, moving, sharing, swapping, and a disk that fails.

The GPU's classes run on CPU tensors here. tests/gpu runs them on a real GPU.
"""

import errno
import gc
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from fma_ray.engines.weights import image_file
from fma_ray.engines.weights.cpu import CpuWeights, release_freed_memory
from fma_ray.engines.weights.gpu import ContiguousGpuWeights
from fma_ray.engines.weights.image_file import ImageFile
from fma_ray.engines.weights.proof import require_all_written
from fma_ray.launcher.memory import host
from fma_ray.protocol.memory import HOST_IMAGE_NAME, Tier

pytestmark = pytest.mark.slow

MIB = 2**20
_EARLIER_FILES = set()  # Those that this process had open before these tests.


@pytest.fixture(scope="module", autouse=True)
def _leave_out_the_images_of_other_files_engines():
    gc.collect()
    _EARLIER_FILES.update(open_files())


@pytest.fixture(params=["cpu", "gpu"])
def make_weights(request):
    if request.param == "cpu":
        return CpuWeights
    return lambda tensors: ContiguousGpuWeights(tensors, "cpu")


def make_parameters(seed=0):
    """Return the same tensors each time: tied, transposed, a view, and of odd sizes and types."""
    torch.manual_seed(seed)
    embedding = torch.randn(1024, 2048)
    fused = torch.randn(33, 7).bfloat16()
    packed = torch.randint(255, (1001,), dtype=torch.uint8)
    plain = [embedding, embedding, fused.t(), fused[5:9], packed, torch.tensor(1.5), torch.empty(0)]
    return [torch.nn.Parameter(tensor, requires_grad=False) for tensor in plain]


def are_intact(parameters, seed=0):
    pairs = zip(parameters, make_parameters(seed), strict=True)
    return all(torch.equal(a, b) and a.stride() == b.stride() for a, b in pairs)


def writer(parameters, seed):
    """Return a function that loads the values of another seed in place, and proves it."""

    def write():
        with require_all_written({str(index): tensor for index, tensor in enumerate(parameters)}):
            for parameter, values in zip(parameters, make_parameters(seed), strict=True):
                parameter.data.copy_(values)

    return write


def open_files():
    """Return the size of each file that this process has open, by its path and its id."""
    sizes = {}
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):  # It has been closed meanwhile.
            stat = link.stat()
            sizes[str(link.readlink()), f"{stat.st_dev}:{stat.st_ino}"] = stat.st_size
    return sizes


def open_images(directory):
    """Return the tier and the size of each image that these tests have open."""
    return sorted(
        ("host" if "memfd" in path else "disk", size)
        for (path, file_id), size in open_files().items()
        if path.startswith((f"/memfd:{HOST_IMAGE_NAME}", str(directory)))
        and (path, file_id) not in _EARLIER_FILES
    )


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
    gc.collect()  # Earlier tests' models must not be freed between two measurements.
    release_freed_memory()  # Nor may the new tensor take memory that they have left.
    before = host.held_bytes([os.getpid()])
    weights = CpuWeights([torch.ones(64 * MIB, dtype=torch.uint8)])
    assert host.held_bytes([os.getpid()]) - before > 48 * MIB
    weights.store("host", tmp_path)
    assert host.held_bytes([os.getpid()]) - before < 16 * MIB


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_each_kept_image_comes_back_exactly_awake_or_asleep(make_weights, tmp_path, tier):
    parameters = make_parameters()
    weights = make_weights(parameters)
    ids = [weights.store("host", tmp_path)["id"]]
    for seed in (1, 2):
        ids.append(weights.load(writer(parameters, seed), tier, tmp_path))
        assert are_intact(parameters, seed)
    for seed, sleeps in [(0, False), (2, True), (2, False), (1, False), (0, True), (1, True)]:
        if sleeps:
            weights.sleep()
        weights.select(ids[seed])
        weights.wake()
        assert are_intact(parameters, seed)
    assert [tier for tier, _ in open_images(tmp_path)] == [tier, tier, "host"]
    assert parameters[0].data_ptr() == parameters[1].data_ptr()


def test_an_image_is_freed_when_it_is_dropped_or_not_kept(make_weights, tmp_path):
    parameters = make_parameters()
    weights = make_weights(parameters)
    first = weights.store("host", tmp_path)["id"]
    second, third = (weights.load(writer(parameters, seed), "host", tmp_path) for seed in (1, 2))
    with pytest.raises(ValueError, match="in use"):
        weights.drop(third)
    weights.drop(first)
    assert len(open_images(tmp_path)) == 2
    with pytest.raises(LookupError):
        weights.select(first)
    for _ in range(2):  # The second time, the previous image is the selected one, and has to stay.
        weights.select(second, keep_previous=False)
        assert len(open_images(tmp_path)) == 1

    def write():
        assert second not in {file_id for _, file_id in open_files()}
        writer(parameters, 3)()

    weights.load(write, "host", tmp_path, keep_previous=False)
    assert len(open_images(tmp_path)) == 1
    assert are_intact(parameters, 3)


def test_a_load_of_equal_weights_shares_the_image_of_this_or_another_engine(make_weights, tmp_path):
    other_engine = make_weights(make_parameters(1))
    theirs = other_engine.store("host", tmp_path)["id"]
    parameters = make_parameters()
    weights = make_weights(parameters)
    own = weights.store("host", tmp_path)["id"]
    assert weights.load(writer(parameters, 1), "host", tmp_path) == theirs
    assert weights.load(writer(parameters, 0), "host", tmp_path) == own
    assert len(open_images(tmp_path)) == 2
    assert are_intact(parameters)


def test_a_stray_write_after_a_load_reaches_no_other_engine(tmp_path):
    overwritten, parameters = make_parameters(), make_parameters(1)
    loader, other = CpuWeights(overwritten), CpuWeights(parameters)
    loader.store("host", tmp_path)
    loaded = loader.load(writer(overwritten, 1), "host", tmp_path)
    assert other.store("host", tmp_path)["id"] == loaded
    overwritten[0].zero_()
    assert are_intact(parameters, 1)


def test_a_load_that_replaces_a_tensor_is_refused(make_weights, tmp_path):
    parameters = make_parameters()
    weights = make_weights(parameters)
    weights.store("host", tmp_path)
    with pytest.raises(RuntimeError, match="replaced a tensor"):
        weights.load(lambda: setattr(parameters[5], "data", torch.tensor(2.0)), "host", tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_unwritten_value_is_found_and_no_written_one_is_mistaken_for_it(dtype):
    values = torch.tensor([0.0, -1.0, torch.inf, -torch.inf, torch.nan] * 999)
    tensors = {
        "whole": torch.zeros(len(values), dtype=dtype),
        "partial": torch.zeros(len(values), dtype=dtype),
        "counts": torch.zeros(2, dtype=torch.int64),
        "flags": torch.zeros(2, dtype=torch.bool),
    }

    def write():
        with require_all_written(tensors):
            tensors["whole"].copy_(values)
            tensors["partial"][:-1] = 1
            tensors["counts"].copy_(torch.tensor([-27, 5]))

    with pytest.raises(RuntimeError, match=r"left 2 .* partial, flags\."):
        write()


def finished_image(blocks):
    image = ImageFile.create(Tier.HOST, Path(), list(map(len, blocks)), shared=False)
    for index, block in enumerate(blocks):
        image.write(index, block)
    image.finish()
    return image


@pytest.mark.parametrize("changed", [slice(None), slice(7, 8)], ids=["a block", "a byte"])
def test_few_of_a_hundred_similar_images_are_compared_in_full(monkeypatch, changed):
    def blocks(number):
        embedding, last = torch.ones(2, 4096, dtype=torch.uint8)
        last[changed] = number
        return [embedding, last]

    images = [finished_image(blocks(number)) for number in range(100)]
    compare = Mock(wraps=image_file._first_difference)
    monkeypatch.setattr(image_file, "_first_difference", compare)
    assert ImageFile.find(Tier.HOST, Path(), blocks(99), shared=False).id == images[99].id
    assert compare.call_count <= 2


def test_an_image_is_not_shared_while_it_is_being_written():
    zeros = [torch.zeros(4096, dtype=torch.uint8)]
    image = ImageFile.create(Tier.HOST, Path(), [4096], shared=False)
    assert ImageFile.find(Tier.HOST, Path(), zeros, shared=False) is None
    image.finish()
    assert ImageFile.find(Tier.HOST, Path(), zeros, shared=False).id == image.id
