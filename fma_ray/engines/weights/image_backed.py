"""The base class for weights that an image backs, with what CPUs and GPUs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import torch

from fma_ray.engines.weights.image_file import ImageFile, block_offsets, storage_bytes
from fma_ray.protocol.memory import Tier


class ImageBackedWeights(ABC):
    """A model's tensors, which can give up their memory because a weight image holds their bytes.

    The tensors must not change any more. Call `store` once before the first sleep. The image is
    kept from then on, so no sleep has to copy anything.

    Each storage of the tensors is one *block* of the image. Tied weights, and tensors that are
    views of one another, share a storage and therefore a block.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        by_storage: dict[int, list[torch.Tensor]] = {}
        for tensor in tensors:
            if tensor.nbytes:
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        self._tensors_by_block = list(by_storage.values())
        self._block_sizes = [
            sharing[0].untyped_storage().nbytes() for sharing in self._tensors_by_block
        ]
        self._image: ImageFile | None = None

    @property
    def image_bytes(self) -> int:
        """The size of the image, whether or not it has been made yet."""
        return block_offsets(self._block_sizes)[-1]

    def store(self, tier: str, directory: str) -> dict[str, str]:
        """Make the image in `tier`, or move it there. A disk image goes in `directory`.

        Return the fields of a `StoreResult`: the image's `id`, or else an `error`. After an error,
        the weights are where they were before.
        """
        try:
            if self._image is None or self._image.tier != tier:
                self._image = self._make_image(Tier(tier), Path(directory))
        except (OSError, RuntimeError) as error:
            return {"error": getattr(error, "strerror", None) or str(error)}
        return {"id": self._image.id}

    @abstractmethod
    def sleep(self) -> None:
        """Free the memory that the image makes unnecessary. Do not use the tensors until `wake`."""

    @abstractmethod
    def wake(self) -> None:
        """Make the tensors usable again."""

    @abstractmethod
    def _make_image(self, tier: Tier, directory: Path) -> ImageFile:
        """Return an image of the weights in `tier`: another engine's equal one, or a new one."""

    def _block(self, index: int) -> torch.Tensor:
        """Return the bytes that the tensors of one block currently use."""
        return storage_bytes(self._tensors_by_block[index][0])

    def _blocks(self) -> list[torch.Tensor]:
        return [self._block(index) for index in range(len(self._block_sizes))]

    def _rebind(self, index: int, block: torch.Tensor) -> None:
        """Point the tensors of one block at `block`, which has to hold the same bytes."""
        for tensor in self._tensors_by_block[index]:
            offset = block.storage_offset() // tensor.itemsize + tensor.storage_offset()
            empty = torch.empty(0, dtype=tensor.dtype, device=block.device)
            tensor.data = empty.set_(block.untyped_storage(), offset, tensor.shape, tensor.stride())
