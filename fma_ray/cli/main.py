"""The commands and their options."""

import sys
import time
from importlib import metadata
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live

from fma_ray import config
from fma_ray.cli import doctor as checks
from fma_ray.cli import serve as serving
from fma_ray.cli.check import check
from fma_ray.cli.options import Follow, Json, Model, Sources, Url
from fma_ray.cli.progress import model_lines, rollout_lines, with_progress
from fma_ray.cli.report import change_text, event_text, render
from fma_ray.cli.simulate import simulate
from fma_ray.cli.terminal import err, out, plain
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.errors import FmaError
from fma_ray.units import format_seconds

app = typer.Typer(
    help="Serve many language models from few GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fma-ray {metadata.version('fma-ray')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def serve(
    sources: Sources,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    cpu_devices: Annotated[
        int | None, typer.Option(min=0, max=1024, help="CPU slots on each node without a GPU.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="Join this Ray (HOST:PORT, or auto) instead of starting one.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback without FMA_API_KEY.")
    ] = False,
    state_dir: Annotated[
        Path | None,
        typer.Option(envvar="FMA_STATE_DIR", help="Where applied models are kept for a restart."),
    ] = None,
) -> None:
    """Serve models behind one OpenAI-compatible endpoint, until Ctrl-C."""
    loaded, directory = config.from_arguments(sources)
    if cpu_devices is not None:
        launchers = loaded.launchers.model_copy(update={"cpu_devices": cpu_devices})
        loaded = loaded.model_copy(update={"launchers": launchers})
    listen = serving.Listen(host=host, port=port, ray_address=address, insecure=insecure)
    serving.run(loaded, directory, config.file_among(sources), listen, state_dir)


@app.command()
def status(
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Show which engine is where, and why requests wait."""
    client = Client(url)
    if as_json:
        print(client.status().model_dump_json(indent=None if watch else 2), flush=True)
        while watch:
            time.sleep(1)
            print(client.status().model_dump_json(), flush=True)
    elif watch:
        with Live(render(client.status()), console=out, auto_refresh=False) as live:
            while True:
                time.sleep(0.5)
                live.update(render(client.status()), refresh=True)
    else:
        out.print(render(client.status()))


@app.command()
def events(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="Only its events.")] = None,
    follow: Follow = False,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Show why each engine started, woke, slept or was evicted."""
    client, after = Client(url), 0
    while True:
        for event in client.events(model, after):
            after = event.number
            out.print(event.model_dump_json() if as_json else event_text(event))
        if not follow:
            break
        time.sleep(0.3)
    if not (after or as_json):
        err.print("Nothing has happened yet.")


@app.command()
def logs(
    model: Model,
    follow: Follow = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Print the output of a model's latest engines."""
    client = Client(url)
    for text in client.follow_logs(model) if follow else [client.logs(model)]:
        print(plain(text), end="", flush=True)
        if not text:
            err.print(f"{model} has no log yet: no engine has been started for it.")


@app.command()
def wake(model: Model, url: Url = DEFAULT_URL) -> None:
    """Wake or start a model, and wait until it can serve."""
    client, began = Client(url), time.monotonic()
    start = with_progress(client, lambda: client.wake(model), lambda now: model_lines(now, model))
    took = format_seconds(time.monotonic() - began)
    out.print(
        f"{model} is " + ("already awake." if start == "awake" else f"awake ({start}, {took}).")
    )


@app.command()
def sleep(model: Model, url: Url = DEFAULT_URL) -> None:
    """Let a model's requests finish, and put it to sleep."""
    out.print(f"{model} is {Client(url).sleep(model)}.")


@app.command()
def stop(model: Model, url: Url = DEFAULT_URL) -> None:
    """Let a model's requests finish, and end its engine. The next request starts another."""
    out.print(f"{model} is {Client(url).stop(model)}.")


@app.command()
def apply(
    source: Annotated[Path, typer.Argument(metavar="CONFIG", help="A config file.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the difference.")] = False,
    url: Url = DEFAULT_URL,
) -> None:
    """Add, change and remove models while serving: all of it, or nothing."""
    client = Client(url)
    if dry_run:
        changes = client.apply(source, dry_run=True)
    else:
        try:
            changes = with_progress(client, lambda: client.apply(source), rollout_lines)
        except KeyboardInterrupt:
            err.print("The apply goes on in the server. Another apply would supersede it.")
            raise
    for change in changes:
        out.print(change_text(change))
    count = f"{len(changes)} change{'s' * (len(changes) > 1)}"
    done = f"Dry run: {count} would be applied." if dry_run else f"Applied {count}."
    out.print(done if changes else "Nothing to change.")


app.command()(check)
app.command()(simulate)


@app.command()
def doctor(
    source: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="Also check what this config needs.")
    ] = None,
) -> None:
    """Check this machine, and say what to mend."""
    failed = False
    for finding in checks.examine(*(config.from_arguments([source]) if source else ())):
        style = {"ok": "green", "warn": "yellow", "fail": "red"}[finding.level]
        out.print(f"{finding.level:<5}", style=style, end="")
        out.print(plain(finding.text))
        failed |= finding.level == "fail"
    raise typer.Exit(int(failed))


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # A name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except FmaError as error:
        err.print(plain(str(error)), style="red")
        sys.exit(1)
