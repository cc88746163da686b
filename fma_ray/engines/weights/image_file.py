"""The file that holds a weight image: an exact copy of a model's weights, in memory or on the disk.

The file has no name, so the kernel frees it when the last process that uses it ends, however that
process ends. Engines on one node find each other's images through /proc. An engine shares another
engine's image only after it has compared every byte with its own weights.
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

# Blocks are aligned as torch's allocator aligns them. At another alignment, kernels may round
# differently, and the model's output would change.
_ALIGNMENT_BYTES = 64
_CHUNK_BYTES = 2**24  # Blocks are written and compared in copies of this size.
_DISK_HEADROOM_BYTES = 2**30  # An image leaves this much of the disk free, for logs and downloads.
_MADV_POPULATE_READ = 22  # Linux has had this advice since 5.14, but Python has no name for it.


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of all the memory behind `tensor` as bytes, whatever its type and strides."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def block_offsets(sizes: Sequence[int]) -> list[int]:
    """Return the offset in an image of each block with these sizes, and then the image's size."""
    padded_sizes = (size + -size % _ALIGNMENT_BYTES for size in sizes)
    return list(accumulate(padded_sizes, initial=0))


class ImageFile:
    """A memory-mapped file that holds blocks of bytes, one after another.

    `blocks` has a tensor of bytes for each block, and `contents` is one tensor over the whole file.
    The mapping lasts as long as any of these tensors does. Pass `pinned=True` for an image on which
    `pin` will be called.
    """

    def __init__(self, file: BinaryIO, tier: Tier, sizes: Sequence[int], *, pinned: bool) -> None:
        self.tier = tier
        self._file = file
        self._is_pinned = False
        *self._offsets, size = block_offsets(sizes)
        # In a private mapping, a stray write cannot reach other engines. But pinning a private
        # mapping copies it, so an image to be pinned is mapped shared, and is only ever read.
        flags = mmap.MAP_SHARED if pinned else mmap.MAP_PRIVATE
        self._mapping = mmap.mmap(file.fileno(), size, flags=flags)
        self.contents = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self.blocks = [
            torch.frombuffer(self._mapping, dtype=torch.uint8, count=count, offset=offset)
            for offset, count in zip(self._offsets, sizes, strict=True)
        ]

    @classmethod
    def create(cls, tier: Tier, directory: Path, sizes: Sequence[int], *, pinned: bool) -> Self:
        """Make an empty image. If the disk has no room for it, raise OSError at once."""
        size = block_offsets(sizes)[-1]
        if tier is Tier.DISK:
            return cls(_create_disk_file(directory, size), tier, sizes, pinned=pinned)
        file = os.fdopen(os.memfd_create(HOST_IMAGE_NAME), "r+b")
        file.truncate(size)
        return cls(file, tier, sizes, pinned=pinned)

    @classmethod
    def find(
        cls, tier: Tier, directory: Path, blocks: Sequence[torch.Tensor], *, pinned: bool
    ) -> Self | None:
        """Return another engine's image in `tier` that holds exactly `blocks`, if there is one."""
        sizes = [len(block) for block in blocks]
        prefix = f"{directory.resolve()}/" if tier is Tier.DISK else f"/memfd:{HOST_IMAGE_NAME} "
        for path in _find_unnamed_files(prefix, block_offsets(sizes)[-1]):
            with suppress(OSError, ValueError):  # The engine that held it may have ended meanwhile.
                image = cls(path.open("r+b"), tier, sizes, pinned=pinned)
                if all(map(_are_equal, image.blocks, blocks)):
                    return image
        return None

    @property
    def id(self) -> str:
        """The file's inode number, which is equal for engines that share the image."""
        return str(os.fstat(self._file.fileno()).st_ino)

    def write(self, index: int, block: torch.Tensor) -> None:
        """Copy `block` into the image as the block numbered `index`.

        This writes to the file, because through the mapping a full disk would cause a SIGBUS.
        """
        self._file.seek(self._offsets[index])
        for chunk in _copy_in_chunks(block):
            self._file.write(chunk.data)
        self._file.flush()

    def sync(self) -> None:
        """Wait until the writes are on the disk.

        Until then a write may still fail, and the kernel cannot drop the image's pages.
        """
        os.fdatasync(self._file.fileno())

    def pin(self) -> None:
        """Page-lock the image, so that a GPU copies from it at full speed.

        Memory from torch's `pin_memory=True` is not used, because torch would round its size up.
        """
        address = self.contents.data_ptr()
        status = int(torch.cuda.cudart().cudaHostRegister(address, len(self.contents), 0))
        self._is_pinned = status == 0
        if not self._is_pinned:
            print(f"CUDA could not pin the weights (error {status}), so wakes will be slower.")
            # CUDA reports the error again at the next kernel launch. This launch absorbs it.
            with suppress(RuntimeError):
                torch.ones(1, device="cuda")

    def unpin(self) -> None:
        if self._is_pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(self.contents.data_ptr()))
            self._is_pinned = False

    def page_in(self) -> None:
        """Map every page in one call, which is faster than a page fault for each."""
        with suppress(OSError):  # An older kernel refuses, and page faults then do the work.
            self._mapping.madvise(_MADV_POPULATE_READ)

    def page_out(self) -> None:
        """Unmap every page. The kernel then caches a disk image only while it has room."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def _create_disk_file(directory: Path, size: int) -> BinaryIO:
    """Make an unnamed file in `directory`, and allocate all of its space on the disk."""
    directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(directory).free
    needed_bytes = size + _DISK_HEADROOM_BYTES
    if free_bytes < needed_bytes:
        raise OSError(
            errno.ENOSPC,
            f"{directory} has {format_bytes(free_bytes)} free, "
            f"and the weight image needs {format_bytes(needed_bytes)}",
        )
    file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (the image owns the file)
    os.posix_fallocate(file.fileno(), 0, size)
    return file


def _find_unnamed_files(prefix: str, size: int) -> Iterator[Path]:
    """Yield a path under /proc to each unnamed file of this user that a process has open.

    Only files of `size` bytes count, whose link in /proc begins with `prefix`.
    """
    seen_inodes = set()
    for fd_directory in Path("/proc").glob("[0-9]*/fd"):
        links: list[Path] = []
        with suppress(OSError):  # The process has ended, or belongs to another user.
            links = list(fd_directory.iterdir())
        for link in links:
            with suppress(OSError):
                if not str(link.readlink()).startswith(prefix):
                    continue
                stat = link.stat()
                is_match = (
                    stat.st_size == size and not stat.st_nlink and stat.st_uid == os.geteuid()
                )
                if is_match and stat.st_ino not in seen_inodes:
                    seen_inodes.add(stat.st_ino)
                    yield link


def _are_equal(image_block: torch.Tensor, block: torch.Tensor) -> bool:
    pairs = zip(image_block.split(_CHUNK_BYTES), _copy_in_chunks(block), strict=True)
    return all((image_chunk.numpy() == chunk).all() for image_chunk, chunk in pairs)


def _copy_in_chunks(block: torch.Tensor) -> Iterator[Any]:
    """Yield the block's bytes as NumPy arrays in host memory.

    They are copies, because an array over the block itself would keep it from being freed.
    """
    return (chunk.to("cpu", copy=True).numpy() for chunk in block.split(_CHUNK_BYTES))
