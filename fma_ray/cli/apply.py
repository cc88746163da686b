"""`fma apply`, which gives a running server a new set of models."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.text import Text

from fma_ray.cli import options
from fma_ray.cli.progress import rollout_activity, with_progress
from fma_ray.cli.terminal import err, out, printable
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.status import Change, ChangeKind
from fma_ray.units import plural


class _ChangeStyle(NamedTuple):
    sign: str
    colour: str
    effect: str = ""  # What the change does to the model's running engines.


_STYLES: dict[str, _ChangeStyle] = {
    ChangeKind.ADD: _ChangeStyle("+", "green"),
    ChangeKind.UPDATE: _ChangeStyle("~", "yellow", "its engines keep running"),
    ChangeKind.REPLACE: _ChangeStyle(
        "~", "yellow", "its engines finish their requests, then restart"
    ),
    ChangeKind.REMOVE: _ChangeStyle("-", "red", "its engines finish their requests, then stop"),
}


def apply(
    config_file: Annotated[Path, typer.Argument(metavar="CONFIG", help="A config file.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Add, change and remove models without restarting the server.

    If any change fails, none is made.
    """
    client = Client(url)
    changes = client.apply(config_file, dry_run=True) if dry_run else _roll_out(client, config_file)
    for change in changes:
        out.print(change_text(change))
    if not changes:
        out.print("Nothing to change.")
    elif dry_run:
        out.print(f"Dry run: {plural(len(changes), 'change')} would be applied.")
    else:
        out.print(f"Applied {plural(len(changes), 'change')}.")


def _roll_out(client: Client, config_file: Path) -> list[Change]:
    try:
        return with_progress(
            client, call=lambda: client.apply(config_file), activity=rollout_activity
        )
    except KeyboardInterrupt:
        err.print(
            "The server is still applying this config. Watch it with `fma status`, or replace it "
            "with another `fma apply`."
        )
        raise


def change_text(change: Change) -> Text:
    """Format one model's change, with a line for each setting that differs."""
    style = _STYLES[change.kind]
    heading = f"{style.sign} {change.model}"
    if style.effect:
        heading += f" ({style.effect})"
    lines = [heading, *(f"    {detail}" for detail in change.details)]
    return Text(printable("\n".join(lines)), style.colour)
