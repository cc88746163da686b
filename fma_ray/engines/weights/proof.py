"""Proving that a load has written every value of a model's tensors.

Loaders skip without an error what a checkpoint lacks, and they report only whole tensors, although
one tensor may be put together from several in the checkpoint. So the values themselves are checked.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# As a float, each of these is not a number. Where there is a choice, it differs from the NaNs that
# a checkpoint may hold: torch sets all the bits of one that it converts to bfloat16.
_MARKERS_BY_SIZE = {1: -1, 2: -27, 4: -27, 8: -27}
_NAMES_IN_ERROR = 3


@contextmanager
def require_all_written(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Fill the named tensors with a marker, and raise RuntimeError if the block leaves any of it.

    The marker is a valid integer. So a tensor of integers fails only if none of it was written.
    """
    for tensor in tensors.values():
        _bits(tensor).fill_(_MARKERS_BY_SIZE[tensor.itemsize])
    yield
    unwritten = [name for name, tensor in tensors.items() if tensor.numel() and _is_marked(tensor)]
    if unwritten:
        names = ", ".join(unwritten[:_NAMES_IN_ERROR])
        raise RuntimeError(
            f"The checkpoint left {len(unwritten)} of the model's tensors incomplete: {names}."
        )


def _is_marked(tensor: torch.Tensor) -> bool:
    marker = _MARKERS_BY_SIZE[tensor.itemsize]
    if not tensor.is_floating_point():
        return bool((_bits(tensor) == marker).all())
    # The maximum is quick, needs no memory, and is a number unless one of the values is not.
    if tensor.itemsize > 1 and not tensor.data.amax().isnan():
        return False
    return bool((_bits(tensor) == marker).any())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of `tensor` as integers of the same size."""
    return tensor.data.view(_INTEGERS_BY_SIZE[tensor.itemsize])
