"""This module decides what a key sees of /metrics, which every key may read."""

from fma_ray.gateway.catalog import Catalog
from fma_ray.keys import Principal
from fma_ray.protocol.request_metrics import MetricsView


def view_for(principal: Principal, catalog: Catalog) -> MetricsView:
    """Show the names of other keys only to an administrator, and a limited key only its models."""
    only_key = None if principal.is_admin else principal.name or ""
    if principal.models is None:
        return MetricsView(only_key=only_key)
    return MetricsView(
        only_key=only_key, names=frozenset(catalog.limited_to(principal.models).names)
    )
