"""What the weights of an engine have in common, on a CPU and on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import torch

from fma_ray.engines.weights.image import Image, bytes_of, layout
from fma_ray.protocol.memory import Tier


class Weights(ABC):
    """Tensors that no longer change. Call `store` once before the first sleep.

    The image is kept from then on, so that no later sleep copies anything.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        # Tied weights, and views of one another, have one storage, which is one block of an image.
        by_storage: dict[int, list[torch.Tensor]] = {}
        for tensor in tensors:
            if tensor.nbytes:
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
        self._groups = list(by_storage.values())
        self._sizes = [group[0].untyped_storage().nbytes() for group in self._groups]
        self._image: Image | None = None

    @property
    def image_bytes(self) -> int:
        return layout(self._sizes)[-1]

    def store(self, tier: str, folder: str) -> dict[str, str]:
        """Make the image in `tier`, or move it there. Return its `id`, or else an `error`.

        After an error, the weights are where they were.
        """
        try:
            if self._image is None or self._image.tier != tier:
                self._image = self._store(Tier(tier), Path(folder))
        except (OSError, RuntimeError) as error:
            return {"error": getattr(error, "strerror", None) or str(error)}
        return {"id": self._image.id}

    @abstractmethod
    def sleep(self) -> None: ...

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def _store(self, tier: Tier, folder: Path) -> Image: ...

    def _block(self, index: int) -> torch.Tensor:
        return bytes_of(self._groups[index][0])

    def _blocks(self) -> list[torch.Tensor]:
        return [self._block(index) for index in range(len(self._groups))]

    def _rebind(self, index: int, block: torch.Tensor) -> None:
        """Have the tensors of one block use `block`, which holds the same bytes, from now on."""
        for tensor in self._groups[index]:
            offset = block.storage_offset() // tensor.itemsize + tensor.storage_offset()
            empty = torch.empty(0, dtype=tensor.dtype, device=block.device)
            tensor.data = empty.set_(block.untyped_storage(), offset, tensor.shape, tensor.stride())
