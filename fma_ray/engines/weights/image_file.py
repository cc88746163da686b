"""The file that holds a weight image: an exact copy of a model's weights, in memory or on the disk.

The file has no name, so the kernel frees it when the last process that uses it ends, however that
process ends. Engines on one node find each other's images through /proc. An engine shares another
engine's image only after it has compared every byte with its own weights.
"""

import ctypes
import mmap
import os
import stat
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch

from fma_ray.engines import disk_room
from fma_ray.processes import linux
from fma_ray.protocol.memory import HOST_IMAGE_NAME, Tier

# Blocks are aligned as torch's allocator aligns them. At another alignment, kernels may round
# differently, and the model's output would change.
_ALIGNMENT_BYTES = 64
_CHUNK_BYTES = 2**24  # Blocks are written and compared in copies of this size.
_MOST_ALLOCATING_THREADS = 8  # They all take the lock of the one file's pages.
_SAMPLE_BYTES = 256
# Linux has had these two since 5.14, but Python has no names for them.
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23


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
    The mapping lasts as long as any of these tensors does. Pass `shared=True` for an image that
    will be pinned, or written through its tensors.
    """

    def __init__(self, file: BinaryIO, tier: Tier, sizes: Sequence[int], *, shared: bool) -> None:
        self.tier = tier
        self.id = _file_id(os.fstat(file.fileno()))  # It is equal for engines that share the image.
        self._file = file
        self._is_pinned = False
        *self._offsets, size = block_offsets(sizes)
        # In a private mapping, a stray write cannot reach other engines. But pinning a private
        # mapping copies it, so an image to be pinned is mapped shared, and is only ever read.
        flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE
        self._mapping = mmap.mmap(file.fileno(), size, flags=flags)
        self.contents = torch.frombuffer(self._mapping, dtype=torch.uint8)
        self.blocks = [
            torch.frombuffer(self._mapping, dtype=torch.uint8, count=count, offset=offset)
            for offset, count in zip(self._offsets, sizes, strict=True)
        ]

    @classmethod
    def create(cls, tier: Tier, directory: Path, sizes: Sequence[int], *, shared: bool) -> Self:
        """Make an empty image, which `find` ignores until `finish` has been called.

        If the disk has no room for it, raise OSError at once.
        """
        size = block_offsets(sizes)[-1]
        if tier is Tier.DISK:
            file = _create_disk_file(directory, size)
        else:
            file = linux.memory_file(HOST_IMAGE_NAME)
            _mark_finished(file, False)
            file.truncate(size)
        return cls(file, tier, sizes, shared=shared)

    @classmethod
    def find(
        cls, tier: Tier, directory: Path, blocks: Sequence[torch.Tensor], *, shared: bool
    ) -> Self | None:
        """Return an image in `tier` that holds exactly `blocks`, if any engine has one.

        A node may have hundreds of images of one size, which differ in only a few blocks. So small
        samples rule them out first, and each difference that those miss becomes another sample.
        """
        sizes = [len(block) for block in blocks]
        *offsets, size = block_offsets(sizes)
        prefix = f"{directory.resolve()}/" if tier is Tier.DISK else f"/memfd:{HOST_IMAGE_NAME} "
        places = deque((index, count // 2) for index, count in enumerate(sizes))

        @cache
        def sample(index: int, start: int) -> bytes:
            return bytes(blocks[index][start : start + _SAMPLE_BYTES].tolist())

        def has_sample(file: BinaryIO, index: int, start: int) -> bool:
            expected = sample(index, start)
            return os.pread(file.fileno(), len(expected), offsets[index] + start) == expected

        for path in _find_finished_files(prefix, size):
            with suppress(OSError, ValueError):  # The engine that held it may have ended meanwhile.
                file = path.open("r+b")
                # The process may have given the link's number to another file since it was listed.
                is_candidate = _is_finished(os.fstat(file.fileno()), size)
                if is_candidate and all(has_sample(file, *place) for place in places):
                    image = cls(file, tier, sizes, shared=shared)
                    difference = _first_difference(image.blocks, blocks)
                    if difference is None:
                        return image
                    places.appendleft(difference)
                file.close()
        return None

    def mapped_privately(self) -> Self:
        """Return the same image in a mapping through which the file cannot be changed."""
        sizes = [len(block) for block in self.blocks]
        return type(self)(self._file, self.tier, sizes, shared=False)

    def write(self, index: int, block: torch.Tensor) -> None:
        """Copy `block` into the image as the block numbered `index`.

        This writes to the file, because through the mapping a full disk would cause a SIGBUS.
        """
        self._file.seek(self._offsets[index])
        for chunk in _copy_in_chunks(block):
            self._file.write(chunk.data)
        self._file.flush()

    def finish(self) -> None:
        """Wait until the writes are on the disk, and then let `find` return the image.

        Until then a write may still fail, and the kernel cannot drop the image's pages.
        """
        os.fdatasync(self._file.fileno())
        _mark_finished(self._file, True)

    def pin(self) -> None:
        """Page-lock the image, so that a GPU copies from it at full speed.

        Memory from torch's `pin_memory=True` is not used, because torch would round its size up.
        """
        if self._is_pinned:
            return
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

    def allocate(self) -> None:
        """Map every page of a new image for writing, with as many threads as torch computes with.

        The kernel has to find and clear each page, which takes longer than the rest of a load.
        """
        start, size = self.contents.data_ptr(), len(self.contents)
        madvise = ctypes.CDLL(None).madvise  # Python's own would hold the interpreter's lock.

        def populate(offset: int) -> None:  # If the kernel refuses, page faults do the work.
            length = ctypes.c_size_t(min(_CHUNK_BYTES, size - offset))
            madvise(ctypes.c_void_p(start + offset), length, _MADV_POPULATE_WRITE)

        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_ALLOCATING_THREADS)) as pool:
            list(pool.map(populate, range(0, size, _CHUNK_BYTES)))

    def page_in(self) -> None:
        """Map every page in one call, which is faster than a page fault for each."""
        with suppress(OSError):  # An older kernel refuses, and page faults then do the work.
            self._mapping.madvise(_MADV_POPULATE_READ)

    def page_out(self) -> None:
        """Unmap every page. The kernel then caches a disk image only while it has room."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def _create_disk_file(directory: Path, size: int) -> BinaryIO:
    """Make an unnamed file in `directory`, and allocate all of its space on the disk."""
    disk_room.require(directory, size)
    file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (the image owns the file)
    _mark_finished(file, False)
    os.posix_fallocate(file.fileno(), 0, size)
    return file


