"""Weights on a CPU, where the model computes directly from its image and a wake copies nothing."""

import ctypes
from contextlib import suppress
from pathlib import Path

from fma_ray.engines.weights.image_backed import ImageBackedWeights
from fma_ray.engines.weights.image_file import ImageFile
from fma_ray.protocol.memory import Tier


class CpuWeights(ImageBackedWeights):
    """Tensors that become views of their image once it is made.

    A sleep unmaps the pages of a disk image. An image in host memory stays mapped.
    """

    def sleep(self) -> None:
        if self._image and self._image.tier is Tier.DISK:
            self._image.page_out()
        release_freed_memory()

    def wake(self) -> None:
        if self._image and self._image.tier is Tier.DISK:
            self._image.page_in()

    def _make_image(self, tier: Tier, directory: Path) -> ImageFile:
        image = ImageFile.find(tier, directory, self._blocks(), pinned=False)
        if image is None:
            image = ImageFile.create(tier, directory, self._block_sizes, pinned=False)
            for index in range(len(self._block_sizes)):
                image.write(index, self._block(index))
                # Each block is freed once it is written, so that host memory never holds all of
                # the weights twice.
                if tier is Tier.HOST:
                    self._rebind(index, image.blocks[index])
            image.sync()
        for index, block in enumerate(image.blocks):
            self._rebind(index, block)
        if tier is Tier.HOST:
            image.page_in()
        else:
            image.page_out()
        release_freed_memory()
        return image


def release_freed_memory() -> None:
    """Return to the kernel the freed memory that glibc would keep for later allocations."""
    with suppress(AttributeError):  # Other C libraries have no malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)
