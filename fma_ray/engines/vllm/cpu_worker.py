"""Our vLLM worker for a CPU. The stock one frees nothing when it sleeps."""

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.v1.worker.cpu_worker import CPUWorker

from fma_ray.engines import cpu_linear
from fma_ray.engines.vllm.worker import ImageWorker
from fma_ray.engines.weights.cpu import CpuWeights, release_freed_memory


class Worker(ImageWorker, CPUWorker):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._kv_cache = _LazyZeros()
        if self.model_config.enforce_eager:
            # Or the first request for log-probabilities would still run a C++ compiler.
            torch.compiler.set_stance("force_eager")

    def load_model(self, **options: Any) -> None:
        if self._why_no_image() is None:
            layer_utils.dispatch_cpu_unquantized_gemm = _keep_weights_plain
        super().load_model(**options)

    def sleep(self, level: int = 1) -> None:
        self._kv_cache.free()  # The engine core has just reset the prefix cache.
        if self.weights:
            self.weights.sleep()
        else:
            release_freed_memory()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if self.weights:
            self.weights.wake()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[object]:
        return self._kv_cache if tag == "kv_cache" else super()._maybe_get_memory_pool_context(tag)

    def _why_no_image(self) -> str | None:
        if self.model_config.quantization:
            return "on a CPU, quantised weights are packed where only their kernels reach them"
        return super()._why_no_image()

    def _find_weights(self) -> CpuWeights:
        return CpuWeights(self._parameters())


class _LazyZeros(TorchFunctionMode):
    """Within this context, `torch.zeros(size)` takes memory only as that is written to."""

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
        self._mappings.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        return torch.frombuffer(self._mappings[-1], dtype=torch.int8)

    def free(self) -> None:
        """Give all of that memory back. It reads as zeros again."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def _keep_weights_plain(layer: Any, remove_weight: bool) -> None:
    """Stand in for vLLM's choice of a kernel, which would hide the layer's weights in oneDNN."""
    if layer.weight.ndim == 2:
        layer.cpu_linear = cpu_linear.linear
    else:
        dispatch_cpu_unquantized_gemm(layer, remove_weight)
