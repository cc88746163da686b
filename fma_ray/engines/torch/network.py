"""The torch engine's network on its device, whose weights can sleep and can be swapped.

This needs only torch and transformers, so a GPU machine with nothing else installed can test it.
"""

import copy
import gc
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fma_ray.engines import cpu_linear
from fma_ray.engines.base import EngineSpec
from fma_ray.engines.driver import SwapCommand
from fma_ray.engines.torch.flags import parse_args
from fma_ray.engines.weights.cpu import CpuWeights, release_freed_memory
from fma_ray.engines.weights.gpu import ContiguousGpuWeights
from fma_ray.engines.weights.image_backed import ImageBackedWeights
from fma_ray.engines.weights.proof import require_all_written
from fma_ray.model_files import checkpoint


class Network:
    """A `transformers` network, as `module`, with the `weights` that back it. Its methods block.

    `auto_class` loads it, such as `AutoModelForCausalLM`. An engine runs its steps in `thread`. The
    network calls `before_layer` as it computes, which may raise an error to interrupt the step.
    """

    def __init__(self, spec: EngineSpec, auto_class: Any) -> None:
        args = parse_args(spec.args)
        self._dtype: str = args.dtype
        self._is_on_cpu = spec.device == "cpu"
        self._read = partial(
            auto_class.from_pretrained,
            trust_remote_code=args.trust_remote_code,
            output_loading_info=True,
        )
        module, report = self._read(spec.model, dtype=self._dtype)
        self.module: Any = module.requires_grad_(False)
        self.missing_tensors: set[str] = report["missing_keys"]  # transformers makes them up.
        self.can_swap = not self.missing_tensors  # The group's other checkpoints lack them too.
        self.weights = _prepare_for_cpu(module) if self._is_on_cpu else _move_to_gpu(module, spec)
        self.thread = ThreadPoolExecutor(1)
        self.before_layer: Callable[[], None] = lambda: None
        for layer in (module, *_layers(module)):
            layer.register_forward_pre_hook(lambda *_: self.before_layer())

    def swap(self, command: SwapCommand) -> str:
        """Replace the weights, and return their image's id. After an error, they are in doubt."""
        if command.image:
            self.weights.select(command.image, keep_previous=command.keep_previous)
            if command.wake:
                self.weights.wake()
            return command.image
        if not self._is_on_cpu:
            self.weights.wake()  # A GPU's image also has the buffers that no checkpoint holds.
        write = partial(self._write_checkpoint, Path(command.model))
        image_id = self.weights.load(
            write, command.tier, command.directory, keep_previous=command.keep_previous
        )
        gc.collect()  # The network that was read maps the checkpoint's files until it is freed.
        release_freed_memory()
        return image_id

    def copy_structure(self) -> Any:
        """Return a copy of `module` that has layers of its own, but the very same tensors."""
        tensors = {id(each): each for each in (*self.module.parameters(), *self.module.buffers())}
        # A step may change a layer's attributes, so the copy is made between two steps.
        return self.thread.submit(copy.deepcopy, self.module, tensors).result()

    def _write_checkpoint(self, directory: Path) -> None:
        """Give the tensors the values that a new engine for `directory` would have.

        transformers renames, joins and ties tensors as it loads, so it reads the checkpoint here
        too. In their stored type the tensors stay mapped from their files, and take no memory.
        """
        dtype = checkpoint.only_float_type(directory) or self._dtype
        source, report = self._read(directory, dtype=dtype)
        if missing := report["missing_keys"]:
            raise RuntimeError(f"The checkpoint lacks {min(missing)}.")
        targets = self.module.state_dict(keep_vars=True)
        with require_all_written(targets):
            _copy_tensors(source.state_dict(keep_vars=True), targets)


def _copy_tensors(sources: Mapping[str, torch.Tensor], targets: Mapping[str, torch.Tensor]) -> None:
    """Copy each source to the target of its name, or raise RuntimeError if one does not fit."""
    if unmatched := sources.keys() ^ targets.keys():
        raise RuntimeError(f"Only one of the two models has the tensor {min(unmatched)}.")
    written: dict[torch.Tensor, torch.Tensor] = {}
    for name, target in targets.items():
        source = sources[name]
        if source.shape != target.shape:
            raise RuntimeError(f"The checkpoint's {name} has another shape than the engine's.")
        if target not in written:
            target.data.copy_(source.data)
            written[target] = source
        elif source is not written[target] and not torch.equal(source, written[target]):
            raise RuntimeError(f"The engine ties {name} to a tensor that the checkpoint does not.")


def _prepare_for_cpu(module: torch.nn.Module) -> ImageBackedWeights:
    """Make `module` run fast on a CPU, and return its weights: all that a checkpoint holds."""
    for layer in module.modules():
        if type(layer) is torch.nn.Linear:
            forward = partial(cpu_linear.linear, weight=layer.weight, bias=layer.bias)
            layer.forward = forward  # type: ignore[method-assign]
    # transformers leaves the tensors mapped from their files, so overwriting a file would change
    # them. The copies are safe from that.
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.clone()
    stored = module.state_dict(keep_vars=True).values()
    return CpuWeights(value for value in stored if isinstance(value, torch.Tensor))


def _move_to_gpu(module: torch.nn.Module, spec: EngineSpec) -> ImageBackedWeights:
    """Move `module` to the GPU, within the engine's share of it, and return its weights."""
    if spec.memory_fraction is not None:
        torch.cuda.set_per_process_memory_fraction(spec.memory_fraction)
    weights = ContiguousGpuWeights([*module.parameters(), *module.buffers()], spec.device)
    module.to(spec.device)  # Only empty tensors are left for this call to move.
    return weights


def _layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the repeated blocks of `module`, which `transformers` keeps in module lists."""
    stacks = (each for each in module.modules() if isinstance(each, torch.nn.ModuleList))
    return [layer for stack in stacks for layer in stack.children()]
