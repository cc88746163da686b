"""fma-ray's vLLM worker class for a GPU.

vLLM's own worker copies the weights to host memory at every sleep: its allocator backs up the
memory segments that are tagged `weights`, and only unmaps the others. This worker gives a different
tag to the segments that the weight image holds, so that vLLM only unmaps them too. Everything else
is vLLM's usual sleep.

A swap has to replace every parameter, so the image of an engine that can swap also holds the small
ones in the other segments. A wake copies them after vLLM has restored those segments.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from vllm.device_allocator.cumem import CuMemAllocator
from vllm.v1.worker.gpu_worker import Worker as StockWorker

from fma_ray.engines.vllm import patches, swap_rules
from fma_ray.engines.vllm.image_worker import ImageWorkerMixin
from fma_ray.engines.weights.gpu import GpuWeights

_IMAGE_TAG = "fma_image"


class GpuImageWorker(ImageWorkerMixin, StockWorker):  # type: ignore[misc]
    """A GPU worker that wakes from its weight image, so that a sleep need not copy the weights."""

    _image_has_all_parameters = False

    def load_model(self, **options: Any) -> None:
        patches.share_compile_cache()
        super().load_model(**options)

    def sleep(self, level: int = 1) -> None:
        self.is_asleep = True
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
        self.is_asleep = False

    def _why_no_image(self) -> str | None:
        if self.model_config.sleep_mode_backend != "cumem":
            return "its args choose another sleep mode backend than cumem"
        if self.vllm_config.offload_config.prefetch.offload_group_size:
            return "offloading passes its weights through buffers on the GPU"
        return super()._why_no_image()

    def _why_no_swap(self) -> str | None:
        if not self._image_has_all_parameters:
            return "some of its weights are not in its image"
        return None

    def _find_weights(self) -> GpuWeights:
        """Return the parameters for the image, and retag the segments that hold nothing else."""
        allocator = CuMemAllocator.get_instance()
        parameters = [
            (parameter.untyped_storage().data_ptr(), parameter) for parameter in self._parameters()
        ]
        pools = (pool for pool, _ in allocator.allocator_and_pools["weights"])
        segments = _live_blocks(segment for pool in pools for segment in pool.snapshot())
        addresses = {address for address, _ in parameters}
        # The pool also holds tensors that change, such as LoRA slots and the sampler's state. Large
        # tensors get segments of their own, so nearly all of the bytes are in these segments.
        image_segments = {
            address: blocks for address, blocks in segments.items() if blocks <= addresses
        }
        allocations = [allocator.pointer_to_data[address] for address in image_segments]
        may_swap = swap_rules.why_engine_cannot_swap(self.vllm_config) is None
        in_image = set().union(*(segments if may_swap else image_segments).values())
        self._image_has_all_parameters = addresses <= in_image
        weights = GpuWeights(parameter for address, parameter in parameters if address in in_image)
        for allocation in allocations:
            allocation.tag = _IMAGE_TAG
        return weights


def _live_blocks(segments: Iterable[Mapping[str, Any]]) -> dict[int, set[int]]:
    """Map the address of each segment that holds tensors to those tensors' addresses."""
    blocks = {
        segment["address"]: {
            block["address"] for block in segment["blocks"] if block["state"] != "inactive"
        }
        for segment in segments
    }
    return {address: live for address, live in blocks.items() if live}
