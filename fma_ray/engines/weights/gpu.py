"""Weights on a GPU, where a sleep only gives up their memory and a wake is one copy."""

import gc
from collections.abc import Iterable
from pathlib import Path

import torch

from fma_ray.engines.weights.base import Weights
from fma_ray.engines.weights.image import Image, layout
from fma_ray.protocol.memory import Tier


class GpuWeights(Weights):
    """For memory that the caller unmaps after `sleep` and maps again before `wake`, as vLLM does.

    The tensors may also be on a CPU. That is of use only to tests, on machines without a GPU.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__(tensors)
        self._on_device = self._blocks()

    def sleep(self) -> None:
        if self._image is None:
            raise RuntimeError("The weights are in no image, so a sleep would lose them.")

    def wake(self) -> None:
        assert self._image is not None
        self._copy_in(self._image)
        if self._is_cuda:
            torch.cuda.synchronize()
        if self._image.tier is Tier.DISK:
            self._image.page_out()

    @property
    def _is_cuda(self) -> bool:
        return self._on_device[0].is_cuda

    def _copy_in(self, image: Image) -> None:
        for block, stored in zip(self._on_device, image.blocks, strict=True):
            block.copy_(stored, non_blocking=True)

    def _store(self, tier: Tier, folder: Path) -> Image:
        # One image is made from another, since the device's memory may be unmapped.
        blocks = self._image.blocks if self._image else self._on_device
        pinned = tier is Tier.HOST
        image = Image.find(tier, folder, blocks, pinned=pinned)
        if image is None:
            image = Image.create(tier, folder, self._sizes, pinned=pinned)
            for index, block in enumerate(blocks):
                image.write(index, block)
            image.sync()
        if not pinned:
            image.page_out()
        elif self._is_cuda:
            image.pin()
        if self._image:
            self._image.unpin()
        return image


class ContiguousGpuWeights(GpuWeights):
    """Moves the tensors into one allocation on `device`, which a sleep frees.

    It is laid out as the image is, so a wake is one allocation and one copy.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], device: str) -> None:
        super().__init__(tensors)
        *offsets, size = layout(self._sizes)
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        for index, offset in enumerate(offsets):
            block = self._memory[offset : offset + self._sizes[index]]
            self._on_device[index] = block.copy_(self._on_device[index])
            self._rebind(index, block)

    def sleep(self) -> None:
        super().sleep()
        self._memory.untyped_storage().resize_(0)
        if self._is_cuda:
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()  # They would pin their segments in the cache.
            torch.cuda.empty_cache()

    def _copy_in(self, image: Image) -> None:
        self._memory.untyped_storage().resize_(self.image_bytes)
        self._memory.copy_(image.whole, non_blocking=True)
