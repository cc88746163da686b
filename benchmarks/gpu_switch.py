"""Time a switch on a GPU, against the bare copy of its weights from pinned memory.

It needs only torch, transformers and NVML: `python -m benchmarks.gpu_switch [GIB]`. Two sets of
weights alternate, through the built-in engine's own code. vLLM's worker uses the same weight image.
After that, `gpu_variants` times swaps and adapters.
"""

import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch

from benchmarks import gpu_variants
from benchmarks.bare_copy import BareCopy, timed
from benchmarks.figure import COLUMNS, Figure, Target, median_ratio, table
from fma_ray import devices
from fma_ray.engines.weights.gpu import ContiguousGpuWeights
from fma_ray.errors import FmaError
from fma_ray.protocol.memory import Tier
from fma_ray.units import format_bytes

DEFAULT_GIB = 8.0
_TENSORS = 256  # About as many as a model of that size has.
_ROUNDS = 10
# The model for swaps and adapters has 16 such layers by default, which take about 2 GiB.
_LAYER = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_LAYERS_PER_GIB = 2


def compare(size_bytes: int, device: str, free_bytes: Callable[[], int]) -> Iterator[Figure]:
    """Time switches and bare copies. `free_bytes` reads the device's free memory."""
    models = [_sleeping_model(size_bytes, device) for _ in range(2)]
    size_bytes = models[0][0].image_bytes
    copy = BareCopy(size_bytes, device)
    gc.freeze()  # As an engine does once it has loaded.
    models[0][0].wake()
    switches_s, copies_s, freed = [], [], []
    for number in range(_ROUNDS):
        leaving, _, _ = models[number % 2]
        coming, tensors, sums = models[1 - number % 2]
        before = free_bytes()
        sleep_s = timed(leaving.sleep, device)
        freed.append(free_bytes() - before)
        switches_s.append(sleep_s + timed(coming.wake, device))
        copies_s.append(copy.seconds())
        if _sums(tensors) != sums:
            raise RuntimeError("A wake brought back other weights than had gone to sleep.")
    size = format_bytes(size_bytes)
    title = f"A switch of {size} of weights, against their bare pinned copy"
    yield Figure(
        measure=title,
        ours=f"{median(switches_s) * 1000:.0f} ms",
        baseline=f"{median(copies_s) * 1000:.0f} ms",
        value=median_ratio(switches_s, copies_s),
        target=Target.at_most(1.2, "x"),
    )
    title, fraction = "Device memory that a sleep frees", 100 * median(freed) / size_bytes
    yield Figure(
        measure=title,
        ours=format_bytes(median(freed)),
        baseline=size,
        value=fraction,
        target=Target.at_least(99, "%"),
    )


def on_first_gpu(size_gib: float = DEFAULT_GIB) -> Iterator[Figure | str]:
    """Run the comparisons on the first GPU. Raise FmaError where there is none."""
    if not (devices.find_gpus() and torch.cuda.is_available()):
        raise FmaError("no_device", "torch finds no GPU.")
    [gpu] = devices.find_gpus([f"GPU-{torch.cuda.get_device_properties(0).uuid}"])

    def free_bytes() -> int:
        return devices.read_memory(gpu).free_bytes

    # One model and the baseline's buffer are on the card at once.
    size_bytes = int(min(size_gib * 2**30, free_bytes() / 3))
    print(f"On {gpu.name}.", file=sys.stderr)
    yield from compare(size_bytes, "cuda", free_bytes)
    layers = max(1, round(_LAYERS_PER_GIB * size_bytes / 2**30))
    with tempfile.TemporaryDirectory(prefix="fma-bench-") as directory:
        config = _LAYER | {"num_hidden_layers": layers}
        yield from gpu_variants.compare(Path(directory), "cuda", free_bytes, **config)


def _sleeping_model(
    size_bytes: int, device: str
) -> tuple[ContiguousGpuWeights, list[torch.Tensor], list[int]]:
    """Return sleeping random weights, their tensors, and checksums of those."""
    count = size_bytes // _TENSORS // 4
    tensors = [torch.randint(2**31 - 1, (count,), dtype=torch.int32) for _ in range(_TENSORS)]
    sums = _sums(tensors)
    weights = ContiguousGpuWeights(tensors, device)
    if error := weights.store(Tier.HOST, tempfile.gettempdir()).get("error"):
        raise RuntimeError(error)
    weights.sleep()
    return weights, tensors, sums


def _sums(tensors: list[torch.Tensor]) -> list[int]:
    return [int(tensor.sum()) for tensor in tensors]


def _main(arguments: list[str]) -> int:
    """Print each result as it comes, and return 1 if a target is missed."""
    missed, notes = False, []
    print(table(COLUMNS))
    for found in on_first_gpu(*map(float, arguments)):
        if isinstance(found, Figure):
            print(found, flush=True)
            missed |= not found.met
        else:
            notes.append(found)
    print("", *notes, sep="\n")
    return int(missed)


if __name__ == "__main__":
    try:
        sys.exit(_main(sys.argv[1:]))
    except FmaError as error:
        sys.exit(f"This benchmark needs an NVIDIA GPU. {error}")
