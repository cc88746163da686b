"""What the catalog suggests for an unknown name."""

import pytest

from fma_ray.errors import FmaError
from fma_ray.gateway.catalog import Catalog
from fma_ray.protocol.routing import Target

NAMES = [*(f"customer-{number}-support" for number in range(5000)), "Qwen3-8B", "sql"]


@pytest.mark.parametrize(
    ("unknown", "first"),
    [("custmer-4321-support", "customer-4321-support"), ("qwen38b", "Qwen3-8B"), ("sqll", "sql")],
)
def test_the_nearest_of_thousands_of_names_is_suggested_first(unknown, first):
    with pytest.raises(FmaError, match=f"Did you mean {first}[,?]"):
        Catalog(dict.fromkeys(NAMES, Target(model="a"))).resolve(unknown)
