"""The matrix product of a linear layer on a CPU, straight from its plain weights.

The fastest kernels want weights that are packed into memory of their own, which could not be in an
image. In float32 on x86, oneDNN comes within about a tenth of them without packing, and for small
batches is up to twice as fast as `torch.nn.functional.linear`.
"""

import platform

import torch

_HAS_ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
# oneDNN rearranges its second operand in every call. For these batches, that should be the input.
_SMALL_BATCH_ROWS = range(2, 33)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Do what `torch.nn.functional.linear` does."""
    is_float32 = x.dtype == weight.dtype == torch.float32
    if not (_HAS_ONEDNN and is_float32 and x.numel()) or torch.compiler.is_compiling():
        return torch.nn.functional.linear(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    if rows not in _SMALL_BATCH_ROWS:
        return _onednn(x, weight, bias)
    product = _onednn(weight, x.reshape(rows, -1).contiguous(), None).t().contiguous()
    return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1)


def _onednn(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, "none", [], ""
    )
    return product
