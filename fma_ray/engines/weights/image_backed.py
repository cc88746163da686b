"""The base class for weights that an image backs, with what CPUs and GPUs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from fma_ray.engines.weights.image_file import ImageFile, block_offsets, storage_bytes
from fma_ray.protocol.memory import Tier


class ImageBackedWeights(ABC):
    """A model's tensors, which can give up their memory because a weight image holds their bytes.

    The tensors must not change any more, except in `load`. Call `store` once before the first sleep
    or swap. The image is kept from then on, so no sleep has to copy anything.

    The tensors have the values of the *present* image. For swaps, `load` adds the image of another
    checkpoint of the same shape, and `select` goes back to one that has been kept.

    Each storage of the tensors is one *block* of the image. Tied weights, and tensors that are
    views of one another, share a storage and therefore a block.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        by_storage: dict[int, list[torch.Tensor]] = {}
        for tensor in dict.fromkeys(tensors):  # A tied tensor may be given twice.
            if tensor.nbytes:
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        self._tensors_by_block = list(by_storage.values())
        self._block_sizes = [
            sharing[0].untyped_storage().nbytes() for sharing in self._tensors_by_block
        ]
        self._image: ImageFile | None = None  # The present one.
        self._images: dict[str, ImageFile] = {}  # The present one and those that are kept, by id.

    @property
    def image_bytes(self) -> int:
        """The size of the image, whether or not it has been made yet."""
        return block_offsets(self._block_sizes)[-1]

    def store(self, tier: str, directory: str) -> dict[str, str]:
        """Make the image in `tier`, or move it there. A disk image goes in `directory`.

        Return the fields of a `StoreResult`: the image's `id`, or else an `error`. After an error,
        the weights are where they were before.
        """
        image = self._image
        try:
            if image is None or image.tier != tier:
                image = self._make_image(Tier(tier), Path(directory))
                self._make_present(image, keep_previous=False)
        except (OSError, RuntimeError) as error:
            return {"error": getattr(error, "strerror", None) or str(error)}
        return {"id": image.id}

    def load(
        self, write: Callable[[], object], tier: str, directory: str, *, keep_previous: bool = True
    ) -> str:
        """Have `write` give the tensors new values, make their image in `tier`, and return its id.

        The weights have to be awake. `write` has to set every value, and to do so in place. It
        cannot reach any earlier image. After an error, the tensors' values are in doubt.
        """
        if self._image is None:
            raise RuntimeError("The weights are in no image, so a load would lose them.")
        if not keep_previous:
            self._free(self._image)
            self._image = None
        image = self._load_image(write, Tier(tier), Path(directory))
        self._make_present(image, keep_previous=True)
        return image.id

    def select(self, image_id: str, *, keep_previous: bool = True) -> None:
        """Make a kept image the present one, whether the weights are awake or asleep.

        This copies nothing. In either case, call `wake` before the tensors are used again.
        """
        if image_id not in self._images:
            raise LookupError(f"This engine keeps no weight image with the id {image_id}.")
        self._make_present(self._images[image_id], keep_previous=keep_previous)

    def drop(self, image_id: str) -> None:
        """Free a kept image, if there is one with this id. The tensors may be in use meanwhile."""
        if image := self._images.get(image_id):
            if image is self._image:
                raise ValueError(f"The weight image {image_id} is in use, and cannot be dropped.")
            self._free(image)

    @abstractmethod
    def sleep(self) -> None:
        """Free the memory that the image makes unnecessary. Do not use the tensors until `wake`."""

    @abstractmethod
    def wake(self) -> None:
        """Make the tensors usable, with the present image's values. They may be awake already."""

    @abstractmethod
    def _make_image(self, tier: Tier, directory: Path) -> ImageFile:
        """Return an image of the weights in `tier`: an equal one that exists, or a new one."""

    @abstractmethod
    def _load_image(self, write: Callable[[], object], tier: Tier, directory: Path) -> ImageFile:
        """Call `_write_in_place` on memory that no earlier image uses, and return its image."""

    @abstractmethod
    def _use(self, image: ImageFile) -> None:
        """Prepare to wake from `image`, which is about to become the present one."""

    def _make_present(self, image: ImageFile, *, keep_previous: bool) -> None:
        # An image that `find` has returned may be one of this engine's own, in a second mapping.
        image = self._images.setdefault(image.id, image)
        self._use(image)
        previous, self._image = self._image, image
        if previous is None or previous is image:
            return
        if not keep_previous:
            self._free(previous)
        elif previous.tier is Tier.DISK:
            previous.page_out()

    def _free(self, image: ImageFile) -> None:
        """Forget `image`. The kernel frees it once no tensor and no other engine uses it."""
        image.unpin()
        del self._images[image.id]

    def _write_in_place(self, write: Callable[[], object]) -> None:
        """Call `write`, and raise RuntimeError if it moves a tensor to memory outside the image."""
        tensors = self._tensors()
        addresses = [tensor.data_ptr() for tensor in tensors]
        write()
        if addresses != [tensor.data_ptr() for tensor in tensors]:
            raise RuntimeError("The load replaced a tensor's memory, instead of writing into it.")

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for sharing in self._tensors_by_block for tensor in sharing]

    def _block(self, index: int) -> torch.Tensor:
        """Return the bytes that the tensors of one block currently use."""
        return storage_bytes(self._tensors_by_block[index][0])

    def _blocks(self) -> list[torch.Tensor]:
        return [self._block(index) for index in range(len(self._block_sizes))]

    def _rebind(self, index: int, block: torch.Tensor) -> None:
        """Point the tensors of one block at `block`, which has to be of the same size."""
        for tensor in self._tensors_by_block[index]:
            offset = block.storage_offset() // tensor.itemsize + tensor.storage_offset()
            empty = torch.empty(0, dtype=tensor.dtype, device=block.device)
            tensor.data = empty.set_(block.untyped_storage(), offset, tensor.shape, tensor.stride())
