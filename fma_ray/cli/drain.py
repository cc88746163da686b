"""`fma drain`, which takes the engines off a node before it is shut down."""

from typing import Annotated

import typer

from fma_ray.cli import options
from fma_ray.cli.terminal import out, printable
from fma_ray.client import DEFAULT_URL, Client


def drain(
    node: Annotated[
        str,
        typer.Argument(metavar="NODE", help="Its host name, or the id of one of its launchers."),
    ],
    undo: Annotated[bool, typer.Option("--undo", help="Put the node back in use.")] = False,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Take the engines off a node, and wait until their requests have finished.

    Its pinned models are first started elsewhere, where there is room.
    """
    with Client(url) as client:
        if undo:
            client.undrain(node)
        else:
            client.drain(node, on_wait=lambda cause: out.print(printable(f"Waiting for {cause}.")))
    out.print(printable(f"{node} is back in use." if undo else f"{node} is drained."))
