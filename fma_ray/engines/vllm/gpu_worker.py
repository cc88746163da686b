"""Our vLLM worker for a GPU. The stock one copies the weights to the host at every sleep.

vLLM's allocator backs up the segments that are tagged `weights`, and only unmaps the others. So
the segments that the image holds get a tag of their own, and all else is vLLM's usual sleep.
"""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from vllm.device_allocator.cumem import CuMemAllocator
from vllm.v1.worker.gpu_worker import Worker as StockWorker

from fma_ray.engines.vllm import patches
from fma_ray.engines.vllm.worker import ImageWorker
from fma_ray.engines.weights.gpu import GpuWeights

_IMAGE_TAG = "fma_image"


class Worker(ImageWorker, StockWorker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        patches.share_compile_cache()
        super().load_model(**options)

    def sleep(self, level: int = 1) -> None:
        if self.weights:
            self.weights.sleep()
        try:
            super().sleep(level)
        except AssertionError as error:
            # When the sleep is over, vLLM asserts that the whole card has no less memory free,
            # which a neighbour that grows meanwhile makes false.
            if "Memory usage increased" not in str(error):
                raise

    def wake_up(self, tags: list[str] | None = None) -> None:
        super().wake_up(tags)
        if self.weights:
            self.weights.wake()

    def _why_no_image(self) -> str | None:
        if self.model_config.sleep_mode_backend != "cumem":
            return "it has a sleep mode backend of its own"
        if self.vllm_config.offload_config.prefetch.offload_group_size:
            return "offloading passes its weights through buffers on the GPU"
        return super()._why_no_image()

    def _find_weights(self) -> GpuWeights:
        allocator = CuMemAllocator.get_instance()
        parameters = [(p.untyped_storage().data_ptr(), p) for p in self._parameters()]
        pools = (pool for pool, _ in allocator.allocator_and_pools["weights"])
        segments = (segment for pool in pools for segment in pool.snapshot())
        constant = _constant_segments(segments, {address for address, _ in parameters})
        allocations = [allocator.pointer_to_data[address] for address in constant]
        kept = set().union(*constant.values())
        weights = GpuWeights(parameter for address, parameter in parameters if address in kept)
        for allocation in allocations:
            allocation.tag = _IMAGE_TAG
        return weights


def _constant_segments(
    segments: Iterable[Mapping[str, Any]], parameters: Set[int]
) -> dict[int, set[int]]:
    """Map the address of each segment that holds only parameters to the addresses of these.

    The pool also holds what changes, such as LoRA slots and the sampler's state. Large blocks get
    segments of their own, so nearly all of the bytes are in these.
    """
    live = {
        segment["address"]: {
            block["address"] for block in segment["blocks"] if block["state"] != "inactive"
        }
        for segment in segments
    }
    return {address: held for address, held in live.items() if held and held <= parameters}
