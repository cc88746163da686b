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
