"""Weights on a GPU, where a sleep only frees their memory and a wake copies them from the image."""

import gc
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from fma_ray.engines.weights.image_backed import ImageBackedWeights
from fma_ray.engines.weights.image_file import ImageFile, block_offsets
from fma_ray.protocol.memory import Tier


class GpuWeights(ImageBackedWeights):
    """Tensors whose GPU memory the caller manages, as vLLM's allocator does.

    The caller unmaps the memory after `sleep`, and maps it at the same addresses before `wake`.
    Every image in host memory stays pinned, so a swap to a kept one is a single copy.

    The tensors may also be on a CPU, which is of use only to tests on machines without a GPU.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__(tensors)
        self._device_blocks = self._blocks()

    def sleep(self) -> None:
        if self._image is None:
            raise RuntimeError("The weights are in no image, so a sleep would lose them.")

    def wake(self) -> None:
        assert self._image is not None
        self._copy_to_device(self._image)
        if self._is_cuda:
            torch.cuda.synchronize()
        if self._image.tier is Tier.DISK:
            self._image.page_out()

    @property
    def _is_cuda(self) -> bool:
        return self._device_blocks[0].is_cuda

    def _copy_to_device(self, image: ImageFile) -> None:
        for device_block, image_block in zip(self._device_blocks, image.blocks, strict=True):
            device_block.copy_(image_block, non_blocking=True)

    def _make_image(self, tier: Tier, directory: Path) -> ImageFile:
        # A later image is copied from the current one, because the GPU's memory may be unmapped.
        blocks = self._image.blocks if self._image else self._device_blocks
        return self._image_of(blocks, tier, directory)

    def _load_image(self, write: Callable[[], object], tier: Tier, directory: Path) -> ImageFile:
        self._write_in_place(write)
        return self._image_of(self._device_blocks, tier, directory)

    def _use(self, image: ImageFile) -> None:
        if image.tier is Tier.DISK:
            image.page_out()
        elif self._is_cuda:
            image.pin()

    def _image_of(self, blocks: list[torch.Tensor], tier: Tier, directory: Path) -> ImageFile:
        will_be_pinned = tier is Tier.HOST
        image = ImageFile.find(tier, directory, blocks, shared=will_be_pinned)
        if image is None:
            image = ImageFile.create(tier, directory, self._block_sizes, shared=will_be_pinned)
            for index, block in enumerate(blocks):
                image.write(index, block)
            image.finish()
        return image


class ContiguousGpuWeights(GpuWeights):
    """Tensors that this class moves into a single allocation on `device`, which a sleep frees.

    The allocation has the same layout as the image, so a wake is one allocation and one copy. The
    torch engine uses this class.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], device: str) -> None:
        super().__init__(tensors)
        *offsets, size = block_offsets(self._block_sizes)
        self._allocation = torch.empty(size, dtype=torch.uint8, device=device)
        for index, offset in enumerate(offsets):
            block = self._allocation[offset : offset + self._block_sizes[index]]
            self._device_blocks[index] = block.copy_(self._device_blocks[index])
            self._rebind(index, block)

    def sleep(self) -> None:
        super().sleep()
        self._allocation.untyped_storage().resize_(0)
        if self._is_cuda:
            gc.collect()
            # cuBLAS's workspaces would keep their segments in torch's cache from being freed.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()

    def _copy_to_device(self, image: ImageFile) -> None:
        storage = self._allocation.untyped_storage()
        if not storage.nbytes():  # Even at the same size, a resize would allocate again.
            storage.resize_(len(image.contents))
        self._allocation.copy_(image.contents, non_blocking=True)
