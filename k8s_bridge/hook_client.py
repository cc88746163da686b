"""Connects the programs of the chart's hooks to the API server."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fma_ray.errors import FmaError
from k8s_bridge.kube.api import ApiClient, ApiError


@asynccontextmanager
async def connected(namespace: str, kubeconfig: Path | None, task: str) -> AsyncIterator[ApiClient]:
    """Yield a client. An `ApiError` becomes an `FmaError`, which says that `task` has failed."""
    try:
        api = await ApiClient.connect(namespace, kubeconfig)
        try:
            yield api
        finally:
            await api.close()
    except ApiError as error:
        raise FmaError("unavailable", f"Could not {task}: {error}") from None
