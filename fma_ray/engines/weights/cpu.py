"""Weights on a CPU, where the model computes straight from its image and a wake copies nothing."""

import ctypes
from contextlib import suppress
from pathlib import Path

from fma_ray.engines.weights.base import Weights
from fma_ray.engines.weights.image import Image
from fma_ray.protocol.memory import Tier


class CpuWeights(Weights):
    def sleep(self) -> None:
        if self._image and self._image.tier is Tier.DISK:
            self._image.page_out()
        release_freed_memory()

    def wake(self) -> None:
        if self._image and self._image.tier is Tier.DISK:
            self._image.page_in()

    def _store(self, tier: Tier, folder: Path) -> Image:
        image = Image.find(tier, folder, self._blocks(), pinned=False)
        if image is None:
            image = Image.create(tier, folder, self._sizes, pinned=False)
            for index in range(len(self._sizes)):
                image.write(index, self._block(index))
                if tier is Tier.HOST:  # Block by block, so that memory never holds them twice.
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
    """Give the kernel the memory that glibc would keep for later allocations."""
    with suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)
