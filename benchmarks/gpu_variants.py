"""Time swaps and LoRA adapters on a GPU, through the built-in engine's own network.

This is a part of `gpu_switch`. The model is a Llama with random weights, and every output is
compared with that of transformers. The adapters are left out if `peft` is not installed.
"""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.bare_copy import BareCopy, timed
from benchmarks.figure import Figure, Target, median_ratio
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import SwapCommand
from fma_ray.engines.torch.lora import LoadedAdapter, load_adapter
from fma_ray.engines.torch.network import Network
from fma_ray.protocol.memory import Tier
from fma_ray.units import format_bytes, format_seconds
from testkit.checkpoints import make_adapter, make_base, make_fine_tune

_FINE_TUNES = 2
_ADAPTERS = 5
_ROUNDS = 10
_STEPS = 32  # The length of a request to a loaded adapter.
# An output has to be this many times as close to that of its own weights as to any other.
_MARGIN = 3


def compare(
    directory: Path, device: str, free_bytes: Callable[[], int], **config: Any
) -> Iterator[Figure | str]:
    """Measure both, for a model with these fields in its config. `free_bytes` reads the device."""
    transformers.logging.disable_progress_bar()
    base = make_base(directory / "base", dtype="bfloat16", **config)
    spec = EngineSpec(names=["m"], model=str(base), args=["--dtype", "bfloat16"], device=device)
    network = Network(spec, transformers.AutoModelForCausalLM)
    yield from _swaps(network, base, device, free_bytes)
    if find_spec("peft"):
        yield from _adapters(network, base, device)
    else:
        yield "Adapters have not been measured, because peft is not installed."


def _swaps(
    network: Network, base: Path, device: str, free_bytes: Callable[[], int]
) -> Iterator[Figure | str]:
    """Load each fine-tune, and swap among all. The network ends with the base's weights."""
    tuned = [make_fine_tune(base, base.with_name(f"tuned-{n}"), seed=n) for n in range(_FINE_TUNES)]
    expected = {model: _logits(_plain(model, device)) for model in (base, *tuned)}
    images = {base: network.weights.store(Tier.HOST, "")["id"]}
    size_bytes = network.weights.image_bytes
    copy = BareCopy(size_bytes, device)

    def swap_s(model: Path) -> float:
        def swap() -> None:
            command = SwapCommand(names=["m"], model=str(model), image=images.get(model, ""))
            images[model] = network.swap(command)

        seconds = timed(swap, device)
        _check(_logits(network.module), model, expected)
        return seconds

    swap_s(base)  # The first output allocates the device's workspaces.
    free_before_bytes = _settled(free_bytes, device)
    first_loads_s = [swap_s(model) for model in tuned]
    added_bytes = max(0, free_before_bytes - _settled(free_bytes, device)) / len(tuned)
    rounds = [(swap_s(model), copy.seconds()) for model in [*tuned, base] * _ROUNDS]
    swaps_s, copies_s = zip(*rounds, strict=True)
    size = format_bytes(size_bytes)
    yield Figure(
        measure=f"A swap to a kept image of {size}, against its bare pinned copy",
        ours=_milliseconds(median(swaps_s)),
        baseline=_milliseconds(median(copies_s)),
        value=median_ratio(swaps_s, copies_s),
        target=Target.at_most(1.2, "x"),
    )
    yield Figure(
        measure="Device memory for a further fine-tune",
        ours=format_bytes(added_bytes),
        baseline=size,
        value=100 * added_bytes / size_bytes,
        target=Target.at_most(1, "%"),
    )
    yield f"A first load of {size} took {format_seconds(median(first_loads_s))}."


def _adapters(network: Network, base: Path, device: str) -> Iterator[Figure]:
    import peft

    make = partial(make_adapter, base, rank=16)
    paths = [make(base.with_name(f"adapter-{n}"), seed=n) for n in range(_ADAPTERS)]
    expected = {base: _logits(network.module)}
    for path in paths:
        plain = peft.PeftModel.from_pretrained(_plain(base, device), path)
        expected[path] = _logits(plain)
    gc.collect()
    gc.freeze()  # As an engine does once it has loaded.

    def request_s(module: Any, adapter: LoadedAdapter | None, own: Path, steps: int = 1) -> float:
        began_s = time.perf_counter()
        with adapter.on_device() if adapter else nullcontext():
            outputs = [_logits(module) for _ in range(steps)]
        seconds = time.perf_counter() - began_s
        _check(outputs[-1], own, expected)
        return seconds

    added_s, switches_s = [], []
    for path in paths:
        switch_s = timed(network.weights.sleep, device) + timed(network.weights.wake, device)
        switches_s.append(switch_s + request_s(network.module, None, base))
        began_s = time.perf_counter()
        adapter = load_adapter(network, path)
        load_s = time.perf_counter() - began_s
        first_s, second_s = (request_s(adapter.module, adapter, path) for _ in range(2))
        added_s.append(load_s + first_s - second_s)
    yield Figure(
        measure="Time added to an adapter's first request, against a token after a hot switch",
        ours=_milliseconds(median(added_s)),
        baseline=_milliseconds(median(switches_s)),
        value=median_ratio(added_s, switches_s),
        target=Target.at_most(0.5, "x"),
    )
    ours_s, theirs_s = [], []
    for _ in range(_ROUNDS):
        ours_s.append(request_s(adapter.module, adapter, paths[-1], _STEPS))
        theirs_s.append(request_s(plain, None, paths[-1], _STEPS))
    yield Figure(
        measure=f"{_STEPS} steps of a loaded adapter, slower than plain peft by",
        ours=_milliseconds(median(ours_s)),
        baseline=_milliseconds(median(theirs_s)),
        value=100 * (median_ratio(ours_s, theirs_s) - 1),
        target=Target.at_most(5, "%"),
    )


def _plain(model: Path, device: str) -> Any:
    module: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16")
    return module.to(device)


def _logits(module: Any) -> torch.Tensor:
    """Run one step on a single token, and return its output once that has left the device."""
    with torch.inference_mode():
        logits: torch.Tensor = module(input_ids=torch.tensor([[2]], device=module.device)).logits
        return logits.float().cpu()


def _check(logits: torch.Tensor, own: Path, expected: Mapping[Path, torch.Tensor]) -> None:
    distances = {path: float((logits - each).abs().mean()) for path, each in expected.items()}
    if not _MARGIN * distances.pop(own) < min(distances.values()):
        raise RuntimeError(f"The output for {own.name} did not come from its weights.")


def _settled(free_bytes: Callable[[], int], device: str) -> int:
    """Return the device's free memory, once torch has given back what no tensor uses."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
    return free_bytes()


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"
