"""A Ray that `fma serve` starts has a temporary HOME, but actors read files in the user's own."""

import os

from fma_ray.cluster.local import USER_HOME_VARIABLE


def restore() -> None:
    """Have this process find the kubeconfig, the hub's cache and `~/...` where the user does."""
    if home := os.environ.get(USER_HOME_VARIABLE):
        os.environ["HOME"] = home
