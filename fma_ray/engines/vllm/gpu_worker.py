"""fma-ray's vLLM worker class for a GPU.

vLLM's own worker copies the weights to host memory at every sleep: its allocator backs up the
memory segments that are tagged `weights`, and only unmaps the others. This worker gives a different
tag to the segments that the weight image holds, so that vLLM only unmaps them too. Everything else
is vLLM's usual sleep.
"""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from vllm.device_allocator.cumem import CuMemAllocator
from vllm.v1.worker.gpu_worker import Worker as StockWorker

from fma_ray.engines.vllm import patches
from fma_ray.engines.vllm.image_worker import ImageWorkerMixin
from fma_ray.engines.weights.gpu import GpuWeights

_IMAGE_TAG = "fma_image"


class GpuImageWorker(ImageWorkerMixin, StockWorker):  # type: ignore[misc]
    """A GPU worker that wakes from its weight image, so that a sleep need not copy the weights."""

    def load_model(self, **options: Any) -> None:
        patches.share_compile_cache()
        super().load_model(**options)

    def sleep(self, level: int = 1) -> None:
        if self.weights:
            self.weights.sleep()
        try:
            super().sleep(level)
        except AssertionError as error:
            # After the sleep is done, vLLM asserts that the whole GPU has no less free memory than
            # before. That is false if another engine on the GPU has grown meanwhile.
            if "Memory usage increased" not in str(error):
                raise

    def wake_up(self, tags: list[str] | None = None) -> None:
        super().wake_up(tags)
        if self.weights:
            self.weights.wake()

    def _why_no_image(self) -> str | None:
        if self.model_config.sleep_mode_backend != "cumem":
            return "its args choose another sleep mode backend than cumem"
        if self.vllm_config.offload_config.prefetch.offload_group_size:
            return "offloading passes its weights through buffers on the GPU"
        return super()._why_no_image()

    def _find_weights(self) -> GpuWeights:
        """Return the parameters in segments that hold nothing else, and retag those segments."""
        allocator = CuMemAllocator.get_instance()
        parameters = [
            (parameter.untyped_storage().data_ptr(), parameter) for parameter in self._parameters()
        ]
        pools = (pool for pool, _ in allocator.allocator_and_pools["weights"])
        segments = (segment for pool in pools for segment in pool.snapshot())
        image_segments = _parameter_only_segments(segments, {address for address, _ in parameters})
        allocations = [allocator.pointer_to_data[address] for address in image_segments]
        in_image = set().union(*image_segments.values())
        weights = GpuWeights(parameter for address, parameter in parameters if address in in_image)
        for allocation in allocations:
            allocation.tag = _IMAGE_TAG
        return weights


def _parameter_only_segments(
    segments: Iterable[Mapping[str, Any]], parameter_addresses: Set[int]
) -> dict[int, set[int]]:
    """Map the address of each segment that holds only parameters to those parameters' addresses.

    vLLM's pool for weights also holds tensors that change, such as LoRA slots and the sampler's
    state, and their segments cannot be in an image. Large tensors get segments of their own, so
    nearly all of the bytes are in the segments that this returns.
    """
    live_blocks = {
        segment["address"]: {
            block["address"] for block in segment["blocks"] if block["state"] != "inactive"
        }
        for segment in segments
    }
    return {
        address: blocks
        for address, blocks in live_blocks.items()
        if blocks and blocks <= parameter_addresses
    }
