"""`fma keys`, which creates, lists and revokes the named keys of a server or of a key file."""

import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.table import Table
from rich.text import Text

from fma_ray.cli import options
from fma_ray.cli.terminal import err, out, print_note, printable
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.keys import NO_KEYS, KeyInfo, KeySettings, NewKey
from fma_ray.state import key_file

app = typer.Typer(help="Create, list and revoke named keys.", no_args_is_help=True)

_FILE_NOTE = "The change takes effect once the Secret has the new file."

_Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The key's name, which records and metrics show.")
]
_File = Annotated[
    Path | None,
    typer.Option(
        "--file",
        dir_okay=False,
        help="Work on this key file, for the Helm chart's Secret, instead of on a server.",
    ),
]


@app.command()
def create(
    name: _Name,
    models: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="The models that it may use. The default is all."),
    ] = None,
    rpm: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Its limit of requests a minute."),
    ] = None,
    tpm: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Its limit of tokens a minute."),
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="Let it administer the server.")] = False,
    file: _File = None,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Create a key, and print it. It cannot be shown again."""
    names = [each.strip() for given in models for each in given.split(",")] if models else None
    if file:
        settings = KeySettings(name=name, models=names, rpm=rpm, tpm=tpm, admin=admin)
        new = _create_in_file(file, settings)
    else:
        new = Client(url).create_key(name, models=names, rpm=rpm, tpm=tpm, admin=admin)
    print(new.key, flush=True)
    err.print(f"Created the key {name!r}. Keep it now: only its digest is stored.")
    for note in new.notes:
        print_note(note)


@app.command("list")
def list_keys(
    as_json: options.Json = False, file: _File = None, url: options.Url = DEFAULT_URL
) -> None:
    """List the keys' names and limits."""
    keys = key_file.read(file).listing() if file else Client(url).list_keys()
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(keys)).decode())
    elif keys:
        out.print(_table(keys))
    else:
        out.print("There are no named keys. Make one with `fma keys create NAME`.")


@app.command()
def revoke(name: _Name, file: _File = None, url: options.Url = DEFAULT_URL) -> None:
    """Revoke a key. Requests that it has under way finish."""
    if file:
        key_file.write(file, key_file.read(file).without(name))
        out.print(printable(f"Removed the key {name!r} from {file}."))
        print_note(_FILE_NOTE)
    else:
        Client(url).revoke_key(name)
        out.print(f"Revoked the key {name!r}.")


def _create_in_file(file: Path, settings: KeySettings) -> NewKey:
    key, stored = settings.generate()
    keys = key_file.read(file) if file.exists() else NO_KEYS
    key_file.write(file, keys.with_key(stored))
    return stored.as_new(key, [_FILE_NOTE])


def _table(keys: list[KeyInfo]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("NAME", "ACCESS", "MODELS", "RPM", "TPM", "CREATED"):
        table.add_column(title, overflow="fold")
    for key in keys:
        created = key.created and time.strftime("%Y-%m-%d %H:%M", time.localtime(key.created))
        models = ", ".join(key.models) if key.models else "all"
        cells = (key.name, "admin" if key.admin else "inference", models, key.rpm, key.tpm, created)
        table.add_row(*(Text(printable(str(cell or "-"))) for cell in cells))
    return table
