"""`fma uninstall`. The table in `fma_ray.cli.main` names it by import string."""

import asyncio
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fma_ray.cli.terminal import out
from fma_ray.errors import FmaError


def uninstall(
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="The namespace that the bridge watched.")
    ],
    kubeconfig: Annotated[
        Path | None, typer.Option(help="A kubeconfig file. The default is the same as kubectl's.")
    ] = None,
) -> None:
    """Remove fma-ray's Pods and finalizers from a namespace.

    It deletes the provider Pods, and the requester Pods that are bound to them.
    Stop fma-ray first.
    """
    if not find_spec("kubernetes"):
        raise FmaError("unavailable", "To run `fma uninstall`, install the `kubernetes` extra.")
    # It is imported late, because `fma --help` loads this module even without that extra.
    from k8s_bridge.uninstall import uninstall as clear_namespace

    asyncio.run(clear_namespace(namespace, kubeconfig, out.print))
    out.print(f"No Pod in {namespace} has an fma-ray finalizer any more.")
