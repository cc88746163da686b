"""Moving a model's weights out of the way, and back. Needs only torch."""

import ctypes
import gc
import mmap
import os
import re
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

_LIBC = ctypes.CDLL(None, use_errno=True)
_ALIGNMENT = 64  # As torch's allocator has it: kernels may round differently at another.
_FILE_MAPPING = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ (\d+).*?^Anonymous: +(\d+) kB", re.M | re.S
)


class GpuWeights:
    """Asleep, the weights are in pinned host memory, from where they copy back at full speed.

    At level 2 they are in a mapped file, which the kernel caches only while it has room.
    """

    def __init__(self, model: torch.nn.Module, level: int = 1) -> None:
        self._back_up = _pinned_copies if level == 1 else _file_copies
        tensors = (*model.parameters(), *model.buffers())
        self._tensors = [tensor for tensor in tensors if tensor.is_cuda and tensor.nbytes]
        self._backups: list[torch.Tensor] = []

    def sleep(self) -> None:
        # Weights never change, so only the first sleep copies them.
        self._backups = self._backups or self._back_up(self._tensors)
        for tensor, backup in zip(self._tensors, self._backups, strict=True):
            tensor.data = backup
        gc.collect()
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()  # They would pin their segments in the cache.
        torch.cuda.empty_cache()

    def wake(self) -> None:
        for tensor in self._tensors:
            tensor.data = tensor.data.to("cuda", non_blocking=True)
        torch.cuda.synchronize()


class CpuWeights:
    """Asleep, the weights are only in mapped files, which the kernel caches while it has room."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tensors = [tensor for tensor in model.parameters() if tensor.nbytes]
        self._mappings: set[range] = set()

    def sleep(self) -> None:
        if not self._mappings:
            # Weights that were converted or merged while loading are in no file yet.
            mappings = _unmodified_file_mappings()
            loose = [tensor for tensor in self._tensors if not _holding(tensor, mappings)]
            for tensor, view in zip(loose, _file_copies(loose), strict=True):
                tensor.data = view
            mappings = _unmodified_file_mappings()
            self._mappings = {found for t in self._tensors if (found := _holding(t, mappings))}
        for mapping in self._mappings:
            _advise(mapping, mmap.MADV_DONTNEED)
        if hasattr(_LIBC, "malloc_trim"):  # glibc otherwise keeps freed activations and caches.
            _LIBC.malloc_trim(0)

    def wake(self) -> None:
        for mapping in self._mappings:
            _advise(mapping, mmap.MADV_WILLNEED)


def _unmodified_file_mappings() -> list[range]:
    """Address ranges whose pages can be dropped, because a file holds the same bytes."""
    regions = _FILE_MAPPING.findall(Path("/proc/self/smaps").read_text(errors="replace"))
    return [
        range(int(start, 16), int(end, 16))
        for start, end, inode, modified_kb in regions
        if inode != "0" and modified_kb == "0"
    ]


def _holding(tensor: torch.Tensor, mappings: list[range]) -> range | None:
    address = tensor.data_ptr()
    return next((mapping for mapping in mappings if address in mapping), None)


def _file_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not tensors:
        return []
    # Not /tmp, which is often memory itself. The file has no name, so it goes with the process.
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fma-ray"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor in tensors:
            file.write(tensor.data.cpu().reshape(-1).view(torch.uint8).numpy().data)
            file.write(bytes(_padded_bytes(tensor) - tensor.nbytes))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return _laid_out(mapped, tensors)


def _pinned_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # Not with pin_memory=True, which rounds each tensor up to a power of two.
    memory = mmap.mmap(-1, sum(map(_padded_bytes, tensors)), flags=mmap.MAP_PRIVATE)
    views = _laid_out(memory, tensors)
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(views[0].data_ptr(), len(memory), 0))
    return [view.copy_(tensor.data) for view, tensor in zip(views, tensors, strict=True)]


def _laid_out(memory: mmap.mmap, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of `memory` that are shaped like `tensors`, one after another."""
    offsets = accumulate(map(_padded_bytes, tensors), initial=0)
    return [
        torch.frombuffer(memory, dtype=t.dtype, count=t.numel(), offset=offset).view(t.shape)
        for t, offset in zip(tensors, offsets, strict=False)
    ]


def _padded_bytes(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _advise(mapping: range, advice: int) -> None:
    if _LIBC.madvise(ctypes.c_void_p(mapping.start), ctypes.c_size_t(len(mapping)), advice):
        raise OSError(ctypes.get_errno(), "madvise failed")
