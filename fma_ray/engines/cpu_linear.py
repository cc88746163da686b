"""A fast linear layer for CPUs that computes directly from plain, unpacked weights.

The fastest kernels need the weights packed into memory of their own, and such weights could not be
in a weight image. In float32 on x86, oneDNN comes within about a tenth of those kernels without
packing, and for small batches it is up to twice as fast as `torch.nn.functional.linear`. In
bfloat16, torch's own kernel comes as close for a single row.
"""

import platform

import torch

_HAS_ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
# oneDNN rearranges its second operand in every call. For a batch with this many rows, it is faster
# to swap the operands, so that oneDNN rearranges the input and not the weights.
_SMALL_BATCH_ROWS = range(2, 33)
# With AMX, torch's own choice of a kernel for bfloat16 stands, since no other has been measured.
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Return the same result as `torch.nn.functional.linear`, by the fastest kernel for it."""
    if not (_HAS_ONEDNN and x.numel()) or torch.compiler.is_compiling():
        return torch.nn.functional.linear(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    if x.dtype == torch.bfloat16 and rows == 1 and not _HAS_AMX:
        return _linear_without_onednn(x, weight, bias)
    if not x.dtype == weight.dtype == torch.float32:
        return torch.nn.functional.linear(x, weight, bias)
    if rows not in _SMALL_BATCH_ROWS:
        return _onednn_linear(x, weight, bias)
    transposed = _onednn_linear(weight, x.reshape(rows, -1).contiguous(), None)
    product = transposed.t().contiguous()
    if bias is not None:
        product.add_(bias)
    return product.view(*x.shape[:-1], -1)


def _linear_without_onednn(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Keep torch from calling oneDNN, which would rearrange all of the weights for this one row."""
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        return torch.nn.functional.linear(x, weight, bias)
    finally:
        torch.backends.mkldnn.enabled = True  # type: ignore[assignment]


def _onednn_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    # The last three arguments say that no activation function is fused into the product.
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, "none", [], ""
    )
    return product
