"""fma-ray's vLLM worker class for a CPU. vLLM's own CPU worker frees nothing when it sleeps."""

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import CompilationMode
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.v1.worker.cpu_worker import CPUWorker

from fma_ray.engines import cpu_linear
from fma_ray.engines.vllm import cpu_lora, worker_adapters
from fma_ray.engines.vllm.image_worker import ImageWorkerMixin
from fma_ray.engines.weights.cpu import CpuWeights, release_freed_memory


class CpuImageWorker(ImageWorkerMixin, CPUWorker):  # type: ignore[misc]
    """A CPU worker that computes from its weight image, and frees its KV cache when it sleeps."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kv_cache_allocator = _LazyZerosAllocator()
        if self.model_config.enforce_eager:
            # Without this, the first request for log-probabilities would still run a C++ compiler.
            torch.compiler.set_stance("force_eager")

    def load_model(self, **options: Any) -> None:
        if self._why_no_image() is None:
            layer_utils.dispatch_cpu_unquantized_gemm = _choose_unpacked_kernel
        cpu_lora.install()
        super().load_model(**options)

    def sleep(self, level: int = 1) -> None:
        self.is_asleep = True
        # The engine core has just reset the prefix cache, so nothing in the KV cache is needed.
        self._kv_cache_allocator.free()
        if self.weights:
            self.weights.sleep()
        else:
            release_freed_memory()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if self.weights:
            self.weights.wake()
        self.is_asleep = False

    def add_lora(self, lora_request: Any) -> bool:
        """Load an adapter of --lora-modules, so that overwriting its files does not change it."""
        was_added: bool = super().add_lora(lora_request)
        worker_adapters.copy_out_of_files(self, lora_request.lora_int_id)
        return was_added

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Sample without using the seeded generators of requests that are still in their prefill.

        vLLM discards those requests' samples, and rewinds their generators with a call that only a
        GPU's generator has. On a CPU the call ends the engine, and any resumed request may have a
        prefill of several steps.
        """
        if self.use_v2_model_runner or self.why_no_pause():
            return super().sample_tokens(grammar_output)
        generators = self.model_runner.input_batch.generators
        is_prefilling = self.model_runner.discard_request_mask.np
        set_aside = {row: generators.pop(row) for row in list(generators) if is_prefilling[row]}
        try:
            return super().sample_tokens(grammar_output)
        finally:
            generators.update(set_aside)

    def why_no_pause(self) -> str | None:
        try:
            if not self.use_v2_model_runner:
                attrgetter("input_batch.generators", "discard_request_mask.np")(self.model_runner)
        except AttributeError as error:
            return f"fma-ray cannot find the seeded generators in this release of vLLM ({error})"
        return None

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[object]:
        """Return the context in which vLLM allocates the memory that it calls `tag`."""
        if tag == "kv_cache":
            return self._kv_cache_allocator
        return super()._maybe_get_memory_pool_context(tag)  # type: ignore[no-any-return]

    def _why_no_image(self) -> str | None:
        if self.model_config.quantization:
            return "on a CPU, quantised weights are packed where only their kernels can reach them"
        return super()._why_no_image()

    def _why_no_swap(self) -> str | None:
        if self.vllm_config.compilation_config.mode != CompilationMode.NONE:
            return "on a CPU, a compiled model may hold its own copy of the weights"
        return None

    def _find_weights(self) -> CpuWeights:
        return CpuWeights(self._parameters())


class _LazyZerosAllocator(TorchFunctionMode):
    """A context in which `torch.zeros(size, dtype=torch.int8)` takes memory only as it is written.

    vLLM allocates its KV cache with that call. The tensors are anonymous mappings, so that `free`
    can return their memory while they stay valid.
    """

    def __init__(self) -> None:
        super().__init__()
        self._mappings: list[mmap.mmap] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        size = args[0] if func is torch.zeros and len(args) == 1 else None
        if not (isinstance(size, int) and size and kwargs.get("dtype") is torch.int8):
            return func(*args, **kwargs)
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self._mappings.append(mapping)
        return torch.frombuffer(mapping, dtype=torch.int8)

    def free(self) -> None:
        """Return all of the tensors' memory to the kernel. They then read as zeros again."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def _choose_unpacked_kernel(layer: Any, remove_weight: bool) -> None:
    """Give a linear layer fma-ray's kernel, which leaves its weights as a plain tensor.

    This replaces vLLM's own choice, which packs the weights inside oneDNN, where an image
    cannot hold them.
    """
    if layer.weight.ndim == 2:
        layer.cpu_linear = cpu_linear.linear
    else:
        dispatch_cpu_unquantized_gemm(layer, remove_weight)
