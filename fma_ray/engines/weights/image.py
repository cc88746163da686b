"""An image: a byte-exact copy of a model's weights, in host memory or on the disk.

An image is a file without a name, so the kernel frees it when the last process that uses it ends,
however that ends. Engines on one node find each other's images through /proc, and share one only
after comparing every byte with their own weights.
"""

import errno
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch

from fma_ray.protocol.memory import HOST_IMAGE_NAME, Tier
from fma_ray.units import format_bytes

_ALIGNMENT = 64  # As torch's allocator has it: kernels may round differently at another.
_CHUNK_BYTES = 2**24
_DISK_HEADROOM_BYTES = 2**30  # For logs and downloads.
_MADV_POPULATE_READ = 22  # From Linux 5.14; Python has no name for it.


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return all of the memory behind `tensor` as bytes, whatever its type and its strides."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def layout(sizes: Sequence[int]) -> list[int]:
    """Return where each block of `sizes` begins in an image, and then where the image ends."""
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


class Image:
    """Holds blocks of bytes one after another. It lasts as long as any of its tensors does."""

    def __init__(self, file: BinaryIO, tier: Tier, sizes: Sequence[int], *, pinned: bool) -> None:
        self.tier = tier
        self._file = file
        self._pinned = False
        *self._offsets, size = layout(sizes)
        # In a private mapping, a stray write cannot reach other engines. But to pin one is to
        # copy it, so an image that is pinned is mapped shared, and is only ever copied from.
        flags = mmap.MAP_SHARED if pinned else mmap.MAP_PRIVATE
        self._mapping = mmap.mmap(file.fileno(), size, flags=flags)
        self.whole = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self.blocks = [
            torch.frombuffer(self._mapping, dtype=torch.uint8, count=count, offset=offset)
            for offset, count in zip(self._offsets, sizes, strict=True)
        ]

    @classmethod
    def create(cls, tier: Tier, folder: Path, sizes: Sequence[int], *, pinned: bool) -> Self:
        """Make an empty image. A disk that lacks the room raises OSError at once."""
        size = layout(sizes)[-1]
        if tier is Tier.DISK:
            return cls(_disk_file(folder, size), tier, sizes, pinned=pinned)
        file = os.fdopen(os.memfd_create(HOST_IMAGE_NAME), "r+b")
        file.truncate(size)
        return cls(file, tier, sizes, pinned=pinned)

    @classmethod
    def find(
        cls, tier: Tier, folder: Path, blocks: Sequence[torch.Tensor], *, pinned: bool
    ) -> Self | None:
        """Return another engine's image that holds exactly `blocks`, if this node has one."""
        sizes = [len(block) for block in blocks]
        prefix = f"{folder.resolve()}/" if tier is Tier.DISK else f"/memfd:{HOST_IMAGE_NAME} "
        for path in _unnamed_files(prefix, layout(sizes)[-1]):
            with suppress(OSError, ValueError):  # Its engine has ended meanwhile.
                image = cls(path.open("r+b"), tier, sizes, pinned=pinned)
                if all(map(_are_equal, image.blocks, blocks)):
                    return image
        return None

    @property
    def id(self) -> str:
        """Equal for engines that share the image."""
        return str(os.fstat(self._file.fileno()).st_ino)

    def write(self, index: int, block: torch.Tensor) -> None:
        """Fill a block. Not through the mapping, where a full disk would be a SIGBUS."""
        self._file.seek(self._offsets[index])
        for chunk in _chunks(block):
            self._file.write(chunk.data)
        self._file.flush()

    def sync(self) -> None:
        """Wait for the disk. Until then a write may yet fail, and its pages cannot be dropped."""
        os.fdatasync(self._file.fileno())

    def pin(self) -> None:
        """Let the GPU copy from it at full speed. `pin_memory=True` would round its size up."""
        status = torch.cuda.cudart().cudaHostRegister(self.whole.data_ptr(), len(self.whole), 0)
        self._pinned = int(status) == 0
        if not self._pinned:
            print(f"CUDA could not pin the weights (error {int(status)}), so wakes will be slower.")
            with suppress(RuntimeError):  # CUDA reports it again at the next kernel. This is it.
                torch.ones(1, device="cuda")

    def unpin(self) -> None:
        if self._pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self.whole.data_ptr()))
            self._pinned = False

    def page_in(self) -> None:
        """Map every page in one call, which is faster than a fault for each."""
        with suppress(OSError):  # An older kernel, where the faults do it.
            self._mapping.madvise(_MADV_POPULATE_READ)

    def page_out(self) -> None:
        """Unmap every page. The kernel then caches a disk image only while it has room."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def _disk_file(folder: Path, size: int) -> BinaryIO:
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < size + _DISK_HEADROOM_BYTES:
        needed = format_bytes(size + _DISK_HEADROOM_BYTES)
        raise OSError(errno.ENOSPC, f"{folder} has {format_bytes(free)} free, and needs {needed}")
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (the image owns it)
    os.posix_fallocate(file.fileno(), 0, size)
    return file


def _unnamed_files(prefix: str, size: int) -> Iterator[Path]:
    """Yield a path to each unnamed file of `size` that a process of this user has open."""
    seen = set()
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        links: list[Path] = []
        with suppress(OSError):
            links = list(descriptors.iterdir())
        for link in links:
            with suppress(OSError):
                if not str(link.readlink()).startswith(prefix):
                    continue
                found = link.stat()
                is_match = (found.st_size, found.st_nlink, found.st_uid) == (size, 0, os.geteuid())
                if is_match and found.st_ino not in seen:
                    seen.add(found.st_ino)
                    yield link


def _are_equal(stored: torch.Tensor, block: torch.Tensor) -> bool:
    chunks = zip(stored.split(_CHUNK_BYTES), _chunks(block), strict=True)
    return all((ours.numpy() == theirs).all() for ours, theirs in chunks)


def _chunks(block: torch.Tensor) -> Iterator[Any]:
    """Yield copies as NumPy arrays. An array of the block itself would keep it from being freed."""
    return (chunk.to("cpu", copy=True).numpy() for chunk in block.split(_CHUNK_BYTES))