def _file_id(status: os.stat_result) -> str:
    # An image in memory and one on the disk may have the same inode number.
    return f"{status.st_dev}:{status.st_ino}"


def _mark_finished(file: BinaryIO, is_finished: bool) -> None:
    """Record in the file's mode whether its bytes are final. Only then is it readable."""
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(file.fileno(), stat.S_IWUSR | (stat.S_IRUSR if is_finished else 0))


def _is_finished(status: os.stat_result, size: int) -> bool:
    """Return whether a file is a finished image of this user that has `size` bytes."""
    is_ours = status.st_uid == os.geteuid() and not status.st_nlink
    return is_ours and status.st_size == size and bool(status.st_mode & stat.S_IRUSR)


def _find_finished_files(prefix: str, size: int) -> Iterator[Path]:
    """Yield a path under /proc to each finished image of `size` bytes that a process has open.

    Only files count whose link in /proc begins with `prefix`. This process's own come first, so
    that an engine never holds two images of the same weights.
    """
    seen_ids = set()
    for fd_directory in [Path("/proc/self/fd"), *Path("/proc").glob("[0-9]*/fd")]:
        links: list[Path] = []
        with suppress(OSError):  # The process has ended, or belongs to another user.
            links = list(fd_directory.iterdir())
        for link in links:
            with suppress(OSError):
                if not str(link.readlink()).startswith(prefix):
                    continue
                status = link.stat()
                if _is_finished(status, size) and _file_id(status) not in seen_ids:
                    seen_ids.add(_file_id(status))
                    yield link


def _first_difference(
    image_blocks: Sequence[torch.Tensor], blocks: Sequence[torch.Tensor]
) -> tuple[int, int] | None:
    """Return the block's index and the offset in it of the first byte that differs, if one does."""
    for index, (image_block, block) in enumerate(zip(image_blocks, blocks, strict=True)):
        for number, chunk in enumerate(_copy_in_chunks(block)):
            start = number * _CHUNK_BYTES
            differs = image_block[start : start + _CHUNK_BYTES].numpy() != chunk
            if differs.any():
                return index, start + int(differs.argmax())
    return None


def _copy_in_chunks(block: torch.Tensor) -> Iterator[Any]:
    """Yield the block's bytes as NumPy arrays in host memory.

    They are copies, because an array over the block itself would keep it from being freed.
    """
    return (chunk.to("cpu", copy=True).numpy() for chunk in block.split(_CHUNK_BYTES))
