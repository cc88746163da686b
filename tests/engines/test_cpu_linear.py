"""The CPU's linear layer, checked against torch's on both sides of each batch-size threshold."""

import pytest
import torch

from fma_ray.engines import cpu_linear

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("batch_shape", [(0,), (1,), (2,), (1, 7), (32,), (33,), (3, 20)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_gives_the_same_result_as_torch(batch_shape, has_bias):
    torch.manual_seed(0)
    x = torch.randn(*batch_shape, 96)[..., :48]  # The slice makes it non-contiguous.
    weight = torch.randn(19, 48)
    bias = torch.randn(19) if has_bias else None
    product = cpu_linear.linear(x, weight, bias)
    torch.testing.assert_close(product, torch.nn.functional.linear(x, weight, bias))
    assert product.is_contiguous()


@pytest.mark.parametrize("batch_shape", [(1,), (1, 1), (2,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_in_bfloat16_it_differs_only_by_rounding_and_leaves_onednn_on(batch_shape, has_bias):
    torch.manual_seed(0)
    x = torch.randn(*batch_shape, 1152, dtype=torch.bfloat16)[..., ::2]
    weight = torch.randn(190, 576, dtype=torch.bfloat16)
    bias = torch.randn(190, dtype=torch.bfloat16) if has_bias else None
    exact = x.float() @ weight.float().T + (bias if has_bias else 0)
    product = cpu_linear.linear(x, weight, bias)
    torch.testing.assert_close(product, exact.bfloat16(), rtol=2**-6, atol=2**-5)
    assert torch.backends.mkldnn.enabled
