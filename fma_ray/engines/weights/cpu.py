"""Weights on a CPU, where the model computes directly from its image and a wake copies nothing."""

import ctypes
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from fma_ray.engines.weights.image_backed import ImageBackedWeights
from fma_ray.engines.weights.image_file import ImageFile
from fma_ray.protocol.memory import Tier


class CpuWeights(ImageBackedWeights):
    """Tensors that become views of their image once it is made.

    A sleep unmaps the pages of a disk image. An image in host memory stays mapped, also while it is
    only kept, so that a swap to it causes no page faults.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__(tensors)
        # Each tensor with its view of an image, so that a swap is one assignment for each.
        self._views = WeakKeyDictionary[ImageFile, list[tuple[torch.Tensor, torch.Tensor]]]()

    def sleep(self) -> None:
        if self._image and self._image.tier is Tier.DISK:
            self._image.page_out()
        release_freed_memory()

    def wake(self) -> None:
        if self._image and self._image.tier is Tier.DISK:
            self._image.page_in()

    def _make_image(self, tier: Tier, directory: Path) -> ImageFile:
        image = ImageFile.find(tier, directory, self._blocks(), shared=False)
        if image is None:
            image = ImageFile.create(tier, directory, self._block_sizes, shared=False)
            for index in range(len(self._block_sizes)):
                image.write(index, self._block(index))
                # Each block is freed once it is written, so that host memory never holds all of
                # the weights twice.
                if tier is Tier.HOST:
                    self._rebind(index, image.blocks[index])
            image.finish()
        return image

    def _load_image(self, write: Callable[[], object], tier: Tier, directory: Path) -> ImageFile:
        # The values are written straight into a new image, so that they are never held twice.
        loaded = ImageFile.create(tier, directory, self._block_sizes, shared=True)
        self._rebind_all(loaded)
        loaded.allocate()
        self._write_in_place(write)
        if equal := ImageFile.find(tier, directory, loaded.blocks, shared=False):
            return equal
        loaded.finish()
        return loaded.mapped_privately()

    def _use(self, image: ImageFile) -> None:
        if views := self._views.get(image):
            for tensor, view in views:
                tensor.data = view
            return
        self._rebind_all(image)
        self._views[image] = [(tensor, tensor.data) for tensor in self._tensors()]
        if image.tier is Tier.HOST:
            image.page_in()
        else:
            image.page_out()
        release_freed_memory()

    def _rebind_all(self, image: ImageFile) -> None:
        for index, block in enumerate(image.blocks):
            self._rebind(index, block)


def release_freed_memory() -> None:
    """Return to the kernel the freed memory that glibc would keep for later allocations."""
    with suppress(AttributeError):  # Other C libraries have no malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)
