"""The commands for Kubernetes, added to the library's."""

import asyncio
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fma_ray.cli.main import app, main
from fma_ray.cli.terminal import out
from fma_ray.errors import FmaError

__all__ = ["app", "main"]

_PANEL = "Kubernetes"


@app.command(rich_help_panel=_PANEL)
def requester() -> None:
    """Be a requester Pod's stub, on PROBES_PORT (8080) and SPI_PORT (8081)."""
    import_module("k8s_bridge.programs.requester").main()


@app.command(rich_help_panel=_PANEL)
def provider() -> None:
    """Forward a provider Pod's port to its engine. The bridge starts this."""
    import_module("k8s_bridge.programs.provider").main()


@app.command(rich_help_panel=_PANEL)
def uninstall(
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="The bridge's namespace.")],
    kubeconfig: Annotated[Path | None, typer.Option(help="By default, as for kubectl.")] = None,
) -> None:
    """After fma-ray has stopped: delete its providers and their requesters, and all finalizers."""
    if not find_spec("kubernetes"):
        raise FmaError("unavailable", "This needs fma-ray's `kubernetes` extra.")
    from k8s_bridge.uninstall import uninstall as clear

    asyncio.run(clear(namespace, kubeconfig, out.print))
    out.print(f"No Pod in {namespace} has a finalizer of fma-ray's.")
