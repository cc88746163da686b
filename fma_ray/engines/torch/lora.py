"""The torch engine's LoRA adapters, which `peft` applies.

Each adapter has a copy of the network's layers, which shares the base's tensors. `peft` changes
only that copy. So a request cannot meet another's adapter, and a failed load leaves nothing behind.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fma_ray.engines.torch.network import Network
from fma_ray.model_files import adapter as adapter_files
from fma_ray.model_files.adapter_shapes import AdapterError
from fma_ray.protocol.adapters import AdapterEntry
from fma_ray.tasks import Tasks

MAX_LOADED_ADAPTERS = 32  # They are in host memory.
_PEFT_PREFIX = "base_model.model."
# A trainer may have held the base in 16 bits, which keep only about two decimal digits.
_ROUNDING = 1e-2


class LoadedAdapter:
    """A network with one adapter, as `module`.

    The adapter's own tensors are on a GPU only while it computes. So idle adapters take no memory
    from the base's requests, and a sleeper holds none there, even for its paused requests.
    """

    def __init__(self, module: Any, parameters: list[torch.nn.Parameter]) -> None:
        self.module = module
        self._host_copies = {parameter: parameter.data.cpu() for parameter in parameters}
        self._device = parameters[0].device
        self._lock = threading.Lock()
        self._calls = 0
        self._move_to("cpu")

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Keep the adapter's tensors on the device, for a call of `module` in any thread."""
        try:
            with self._lock:
                self._calls += 1
                self._move_to(self._device)
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._move_to("cpu")

    def free(self) -> None:
        """Free the adapter's tensors, which would otherwise wait for a garbage collection."""
        with self._lock:
            while self._host_copies:
                parameter, _ = self._host_copies.popitem()
                parameter.data = torch.empty(0)

    def _move_to(self, device: torch.device | str) -> None:
        for parameter, host_copy in self._host_copies.items():
            if parameter.device != torch.device(device):
                parameter.data = host_copy.to(device)


class PeftLoader:
    """The torch engine's `AdapterLoader`."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._tasks = Tasks()

    def prepare(self) -> None:
        """Import `peft` in the background. An engine that has no adapters never imports it."""
        if "peft" not in sys.modules:
            self._tasks.spawn(asyncio.to_thread(import_module, "peft"))

    async def load(self, name: str, entry: AdapterEntry) -> LoadedAdapter:
        return await asyncio.to_thread(load_adapter, self._network, Path(entry.path))

    async def unload(self, adapter: LoadedAdapter) -> None:
        # A request that has left may still be in a step, which reads the adapter's tensors.
        await asyncio.wrap_future(self._network.thread.submit(adapter.free))


def load_adapter(network: Network, directory: Path) -> LoadedAdapter:
    """Load the adapter in `directory` for a network that is awake, or raise AdapterError."""
    import peft

    adapter_files.read_config(directory)  # It refuses the kinds that would change the base.
    tensors = _lora_tensors(_read_tensors(directory), network.module.state_dict())
    module = network.copy_structure()
    try:
        config: Any = peft.LoraConfig.from_pretrained(str(directory))
        # Only the LoRA layers are wanted, and the file has to supply all of their values.
        config.task_type = config.modules_to_save = None
        config.init_lora_weights = False
        config.inference_mode = True
        adapted = peft.PeftModel(module, config).eval()
        outcome: Any = peft.set_peft_model_state_dict(adapted, tensors)
    except torch.OutOfMemoryError:
        raise AdapterError("the GPU has no room for it") from None
    except (ValueError, RuntimeError) as error:
        print(f"peft refused the adapter in {directory}: {error}", flush=True)
        raise AdapterError("its layers do not fit those of its base") from None
    if outcome.unexpected_keys:
        layer = _layer_name(min(outcome.unexpected_keys))
        raise AdapterError(f"it has weights for {layer}, which is not one of its targets")
    if missing := [name for name in outcome.missing_keys if _is_lora(name)]:
        raise AdapterError(f"it lacks the weights for {_layer_name(min(missing))}")
    own = [parameter for name, parameter in module.named_parameters() if _is_lora(name)]
    return LoadedAdapter(module, own)


def _read_tensors(directory: Path) -> dict[str, torch.Tensor]:
    """Read the adapter's weights. A mapped file would crash the engine if it were truncated."""
    file = adapter_files.weights_in(directory)
    if file is None:
        raise AdapterError("it has no weights")
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load(file.read_bytes())
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except Exception as error:  # Each format has errors of its own.
        raise AdapterError(f"its {file.name} is cut short or damaged") from error


def _lora_tensors(
    saved: Mapping[str, torch.Tensor], base: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the LoRA matrices among an adapter's tensors, by the names that `peft` expects.

    `peft` also saves the base's embeddings if it adapts them, and would write them into the base.
    They are left out, which is right only if they have not been trained.
    """
    tensors = {}
    for saved_name, tensor in saved.items():
        name = saved_name.removeprefix(_PEFT_PREFIX)
        base_name = name.replace(".base_layer.", ".")
        if _is_lora(name):
            tensors[_PEFT_PREFIX + name] = tensor
        elif base_name in base and not _is_same(tensor, base[base_name]):
            raise AdapterError(f"it replaces its base's {base_name}. Merge it into its base")
    return tensors


def _is_same(saved: torch.Tensor, base: torch.Tensor) -> bool:
    if saved.shape != base.shape:
        return False
    # They are compared in pieces, because the comparison makes several copies.
    pairs = zip(saved.flatten().split(2**20), base.flatten().split(2**20), strict=True)
    return all(torch.allclose(a.to(b), b, rtol=_ROUNDING, atol=1e-6) for a, b in pairs)


def _is_lora(tensor_name: str) -> bool:
    return ".lora_" in tensor_name


def _layer_name(tensor_name: str) -> str:
    return tensor_name.removeprefix(_PEFT_PREFIX).partition(".lora_")[0]
