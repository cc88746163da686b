"""`fma status`, `fma events` and `fma logs`, which show what a running server is doing."""

import time
from typing import Annotated

import typer
from rich.live import Live
from rich.text import Text

from fma_ray.cli import options
from fma_ray.cli.report import render
from fma_ray.cli.terminal import err, out, printable
from fma_ray.client import DEFAULT_URL, Client
from fma_ray.status import EventRecord

_TABLE_REFRESH_S = 0.5
_JSON_REFRESH_S = 1.0
_EVENTS_POLL_S = 0.3
_EVENT_COLOURS = {
    "start": "green",
    "wake": "green",
    "swap": "green",
    "resume": "green",
    "sleep": "blue",
    "pause": "blue",
    "drop": "yellow",
    "evict": "yellow",
    "node": "yellow",
    "fail": "red",
}


def status(
    as_json: options.Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep refreshing until Ctrl-C.")] = False,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Show each model's state and device, and why any requests are waiting or paused."""
    client = Client(url)
    if watch and as_json:
        _watch_json(client)
    elif watch:
        _watch_table(client)
    elif as_json:
        print(client.status().model_dump_json(indent=2), flush=True)
    else:
        out.print(render(client.status()))


def _watch_json(client: Client) -> None:
    while True:
        print(client.status().model_dump_json(), flush=True)
        time.sleep(_JSON_REFRESH_S)


def _watch_table(client: Client) -> None:
    with Live(render(client.status()), console=out, auto_refresh=False) as live:
        while True:
            time.sleep(_TABLE_REFRESH_S)
            live.update(render(client.status()), refresh=True)


def events(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Show only this model's events.")
    ] = None,
    follow: options.Follow = False,
    as_json: options.Json = False,
    url: options.Url = DEFAULT_URL,
) -> None:
    """Show when and why each engine started, woke, swapped, slept, paused or was evicted."""
    client = Client(url)
    last_number = 0
    while True:
        for event in client.events(model, after=last_number):
            last_number = event.number
            out.print(event.model_dump_json() if as_json else _event_line(event))
        if not follow:
            break
        time.sleep(_EVENTS_POLL_S)
    if not last_number and not as_json:
        err.print("There are no events yet.")


def _event_line(event: EventRecord) -> Text:
    line = Text()
    line.append(time.strftime("%H:%M:%S", time.localtime(event.time)), style="dim")
    line.append(f"  {event.kind:<6}", style=_EVENT_COLOURS.get(event.kind))
    subject = f"{event.model} ({event.engine}): " if event.model else ""
    line.append(f"  {subject}{printable(event.reason)}")
    return line


def logs(
    model: options.ModelName, follow: options.Follow = False, url: options.Url = DEFAULT_URL
) -> None:
    """Print the output of a model's most recent engines."""
    client = Client(url)
    if follow:
        for text in client.follow_logs(model):
            print(printable(text), end="", flush=True)
    elif text := client.logs(model):
        print(printable(text), end="", flush=True)
    else:
        err.print(f"{model} has no log yet, because no engine has been started for it.")
